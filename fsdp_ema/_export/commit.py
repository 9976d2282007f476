"""Making the files of an export appear whole or not at all, on a disk or in a store."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Generic
from uuid import uuid4

from .._base.locations import Location, Url
from .._base.messages import listing
from .._storage import disk, filesystem
from .._storage.interface import Where
from .._storage.writer_lock import WriterLock
from ..errors import EMAError
from .file_names import is_folder, stem_of
from .huggingface.folder import ModelFolder

_USERS_OWN = "README.md"  # written only where there is none


class ExportCommit(ABC, Generic[Where]):
    """Call `begin`, `create` for each weight file, `commit`, and whatever happens `discard`."""

    def __init__(
        self, path: Where, folder: ModelFolder, names: list[str], index: Callable[[str], str]
    ) -> None:
        self.path: Where = path
        self._folder, self._names, self._index = folder, names, index
        self._lock: WriterLock | None = None
        self._staging: Path | None = None  # on a disk
        self._open, self._written = ExitStack(), list[str]()  # in a store
        self._is_sharded = len(names) > 1
        # An index comes last: it is what a library looks for.
        self._weights = [*names, folder.index_name] if self._is_sharded else names

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def create(self, name: str, size: int) -> AbstractContextManager[IO[bytes]]: ...

    @abstractmethod
    def commit(self, texts: Mapping[str, str]) -> None:
        """`texts` are the folder's other files."""

    def discard(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    def require_sole_writer(self) -> None:
        if self._lock:
            self._lock.confirm()

    @contextmanager
    def blaming_other_writers(self) -> Iterator[None]:
        """A job that takes over clears our files away, which looks like a fault of the storage."""
        try:
            yield
        except (OSError, EMAError):
            with suppress(OSError):
                self.require_sole_writer()
            raise

    def _check(self, present: Collection[str]) -> None:
        path, storage = self.path, filesystem.storage_for(self.path)
        is_file = not present and storage.is_file(path)
        if is_file if is_folder(path) else storage.is_folder(path):
            raise EMAError(
                f"{path} is a {'file' if is_file else 'folder'}. A path that ends in "
                ".safetensors, .pt, .pth or .bin names a file, and any other a folder. "
                "Choose another path."
            )
        if conflicting_files := self._folder.conflicting_files(present):
            raise EMAError(
                f"{path} has {listing(conflicting_files)}, which a library would load in place of "
                "this export or on top of it. Choose another folder; or, to replace them with the "
                "command, give this folder as --like too."
            )

    def _stale(self, present: Collection[str]) -> list[str]:
        """Weight files of an earlier export. An index comes before the shards that it names."""
        ours = (name for name in present if stem_of(name) == self._folder.stem)
        stale = (name for name in ours if name not in self._weights)
        return sorted(stale, key=lambda name: name != self._folder.index_name)


class _DiskExportCommit(ExportCommit[Path]):
    """Files are written into a hidden folder, and renamed."""

    def _home_and_prefix(self) -> tuple[Path, str]:
        """Where the hidden folder goes. The parent of an existing folder may not be ours."""
        if self.path.is_dir():
            return self.path, ".export"
        return self.path.parent, f".{self.path.name}"

    def begin(self) -> None:
        self._check(filesystem.children(self.path))
        while True:
            home, prefix = self._home_and_prefix()
            self._lock = WriterLock(home / f"{prefix}.writer")
            if (home, prefix) == self._home_and_prefix():
                break
            self._lock.release()  # the writer that we waited for has made the folder
        self._check(filesystem.children(self.path))  # again, for what that writer has left
        leftovers = self._leftovers(home, prefix)
        if home == self.path:
            leftovers += self._leftovers(home.parent, f".{home.name}")
        self._lock.confirm()
        for leftover in leftovers:
            with suppress(OSError):
                disk.discard_folder(leftover, f"{prefix}.partial-")
        self._staging = home / f"{prefix}.partial-{uuid4().hex}"
        disk.make_staging_folder(
            self._staging, is_committed_whole=is_folder(self.path) and home != self.path
        )

    @staticmethod
    def _leftovers(home: Path, prefix: str) -> list[Path]:
        """The hidden folders of exports that were killed."""
        pattern = re.compile(rf"{re.escape(prefix)}\.partial(-[0-9a-f]{{32}})?")
        try:
            return [home / name for name in os.listdir(home) if pattern.fullmatch(name)]
        except PermissionError:
            return []

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[IO[bytes]]:
        assert self._staging
        with filesystem.create(self._staging / name, size) as stream:
            yield stream

    def commit(self, texts: Mapping[str, str]) -> None:
        staging, path = self._staging, self.path
        assert staging
        self.require_sole_writer()
        if not is_folder(path):
            return disk.publish(staging / path.name, path)
        configs = [name for name in texts if name != _USERS_OWN or not (path / name).exists()]
        for name in configs:
            filesystem.write(staging / name, texts[name].encode())
        if self._is_sharded:
            filesystem.write(staging / self._folder.index_name, self._index("").encode())
        if staging.parent == path:
            return self._replace_in_folder(staging, configs)
        return disk.publish(staging, path)

    def _replace_in_folder(self, staging: Path, configs: list[str]) -> None:
        """Move in beside the user's other files, with one whole export there at every moment."""
        folder = self.path
        if self._is_sharded and any((folder / name).exists() for name in self._names):
            # The old index names these same files. Point it at a second set while they change.
            prefix = f"new-{uuid4().hex[:8]}-"
            filesystem.write(staging / "interim", self._index(prefix).encode())
            for name in self._names:
                _duplicate(staging / name, folder / (prefix + name))
            disk.flush(folder)
            disk.publish(staging / "interim", folder / self._folder.index_name)
        for name in (*configs, *self._weights):
            disk.publish(staging / name, folder / name)
        for name in self._stale(filesystem.children(folder)):
            (folder / name).unlink()
            disk.flush(folder)

    def discard(self) -> None:
        if self._staging:
            filesystem.storage_for(self._staging).remove_tree(self._staging)
        super().discard()


def _duplicate(file: Path, name: Path) -> None:
    try:
        os.link(file, name)
    except OSError:  # mounted buckets have no hard links
        shutil.copyfile(file, name)
        disk.flush(name)


class _StoreExportCommit(ExportCommit[Url]):
    """The last object commits: the index, or the upload of the only weight file."""

    @property
    def _home(self) -> Url:
        return self.path if is_folder(self.path) else self.path.parent

    def begin(self) -> None:
        path = self.path
        self._check(filesystem.children(path))  # a lock inside would hide that `path` is a file
        self._lock = WriterLock(self._home / f".{path.name}.writer")
        # Only a listing from after taking the lock shows an export that another job has just
        # finished. If we are refused now, `discard` also clears a lock that a killed job has left.
        self._present = filesystem.children(path)
        self._check(self._present)
        last_objects = {self._folder.index_name, f"{self._folder.stem}.safetensors"}
        earlier = last_objects & self._present.keys()
        if earlier and (self._is_sharded or earlier != set(self._names)):
            raise EMAError(
                f"{path} holds an export, and a store cannot replace several files at once. Export "
                "to a new folder, or delete this one first."
            )
        filesystem.storage_for(path).abort_uploads(self._home, self._weights)

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[IO[bytes]]:
        if self._is_sharded:
            self._written.append(name)
            with filesystem.create(self._home / name, size) as stream:
                yield stream
        else:
            yield self._open.enter_context(filesystem.create(self._home / name, size))

    def commit(self, texts: Mapping[str, str]) -> None:
        self.require_sole_writer()
        for name, text in texts.items():
            if name != _USERS_OWN or name not in self._present:
                filesystem.write(self._home / name, text.encode())
        filesystem.remove(self._home, self._stale(self._present))
        self._written = []
        self._open.close()
        if self._is_sharded:
            filesystem.write(self._home / self._folder.index_name, self._index("").encode())
            self.require_sole_writer()  # or the other writer may have replaced a shard

    def discard(self) -> None:
        self._open.__exit__(InterruptedError, InterruptedError(), None)  # drops an open upload
        if self._written:
            with suppress(OSError, EMAError):  # the next export clears up
                self.require_sole_writer()
                filesystem.remove(self._home, self._written)
        self._written = []
        super().discard()


def open_export_commit(
    path: Location, folder: ModelFolder, names: list[str], index: Callable[[str], str]
) -> ExportCommit[Any]:
    """`names` are the weight files, and `index` gives their index with a prefix on each name."""
    kind: type[ExportCommit[Any]] = (
        _DiskExportCommit if filesystem.storage_for(path).renames else _StoreExportCommit
    )
    return kind(path, folder, names, index)
