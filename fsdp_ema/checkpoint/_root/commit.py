"""How a checkpoint's folder appears whole or not at all, is replaced, and is deleted.

On a disk it is written under a hidden name and renamed. In a store its objects have names of
their own, and it is whatever the manifest names, which is written last. All of this runs on rank
0.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, cast
from uuid import uuid4

from ..._base.locations import Location, Url
from ..._base.messages import cause
from ..._storage import disk, filesystem
from ..._storage.interface import Listing, Where
from ..._storage.object_store import ObjectStore
from ..._storage.writer_lock import WriterLock
from ...errors import Damaged, EMAError, warn
from .._format import manifest
from .._format.manifest import Manifest
from .catalog import Catalog
from .folder_names import CHECKPOINT, FROZEN, SNAPSHOT, SUMMARY, UNFINISHED

# A folder cannot replace another in one step. The old one waits under this suffix, complete.
_REPLACED = ".replaced"


class StagingFolder(NamedTuple):
    """Where the files of one save go. Each save has new names: a rank of a killed run may still be
    writing to the last ones."""

    folder: str  # inside the root
    token: str = ""  # in the names of the data files
    metadata_file: str = manifest.METADATA

    def data_file(self, rank: int) -> str:
        return f"__{rank}_0{self.token}.distcp"


@contextmanager
def housekeeping(doing: str) -> Iterator[None]:
    """Around work that no checkpoint depends on, whose failure is no reason to stop a run."""
    try:
        yield
    except OSError as error:
        warn(f"Could not {doing}: {cause(error)}")


class CheckpointCommit(ABC, Generic[Where]):
    """One write of the checkpoint `path`. It holds the root's lock until `lock.release()`."""

    def __init__(self, path: Where) -> None:
        self.path: Where = path
        self.root: Where = path.parent
        self._id = uuid4().hex
        self.lock = WriterLock(self.root / ".writer")

    def _refuse_foreign(self, present: Listing) -> None:
        storage = filesystem.storage_for(self.path)
        is_other = storage.is_link(self.path) or (storage.renames and storage.is_file(self.path))
        if is_other or (present and manifest.NAME not in present):
            raise EMAError(
                f"{self.path} exists and was not written by checkpoint.save, so it will not be "
                "replaced. Move it away, or save under another root."
            )

    @abstractmethod
    def begin(self) -> StagingFolder:
        """Clear what killed saves left, and make room to write."""

    @abstractmethod
    def finish(self, record: bytes) -> None:
        """Commit with this manifest, once all other files of the staging folder are stored."""

    @abstractmethod
    def abort(self) -> None: ...

    @abstractmethod
    def delete(self, old: Where) -> None:
        """Delete another checkpoint of the root, so that half of it is never found."""


class _DiskCommit(CheckpointCommit[Path]):
    @property
    def _staging(self) -> Path:
        return self.root / f".saving-{self._id}"

    def begin(self) -> StagingFolder:
        names = list(filesystem.children(self.root))
        self.lock.confirm()
        for name in names:
            with housekeeping(f"clear up {self.root / name}"):
                if re.fullmatch(r"\.(saving|deleting)-[0-9a-f]{32}", name):
                    self.delete(self.root / name)
                elif re.fullmatch(rf"step-\d+\{_REPLACED}", name):
                    self._finish_replacing(self.root / name)
        self._refuse_foreign(filesystem.children(self.path))
        disk.make_staging_folder(self._staging, is_committed_whole=True)
        return StagingFolder(self._staging.name)

    def _finish_replacing(self, old: Path) -> None:
        """Delete the checkpoint that was moved aside, or put it back if no new one came."""
        new = old.with_suffix("")
        if not (old / manifest.NAME).exists():
            return
        if not new.exists():
            disk.publish(old, new)
            return
        # What a user put into a checkpoint's folder, such as an export, outlasts its replacement.
        for name in filesystem.children(old):
            if not manifest.is_ours(name) and not (new / name).exists():
                (old / name).rename(new / name)
                disk.flush(new)
        self.delete(old)

    def finish(self, record: bytes) -> None:
        filesystem.write(self._staging / manifest.NAME, record)
        self.lock.confirm()
        old = self.path.with_name(self.path.name + _REPLACED)
        if (self.path / manifest.NAME).exists():
            self.path.rename(old)
        try:
            disk.publish(self._staging, self.path)
        finally:
            with housekeeping(f"clear up {old}"):
                self._finish_replacing(old)

    def abort(self) -> None:
        filesystem.storage_for(self.root).remove_tree(self._staging)

    def delete(self, old: Path) -> None:
        disk.discard_folder(old, ".deleting-")


class _StoreCommit(CheckpointCommit[Url]):
    """A job that was overtaken may still have a request on its way, which can land at any time.

    It does no harm to a file with a name of that job's own. The names that jobs share are changed
    by `_replace` alone. And files are deleted only from a listing that was made under the lock.
    """

    def _replace(self, file: Url, data: bytes | None) -> None:
        """Any job that overtakes us after the check of the lock changes the file's version."""
        store = cast(ObjectStore, filesystem.storage_for(file))
        for is_last_try in (False, True):
            version = store.version(file)
            self.lock.confirm()
            # It may be a late request of an older job that has changed the version.
            with nullcontext() if is_last_try else suppress(OSError):
                return store.replace(file, version, data)

    def begin(self) -> StagingFolder:
        names = filesystem.children(self.root)
        for name in names:
            if re.fullmatch(rf"{re.escape(UNFINISHED)}({CHECKPOINT}|{SNAPSHOT}|{FROZEN})", name):
                folder = self.root / name.removeprefix(UNFINISHED)
                with housekeeping(f"clear up {folder}"):
                    self._tidy(folder)
        if self.path.name in names:
            self._refuse_foreign(filesystem.children(self.path))
        filesystem.write(self.root / (UNFINISHED + self.path.name), b"")
        token = f".{self._id[:12]}"
        return StagingFolder(self.path.name, token, manifest.METADATA + token)

    def finish(self, record: bytes) -> None:
        self._replace(self.path / manifest.NAME, record)
        self.lock.confirm()
        with housekeeping(f"clear up after saving {self.path}"):
            self._tidy(self.path, manifest.decode(record, self.path))

    def abort(self) -> None:
        # Without our marker, the folder is not ours to clear.
        if filesystem.is_file(self.root / (UNFINISHED + self.path.name)):
            self._tidy(self.path)

    def delete(self, old: Url) -> None:
        filesystem.write(self.root / (UNFINISHED + old.name), b"")
        self._replace(old / manifest.NAME, None)
        self._tidy(old)

    def _tidy(self, folder: Url, record: Manifest | None = None) -> None:
        """Leave what the manifest names, or nothing if there is none. It can be run again."""
        present, storage = filesystem.children(folder), filesystem.storage_for(folder)
        is_damaged = False
        try:
            record = record or manifest.read(folder, present)
        except Damaged:
            is_damaged = True  # it is not known what belongs to the checkpoint, so all stays
        self.lock.confirm()
        storage.abort_uploads(folder)
        if record:
            if record.metadata_file != manifest.METADATA:  # dcp.load looks for the usual name
                metadata = filesystem.read(folder / record.metadata_file)
                self._replace(folder / manifest.METADATA, metadata)
            kept = {manifest.NAME, manifest.METADATA, *record.files}
            ours = filter(manifest.is_ours, present)
            filesystem.remove(folder, [name for name in ours if name not in kept])
        elif not is_damaged:
            self._replace(folder / manifest.METADATA, None)
            files = [name for name, size in present.items() if size is not None]
            filesystem.remove(folder, [name for name in files if name != manifest.METADATA])
            for name in present.keys() - files:
                storage.remove_tree(folder / name)
        if re.fullmatch(CHECKPOINT, folder.name):
            self._replace(self.root / SUMMARY, Catalog(self.root).summary())
        filesystem.remove(self.root, [UNFINISHED + folder.name])


def open_commit(path: Location) -> CheckpointCommit[Any]:
    kind: type[CheckpointCommit[Any]] = (
        _DiskCommit if filesystem.storage_for(path).renames else _StoreCommit
    )
    return kind(path)
