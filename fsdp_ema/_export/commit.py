"""Making the files of an export appear whole or not at all, on a disk or in an object store.

[Note: committing an export]
An export is *sharded* if its weights are in several files. It then has an *index*, a JSON file that
names the weight file of each key. A library finds a sharded export by its index, and any other by
its only weight file, so that file appears last. *Stale* files are weight files or an index of an
earlier export, which the new export does not overwrite. A `WriterLock` keeps two jobs from writing
to one path.

On a disk, all files are first written into a hidden *staging* folder.
- An export that is one file, or a new folder, is committed by one rename.
- An existing folder may have the user's other files. So the new files move in one at a time, and
  then the stale files are deleted. The folder has one whole set of weights at every moment.
- The new weight files may have names that the old index points to. They are then first put into the
  folder under *interim* names, `new-<8 hex digits>-<name>`, and an interim index points to those
  while the final names are replaced. Afterwards the interim files count as stale.

An object store cannot rename, so the files are uploaded under their final names. The last object
commits: the index, or the only weight file, whose upload stays open until then. A store cannot
replace several objects at once. So it replaces an earlier export only if both exports have a single
weight file.
"""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Generic, NamedTuple
from uuid import uuid4

from .._base.locations import Location, Url
from .._base.messages import listing
from .._storage import disk, filesystem
from .._storage.interface import Where
from .._storage.writer_lock import WriterLock
from ..errors import EMAError
from .file_names import names_a_folder, stem_of
from .huggingface.folder import ModelFolder

# The model card may be the user's own work, so it is written only where there is none.
_MODEL_CARD = "README.md"

# A function that returns the text of the index, given a prefix for the name of each weight file.
_IndexText = Callable[[str], str]


class ExportCommit(ABC, Generic[Where]):
    """The destination of one export, while it is written. See [Note: committing an export].

    Call `begin`, then `create` for each weight file, then `commit`. Whatever happens, call
    `discard` in the end.
    """

    def __init__(
        self, path: Where, folder: ModelFolder, weight_files: list[str], index_text: _IndexText
    ) -> None:
        self.path: Where = path
        self._folder = folder
        self._weight_files = weight_files
        self._index_text = index_text
        self._lock: WriterLock | None = None
        self._is_sharded = len(weight_files) > 1
        # The index comes last, because it is what a library looks for.
        self._weights_and_index = list(weight_files)
        if self._is_sharded:
            self._weights_and_index.append(folder.index_name)

    @abstractmethod
    def begin(self) -> None:
        """Check the destination, lock it, and clear away what killed exports have left."""

    @abstractmethod
    def create(self, name: str, size: int) -> AbstractContextManager[IO[bytes]]:
        """Open the weight file `name` for writing about `size` bytes."""

    @abstractmethod
    def commit(self, texts: Mapping[str, str]) -> None:
        """Make the export appear. `texts` has the folder's text files, by name."""

    def discard(self) -> None:
        """Release the lock. Subclasses first clear away whatever is not committed."""
        if self._lock:
            self._lock.release()
        self._lock = None

    def require_sole_writer(self) -> None:
        """Raise if another job has taken over the lock."""
        if self._lock:
            self._lock.confirm()

    @contextmanager
    def blaming_other_writers(self) -> Iterator[None]:
        """Report a failure in the block as a conflict, if another job has taken over the lock.

        Such a job clears our files away, which otherwise looks like a fault of the storage.
        """
        try:
            yield
        except (OSError, EMAError):
            with suppress(OSError):
                self.require_sole_writer()
            raise

    def _check_destination(self, present: Collection[str]) -> None:
        """Raise if the path is of the wrong kind, or has weights that would spoil this export.

        `present` has the names in the path. It is empty unless the path is an existing folder.
        """
        path = self.path
        storage = filesystem.storage_for(path)
        exists_as_file = not present and storage.is_file(path)
        is_wrong_kind = exists_as_file if names_a_folder(path) else storage.is_folder(path)
        if is_wrong_kind:
            raise EMAError(
                f"{path} is a {'file' if exists_as_file else 'folder'}. A path that ends in "
                ".safetensors, .pt, .pth or .bin names a file, and any other a folder. "
                "Choose another path."
            )
        if conflicting_files := self._folder.conflicting_files(present):
            raise EMAError(
                f"{path} has {listing(conflicting_files)}, which a library would load in place of "
                "this export or on top of it. Choose another folder; or, to replace them with the "
                "command, give this folder as --like too."
            )

    def _stale_files(self, present: Collection[str]) -> list[str]:
        """Return the stale files among `present`, with an index before the files that it names."""
        stale = []
        for name in present:
            if stem_of(name) == self._folder.stem and name not in self._weights_and_index:
                stale.append(name)
        return sorted(stale, key=lambda name: name != self._folder.index_name)


class _WorkArea(NamedTuple):
    """The place on a disk for an export's lock file and staging folder."""

    folder: Path
    prefix: str  # how both names start; its leading dot hides them


class _DiskExportCommit(ExportCommit[Path]):
    """An export on a disk: files are written into a staging folder, and then renamed."""

    _staging: Path | None = None  # set by `begin`

    def _work_area(self) -> _WorkArea:
        """Return the work area: inside the path if that is an existing folder, else next to it.

        The parent of an existing folder may not be ours to write to.
        """
        if self.path.is_dir():
            return _WorkArea(self.path, ".export")
        return self._work_area_next_to_path()

    def _work_area_next_to_path(self) -> _WorkArea:
        return _WorkArea(self.path.parent, f".{self.path.name}")

    def begin(self) -> None:
        """Lock the path, delete the staging folders of killed exports, and make a new one."""
        self._check_destination(filesystem.children(self.path))
        area = self._lock_work_area()
        # Check again, for what a writer that we waited for has left.
        self._check_destination(filesystem.children(self.path))
        self._remove_leftovers(area)

        self._staging = area.folder / f"{area.prefix}.partial-{uuid4().hex}"
        is_new_folder = names_a_folder(self.path) and area.folder != self.path
        disk.make_staging_folder(self._staging, is_committed_whole=is_new_folder)

    def _lock_work_area(self) -> _WorkArea:
        """Take the lock, and return the work area that it is in."""
        while True:
            area = self._work_area()
            self._lock = WriterLock(area.folder / f"{area.prefix}.writer")
            if area == self._work_area():
                return area
            # The writer that we waited for has made the folder, so the lock now belongs inside.
            self._lock.release()

    def _remove_leftovers(self, area: _WorkArea) -> None:
        """Delete the staging folders of exports that were killed."""
        leftovers = _staging_folders_in(area)
        if area.folder == self.path:
            # An export that began before the folder existed had its work area next to the folder.
            leftovers += _staging_folders_in(self._work_area_next_to_path())
        # If another job has taken over the lock, the list may have that job's staging folder.
        self.require_sole_writer()
        for leftover in leftovers:
            with suppress(OSError):
                disk.discard_folder(leftover, f"{area.prefix}.partial-")

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[IO[bytes]]:
        assert self._staging
        with filesystem.create(self._staging / name, size) as stream:
            yield stream

    def commit(self, texts: Mapping[str, str]) -> None:
        """Add the text files and the index to the staging folder, and move all into place."""
        staging = self._staging
        path = self.path
        assert staging
        self.require_sole_writer()
        if not names_a_folder(path):
            disk.publish(staging / path.name, path)
            return

        text_files = list(texts)
        if _MODEL_CARD in texts and (path / _MODEL_CARD).exists():
            text_files.remove(_MODEL_CARD)
        for name in text_files:
            filesystem.write(staging / name, texts[name].encode())
        if self._is_sharded:
            filesystem.write(staging / self._folder.index_name, self._index_text("").encode())

        folder_existed = staging.parent == path
        if folder_existed:
            self._move_into_existing_folder(staging, text_files)
        else:
            disk.publish(staging, path)

    def _move_into_existing_folder(self, staging: Path, text_files: list[str]) -> None:
        """Move the files in among the user's, with one whole export there at every moment."""
        folder = self.path
        if self._is_sharded and any((folder / name).exists() for name in self._weight_files):
            # The old index names files that are about to be replaced, one at a time.
            self._switch_to_interim_files(staging)
        for name in (*text_files, *self._weights_and_index):
            disk.publish(staging / name, folder / name)
        for name in self._stale_files(filesystem.children(folder)):
            (folder / name).unlink()
            disk.flush(folder)

    def _switch_to_interim_files(self, staging: Path) -> None:
        """Give the new weight files interim names in the folder, and point the index to those."""
        folder = self.path
        prefix = f"new-{uuid4().hex[:8]}-"  # `stem_of` knows this form
        interim_index = staging / "interim"
        filesystem.write(interim_index, self._index_text(prefix).encode())
        for name in self._weight_files:
            _link_or_copy(staging / name, folder / (prefix + name))
        disk.flush(folder)
        disk.publish(interim_index, folder / self._folder.index_name)

    def discard(self) -> None:
        if self._staging:
            filesystem.storage_for(self._staging).remove_tree(self._staging)
        super().discard()


def _staging_folders_in(area: _WorkArea) -> list[Path]:
    """Return the staging folders in a work area, or none if we may not list it."""
    pattern = re.compile(rf"{re.escape(area.prefix)}\.partial(-[0-9a-f]{{32}})?")
    try:
        return [area.folder / name for name in os.listdir(area.folder) if pattern.fullmatch(name)]
    except PermissionError:
        return []


def _link_or_copy(file: Path, new_path: Path) -> None:
    try:
        os.link(file, new_path)
    except OSError:  # mounted buckets have no hard links
        shutil.copyfile(file, new_path)
        disk.flush(new_path)


class _StoreExportCommit(ExportCommit[Url]):
    """An export in an object store: the index commits it, or the upload of the only weight file."""

    def __init__(
        self, path: Url, folder: ModelFolder, weight_files: list[str], index_text: _IndexText
    ) -> None:
        super().__init__(path, folder, weight_files, index_text)
        # The upload of the only weight file. Closing the stack finishes that upload.
        self._open_upload = ExitStack()
        # The weight files of a sharded export that `discard` has to delete.
        self._uncommitted_files: list[str] = []
        # The names in the path, as `begin` lists them once it has the lock.
        self._present: Collection[str] = ()

    @property
    def _directory(self) -> Url:
        """The folder that the files go into."""
        return self.path if names_a_folder(self.path) else self.path.parent

    def begin(self) -> None:
        """Lock the path, refuse an export that cannot be replaced, and abort leftover uploads."""
        path = self.path
        # Check before locking, because a lock file inside `path` would hide that `path` is a file.
        self._check_destination(filesystem.children(path))
        self._lock = WriterLock(self._directory / f".{path.name}.writer")
        # Only a listing from after taking the lock shows an export that another job has just
        # finished. If we are refused now, `discard` also clears a lock that a killed job has left.
        self._present = filesystem.children(path)
        self._check_destination(self._present)
        self._require_replaceable(self._present)
        filesystem.storage_for(path).abort_uploads(self._directory, self._weights_and_index)

    def _require_replaceable(self, present: Collection[str]) -> None:
        """Raise if `present` has an earlier export that a single upload cannot replace."""
        committing_files = {self._folder.index_name, f"{self._folder.stem}.safetensors"}
        earlier = committing_files.intersection(present)
        one_upload_replaces_it = not self._is_sharded and earlier == set(self._weight_files)
        if earlier and not one_upload_replaces_it:
            raise EMAError(
                f"{self.path} holds an export, and a store cannot replace several files at once. "
                "Export to a new folder, or delete this one first."
            )

    @contextmanager
    def create(self, name: str, size: int) -> Iterator[IO[bytes]]:
        """Start an upload. If this is the only weight file, it stays unfinished until `commit`."""
        if self._is_sharded:
            self._uncommitted_files.append(name)
            with filesystem.create(self._directory / name, size) as stream:
                yield stream
        else:
            yield self._open_upload.enter_context(filesystem.create(self._directory / name, size))

    def commit(self, texts: Mapping[str, str]) -> None:
        """Upload the text files, delete the stale files, and then store the last object."""
        self.require_sole_writer()
        for name, text in texts.items():
            if name != _MODEL_CARD or name not in self._present:
                filesystem.write(self._directory / name, text.encode())
        filesystem.remove(self._directory, self._stale_files(self._present))

        self._uncommitted_files = []  # from here on, `discard` leaves the weight files alone
        self._open_upload.close()  # this commits an export that is not sharded
        if self._is_sharded:
            index = self._directory / self._folder.index_name
            filesystem.write(index, self._index_text("").encode())
            self.require_sole_writer()  # another writer may have replaced one of our weight files

    def discard(self) -> None:
        """Abort an unfinished upload, delete uncommitted weight files, and release the lock."""
        # An upload whose block ends with an exception is aborted, and not finished.
        self._open_upload.__exit__(InterruptedError, InterruptedError(), None)
        if self._uncommitted_files:
            with suppress(OSError, EMAError):  # after a failure here, the next export clears up
                self.require_sole_writer()
                filesystem.remove(self._directory, self._uncommitted_files)
        self._uncommitted_files = []
        super().discard()


def open_export_commit(
    path: Location, folder: ModelFolder, weight_files: list[str], index_text: _IndexText
) -> ExportCommit[Any]:
    """Return the `ExportCommit` that suits the storage of `path`. No file is touched yet."""
    can_rename = filesystem.storage_for(path).can_rename
    commit_class: type[ExportCommit[Any]] = _DiskExportCommit if can_rename else _StoreExportCommit
    return commit_class(path, folder, weight_files, index_text)
