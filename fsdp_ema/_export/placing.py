"""Making the files of an export appear whole or not at all, on a disk or in a store."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Generic, TypeVar
from uuid import uuid4

from .._base import storage
from .._base.url import Location, Url
from ..errors import EMAError, listing
from .folder import Folder, stem_of

PICKLES = (".pt", ".pth", ".bin")
Where = TypeVar("Where", Path, Url)
_USERS_OWN = "README.md"  # written only where there is none


def is_folder(path: Location) -> bool:
    return path.suffix.lower() not in (".safetensors", *PICKLES)


class _Place(Generic[Where]):
    def __init__(
        self, path: Where, folder: Folder, names: list[str], index: Callable[[str], str]
    ) -> None:
        self.path: Where = path
        self._folder, self._names, self._index = folder, names, index
        self._stage: Path | None = None  # on a disk
        self._open, self._written = ExitStack(), list[str]()  # in a store
        self._is_sharded = len(names) > 1
        # An index comes last: it is what a library looks for.
        self._weights = [*names, folder.index_name] if self._is_sharded else names

    def _check(self, path: Location, present: Collection[str], is_file: bool) -> None:
        if is_file if is_folder(path) else present or (isinstance(path, Path) and path.is_dir()):
            raise EMAError(
                f"{path} is a {'file' if is_file else 'folder'}. A path that ends in "
                ".safetensors, .pt, .pth or .bin names a file, and any other a folder. "
                "Choose another path."
            )
        if rivals := self._folder.rivals(present):
            raise EMAError(
                f"{path} has {listing(rivals)}, which a library would load in place of this export "
                "or on top of it. Choose another folder; or, to replace them with the command, "
                "give this folder as --like too."
            )

    def _stale(self, present: Collection[str]) -> list[str]:
        """Weight files of an earlier export. An index comes before the shards that it names."""
        ours = (name for name in present if stem_of(name) == self._folder.stem)
        stale = (name for name in ours if name not in self._weights)
        return sorted(stale, key=lambda name: name != self._folder.index_name)


class _OnDisk(_Place[Path]):
    """Files are written into a hidden folder, and renamed."""

    def begin(self) -> None:
        path = self.path
        self._check(path, storage.children(path), path.is_file())
        # Fixed names let the next export clear what a killed one left.
        beside, inside = path.parent / f".{path.name}.partial", path / ".export.partial"
        for leftover in (beside, inside):
            storage.remove_tree(leftover)
        self._stage = inside if path.is_dir() else beside
        storage.make_folder(self._stage)

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[IO[bytes]]:
        assert self._stage
        with storage.create(self._stage / name, size) as stream:
            yield stream

    def commit(self, texts: Mapping[str, str]) -> None:
        stage, path = self._stage, self.path
        assert stage
        if not is_folder(path):
            return storage.publish(stage / path.name, path)
        configs = [name for name in texts if name != _USERS_OWN or not (path / name).exists()]
        for name in configs:
            storage.write(stage / name, texts[name].encode())
        if self._is_sharded:
            storage.write(stage / self._folder.index_name, self._index("").encode())
        if stage.parent == path:
            return self._replace_in_folder(stage, configs)
        return storage.publish(stage, path)

    def _replace_in_folder(self, stage: Path, configs: list[str]) -> None:
        """Move in beside the user's other files, with one whole export there at every moment."""
        folder = self.path
        if self._is_sharded and any((folder / name).exists() for name in self._names):
            # The old index names these same files. Point it at a second set while they change.
            prefix = f"new-{uuid4().hex[:8]}-"
            storage.write(stage / "interim", self._index(prefix).encode())
            for name in self._names:
                _duplicate(stage / name, folder / (prefix + name))
            storage.flush(folder)
            storage.publish(stage / "interim", folder / self._folder.index_name)
        for name in (*configs, *self._weights):
            storage.publish(stage / name, folder / name)
        for name in self._stale(storage.children(folder)):
            (folder / name).unlink()
            storage.flush(folder)

    def discard(self) -> None:
        if self._stage:
            storage.remove_tree(self._stage)


def _duplicate(file: Path, name: Path) -> None:
    try:
        os.link(file, name)
    except OSError:  # mounted buckets have no hard links
        shutil.copyfile(file, name)
        storage.flush(name)


class _InStore(_Place[Url]):
    """The last object commits: the index, or the upload of the only weight file."""

    @property
    def _home(self) -> Url:
        return self.path if is_folder(self.path) else self.path.parent

    def begin(self) -> None:
        path, whole = self.path, {self._folder.index_name, f"{self._folder.stem}.safetensors"}
        self._present = storage.children(path)
        self._check(path, self._present, not self._present and storage.is_file(path))
        if (earlier := whole & self._present.keys()) and (
            self._is_sharded or earlier - {*self._names}
        ):
            raise EMAError(
                f"{path} holds an export, and a store cannot replace several files at once. Export "
                "to a new folder, or delete this one first."
            )
        storage.abort_uploads(self._home, self._weights)

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[IO[bytes]]:
        if self._is_sharded:
            self._written.append(name)
            with storage.create(self._home / name, size) as stream:
                yield stream
        else:
            yield self._open.enter_context(storage.create(self._home / name, size))

    def commit(self, texts: Mapping[str, str]) -> None:
        for name, text in texts.items():
            if name != _USERS_OWN or name not in self._present:
                storage.write(self._home / name, text.encode())
        storage.remove(self._home, self._stale(self._present))
        self._written = []
        self._open.close()
        if self._is_sharded:
            storage.write(self._home / self._folder.index_name, self._index("").encode())

    def discard(self) -> None:
        self._open.__exit__(InterruptedError, InterruptedError(), None)  # drops an open upload
        with suppress(OSError):  # the server may be gone; the next export clears up
            storage.remove(self._home, self._written)
        self._written = []


def place_for(
    path: Location, folder: Folder, names: list[str], index: Callable[[str], str]
) -> _OnDisk | _InStore:
    """`names` are the weight files, and `index` gives their index with a prefix on each name."""
    if isinstance(path, Path):
        return _OnDisk(path, folder, names, index)
    return _InStore(path, folder, names, index)
