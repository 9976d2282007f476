"""How a checkpoint's folder appears whole or not at all, is replaced, and is deleted.

On a disk it is written under a hidden name and renamed. In a store its objects have names of their
own, and it is whatever the manifest names, which is written last.
"""

import re
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from .._base import storage
from .._base.url import Location, Url
from ..errors import Damaged, EMAError, cause
from . import manifest
from .catalog import CHECKPOINT, FROZEN, SNAPSHOT, UNFINISHED, Catalog

# A folder cannot replace another in one step. The old one waits under this suffix, complete.
_REPLACED = ".replaced"


class Stage(NamedTuple):
    """Where the files of one save go. Each save has new names: a rank of a killed run may still be
    writing to the last ones."""

    folder: str  # inside the root
    token: str = ""  # in the names of the data files
    index_file: str = manifest.INDEX

    def data_file(self, rank: int) -> str:
        return f"__{rank}_0{self.token}.distcp"


def _refuse_foreign(path: Location) -> EMAError:
    return EMAError(
        f"{path} exists and was not written by checkpoint.save, so it will not be replaced. "
        "Move it away, or save under another root."
    )


def begin(path: Location) -> Stage:
    """Clear what killed saves left, and make room to write `path`."""
    return _begin_on_disk(path) if isinstance(path, Path) else _begin_in_store(path)


def finish(stage: Stage, path: Location, record: bytes) -> None:
    """Commit, once all other files of `stage` are stored."""
    storage.write(path.parent / stage.folder / manifest.NAME, record)
    if isinstance(path, Path):
        _rename(path.parent / stage.folder, path)
        return
    try:
        _tidy(path)
    except OSError as error:  # the checkpoint is safe by now, so this is no reason to stop a run
        warnings.warn(f"Could not clear up after saving {path}: {cause(error)}", stacklevel=2)


def abort(stage: Stage, path: Location) -> None:
    if isinstance(path, Path):
        storage.remove_tree(path.parent / stage.folder)
    else:
        _tidy(path)


def delete(path: Location) -> None:
    """Take the name away first, so that no half-deleted checkpoint is ever found."""
    if isinstance(path, Path):
        shutil.rmtree(path.rename(path.with_name(f".deleting-{uuid4().hex}")))
        return
    storage.write(path.parent / (UNFINISHED + path.name), b"")
    storage.remove(path, [manifest.NAME])
    _tidy(path)


def delete_or_warn(path: Location) -> None:
    """The new checkpoint is safe by now, so a failure is no reason to stop a run."""
    try:
        delete(path)
    except OSError as error:
        warnings.warn(f"Could not delete the old checkpoint {path}: {cause(error)}", stacklevel=2)


# On a disk


def _begin_on_disk(path: Path) -> Stage:
    root = path.parent
    storage.make_folder(root)
    for other in list(root.iterdir()):
        if re.fullmatch(r"\.(saving|deleting)-[0-9a-f]{32}", other.name):
            storage.remove_tree(other)
        elif re.fullmatch(r"step-\d+\.replaced", other.name) and (other / manifest.NAME).exists():
            if other.with_suffix("").exists():
                _hand_over(other, other.with_suffix(""))
                delete(other)
            else:
                storage.publish(other, other.with_suffix(""))
    present = storage.children(path)
    if path.is_file() or path.is_symlink() or (present and manifest.NAME not in present):
        raise _refuse_foreign(path)
    stage = Stage(f".saving-{uuid4().hex}")
    (root / stage.folder).mkdir()
    return stage


def _hand_over(old: Path, new: Path) -> None:
    """What a user put into a checkpoint's folder, such as an export, outlasts its replacement."""
    for name in storage.children(old):
        if not manifest.is_ours(name) and not (new / name).exists():
            (old / name).rename(new / name)
            storage.flush(new)


def _rename(stage: Path, path: Path) -> None:
    if not (path / manifest.NAME).exists():
        storage.publish(stage, path)
        return
    old = path.rename(path.with_name(path.name + _REPLACED))
    try:
        storage.publish(stage, path)
    except OSError:
        if not path.exists():
            old.rename(path)
        raise
    _hand_over(old, path)
    delete_or_warn(old)


# In a store


def _begin_in_store(path: Url) -> Stage:
    root = path.parent
    for name in storage.children(root):
        if re.fullmatch(rf"{re.escape(UNFINISHED)}({CHECKPOINT}|{SNAPSHOT}|{FROZEN})", name):
            _tidy(root / name.removeprefix(UNFINISHED))
    present = storage.children(path)
    if present and manifest.NAME not in present:
        raise _refuse_foreign(path)
    storage.write(root / (UNFINISHED + path.name), b"")
    token = f".{uuid4().hex[:12]}"
    # The checkpoint that is being replaced needs its index until the commit.
    return Stage(path.name, token, manifest.INDEX + token if present else manifest.INDEX)


def _tidy(path: Url) -> None:
    """Leave what the manifest names, or nothing if there is none. It can be cut short and rerun."""
    storage.abort_uploads(path)
    try:
        record = manifest.read(path)
    except Damaged:
        record = {}  # it is not known what belongs to it, so all stays
    if record is None:
        storage.remove_tree(path)
    elif record:
        if (index := record.get("index", manifest.INDEX)) != manifest.INDEX:
            storage.write(path / manifest.INDEX, storage.read(path / index))  # for dcp.load
        kept = {manifest.NAME, manifest.INDEX, *record["files"]}
        storage.remove(
            path, [n for n in storage.children(path) if manifest.is_ours(n) and n not in kept]
        )
    if re.fullmatch(CHECKPOINT, path.name):
        Catalog(path.parent).write_summary()
    storage.remove(path.parent, [UNFINISHED + path.name])
