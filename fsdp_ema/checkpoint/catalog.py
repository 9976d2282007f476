"""The checkpoints in one root folder: which is latest, replacing one, and pruning."""

import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from .. import arguments, disk
from ..errors import EMAError, NewerFormat, cause
from . import manifest

# A folder cannot replace another in one step. The old one waits under this suffix, complete.
_REPLACED = ".replaced"
_CHECKPOINT = r"step-(\d+)(?:\.replaced)?"


class Saved(NamedTuple):
    order: int
    path: Path
    record: dict[str, Any]


def _ours(root: Path, pattern: str) -> Iterator[tuple[Path, dict[str, Any] | EMAError]]:
    """Each folder that was saved under its present name, with its manifest or what ails it."""
    for path in root.iterdir() if root.exists() else ():
        if (match := re.fullmatch(pattern, path.name)) and manifest.exists(path):
            try:
                record = manifest.read(path)
            except NewerFormat:
                raise
            except EMAError as error:
                yield path, error
            except FileNotFoundError:
                continue  # pruned by a save in the background
            else:
                if record["step"] == int(match[1]):
                    yield path, record


def saved(root: Path, pattern: str = _CHECKPOINT) -> list[Saved]:
    """The folders with a readable manifest, in the order of their saving."""
    found = _ours(root, pattern)
    return sorted(Saved(r["order"], path, r) for path, r in found if isinstance(r, dict))


def next_order(root: Path, pattern: str = _CHECKPOINT) -> int:
    return 1 + max((each.order for each in saved(root, pattern)), default=0)


def _damage(each: Saved) -> EMAError | None:
    try:
        manifest.require_files(each.path, each.record)
    except EMAError as error:
        return error
    return None


def latest(root: arguments.StrPath) -> Path | None:
    """The complete checkpoint in `root` that was saved last, or None if there is none yet.

    A checkpoint that has lost a file since is passed over with a warning. If no other is left,
    that is an error, so that a run never starts from nothing by accident.
    """
    root = arguments.path("root", root)
    if (root / manifest.INDEX).exists():
        raise ValueError(
            f"{root} is one checkpoint. Give latest() the folder above it, or give it to load()."
        )
    try:
        damages = [error for _, error in _ours(root, _CHECKPOINT) if isinstance(error, EMAError)]
        for each in reversed(saved(root)):
            if damage := _damage(each):
                damages.append(damage)
                continue
            for damage in damages:
                warnings.warn(f"Using {each.path}, and not a damaged one: {damage}", stacklevel=2)
            return each.path
    except OSError as error:
        raise EMAError(f"Could not list the checkpoints in {root}: {cause(error)}") from error
    if damages:
        raise EMAError(
            f"Every checkpoint in {root} is damaged; to start afresh, move them away. {damages[0]}"
        )
    return None


def _delete(path: Path) -> None:
    """Take the name away first, so that no half-deleted checkpoint is ever found."""
    shutil.rmtree(path.rename(path.with_name(f".deleting-{uuid4().hex}")))


def begin(path: Path) -> Path:
    """Clear what killed saves left, and make a hidden folder in which to write `path`."""
    root = path.parent
    disk.make_folder(root)
    for other in list(root.iterdir()):
        if re.fullmatch(r"\.(saving|deleting)-[0-9a-f]{32}", other.name):
            shutil.rmtree(other, ignore_errors=True)
        elif re.fullmatch(r"step-\d+\.replaced", other.name) and manifest.exists(other):
            if other.with_suffix("").exists():
                _delete(other)
            else:
                disk.publish(other, other.with_suffix(""))
    foreign = (
        path.exists() and not manifest.exists(path) and (path.is_file() or any(path.iterdir()))
    )
    if foreign or path.is_symlink():
        raise EMAError(
            f"{path} exists and was not written by checkpoint.save, so it will not be replaced. "
            "Move it away, or save under another root."
        )
    # A new name each time: a rank of a killed run may still be writing into the last one.
    stage = root / f".saving-{uuid4().hex}"
    stage.mkdir()
    return stage


def commit(stage: Path, path: Path) -> None:
    if not manifest.exists(path):
        disk.publish(stage, path)
        return
    old = path.rename(path.with_name(path.name + _REPLACED))
    try:
        disk.publish(stage, path)
    except OSError:
        if not path.exists():
            old.rename(path)
        raise
    _delete_or_warn(old)


def prune(root: Path, keep: int) -> None:
    found = saved(root)
    oldest_kept = [each for each in found if not _damage(each)][-keep:][0]
    for each in found[: found.index(oldest_kept)]:
        if not each.path.is_symlink():
            _delete_or_warn(each.path)


def _delete_or_warn(path: Path) -> None:
    """The new checkpoint is safe by now, so this is no reason to stop a run."""
    try:
        _delete(path)
    except OSError as error:
        warnings.warn(f"Could not delete the old checkpoint {path}: {cause(error)}", stacklevel=2)
