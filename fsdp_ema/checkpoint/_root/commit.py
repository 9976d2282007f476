"""Committing, replacing and deleting a checkpoint, so that it appears whole or not at all.

[Note: committing a checkpoint]
The *staging folder* is where the ranks write their files. The *commit* is the one step that turns
those files into a checkpoint. A job may be killed at any line, so each save begins by clearing up
what earlier saves have left. All code in this file runs on rank 0, under the root's lock. See
[Note: the writer's lock].

On a disk, the staging folder is `.saving-<id>`, and renaming it to `step-N` is the commit.

- A folder cannot replace another folder in one step. So an existing `step-N` is first renamed to
  `step-N.replaced`, where it is still a complete checkpoint. It is deleted if the new checkpoint
  arrives, and otherwise gets its name back.
- To delete a checkpoint, we first rename it to `.deleting-<id>`.

An object store cannot rename, so the staging folder is `step-N` itself. Each save gives its files
new names. The checkpoint consists of the files that the manifest names, and writing the manifest,
which comes last, is the commit.

- Before a save or a deletion changes the folder, it writes the *marker* `.unfinished-step-N`.
- Afterwards it *tidies* the folder: it deletes our files that the manifest does not name, updates
  the root's summary (see `catalog.py`), and removes the marker. A folder without a manifest is
  emptied, a user's files included. The next save tidies any folder that is still marked.
- To delete a checkpoint, we first delete its manifest.

In a store, a new job takes the lock over from an old job at once. The old job may still have a
request on its way, which can arrive at any time. Three rules deal with such a *late request*:

1. A job's data files have names that no other job uses, so a late write to them does no harm.
2. The manifest, DCP's `.metadata` and the summary have names that all jobs share. They are changed
   only by `_StoreCommit._replace`, whose request is conditional where the store offers that.
3. Files are deleted only from a listing that was made under the lock.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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

# On a disk, the suffix of a complete checkpoint that has been moved aside for its replacement.
_REPLACED = ".replaced"
# On a disk, the folders that a killed save can leave in the root.
_HALF_DONE_FOLDER = r"\.(saving|deleting)-[0-9a-f]{32}"
_MOVED_ASIDE_FOLDER = rf"step-\d+\{_REPLACED}"
# In a store, the marker of any folder that this file writes.
_MARKER = rf"{re.escape(UNFINISHED)}({CHECKPOINT}|{SNAPSHOT}|{FROZEN})"


class StagingFolder(NamedTuple):
    """The folder and the file names that the ranks use for one save.

    Each save gets new paths, because a rank of a killed run may still be writing to the old paths.
    """

    folder: str  # the folder's name inside the root
    token: str = ""  # in a store, the part of each file's name that is unique to this save
    metadata_file: str = manifest.METADATA

    def data_file(self, rank: int) -> str:
        return f"__{rank}_0{self.token}.distcp"


@contextmanager
def housekeeping(doing: str) -> Iterator[None]:
    """Turn an `OSError` inside the block into the warning "Could not <doing>".

    Use this for work that no checkpoint depends on, whose failure is no reason to stop a run.
    """
    try:
        yield
    except OSError as error:
        warn(f"Could not {doing}: {cause(error)}")


class CheckpointCommit(ABC, Generic[Where]):
    """Rank 0's part in one write of the checkpoint `path`. See [Note: committing a checkpoint].

    The constructor takes the root's lock. The caller then calls `begin`, either `finish` or
    `abort`, and finally `lock.release()`.
    """

    def __init__(self, path: Where) -> None:
        self.path: Where = path
        self.root: Where = path.parent
        self._id = uuid4().hex
        self.lock = WriterLock(self.root / ".writer")

    def _require_replaceable(self, present: Listing) -> None:
        """Raise if something that `save` did not write is at `path`, whose listing is `present`."""
        storage = filesystem.storage_for(self.path)
        # A file is in the way only where a rename has to give the folder the file's name.
        is_link_or_file = storage.is_link(self.path) or (
            storage.can_rename and storage.is_file(self.path)
        )
        is_foreign_folder = bool(present) and manifest.NAME not in present
        if is_link_or_file or is_foreign_folder:
            raise EMAError(
                f"{self.path} exists and was not written by checkpoint.save, so it will not be "
                "replaced. Move it away, or save under another root."
            )

    @abstractmethod
    def begin(self) -> StagingFolder:
        """Clear up what killed saves have left, and return where the ranks are to write."""

    @abstractmethod
    def finish(self, manifest_bytes: bytes) -> None:
        """Commit with this manifest. All other files of the staging folder must be stored."""

    @abstractmethod
    def abort(self) -> None:
        """Delete the files that a failed save has written, unless they are committed."""

    @abstractmethod
    def delete(self, old: Where) -> None:
        """Delete another checkpoint of the root, in such a way that nobody finds half of it."""


class _DiskCommit(CheckpointCommit[Path]):
    """A commit on a disk, which renames a hidden staging folder to the checkpoint's name."""

    @property
    def _staging(self) -> Path:
        return self.root / f".saving-{self._id}"

    def begin(self) -> StagingFolder:
        """Clear up after killed saves, and make the hidden staging folder."""
        names = list(filesystem.children(self.root))
        self.lock.confirm()  # so the listing has no folder of a newer writer
        for name in names:
            with housekeeping(f"clear up {self.root / name}"):
                if re.fullmatch(_HALF_DONE_FOLDER, name):
                    self.delete(self.root / name)
                elif re.fullmatch(_MOVED_ASIDE_FOLDER, name):
                    self._finish_replacing(self.root / name)
        self._require_replaceable(filesystem.children(self.path))
        disk.make_staging_folder(self._staging, is_committed_whole=True)
        return StagingFolder(self._staging.name)

    def _finish_replacing(self, moved_aside: Path) -> None:
        """Delete a checkpoint that was moved aside, or put it back if no replacement has arrived.

        Do nothing if `moved_aside` does not exist, or has no manifest.
        """
        original_path = moved_aside.with_suffix("")
        if not (moved_aside / manifest.NAME).exists():
            return
        if not original_path.exists():
            disk.publish(moved_aside, original_path)
            return
        # Files that a user put into the old checkpoint, such as an export, move to the new one.
        for name in filesystem.children(moved_aside):
            if not manifest.is_checkpoint_file(name) and not (original_path / name).exists():
                (moved_aside / name).rename(original_path / name)
                disk.flush(original_path)
        self.delete(moved_aside)

    def finish(self, manifest_bytes: bytes) -> None:
        """Write the manifest, move any old checkpoint aside, and rename the staging folder."""
        filesystem.write(self._staging / manifest.NAME, manifest_bytes)
        self.lock.confirm()
        moved_aside = self.path.with_name(self.path.name + _REPLACED)
        if (self.path / manifest.NAME).exists():
            self.path.rename(moved_aside)
        try:
            disk.publish(self._staging, self.path)  # the commit
        finally:
            with housekeeping(f"clear up {moved_aside}"):
                self._finish_replacing(moved_aside)

    def abort(self) -> None:
        filesystem.storage_for(self.root).remove_tree(self._staging)

    def delete(self, old: Path) -> None:
        disk.discard_folder(old, ".deleting-")


class _StoreCommit(CheckpointCommit[Url]):
    """A commit in an object store, which writes the manifest last.

    [Note: committing a checkpoint] explains markers, tidying and late requests.
    """

    def _marker_of(self, folder: Url) -> Url:
        return self.root / (UNFINISHED + folder.name)

    def _replace(self, file: Url, data: bytes | None) -> None:
        """Write a file whose name all jobs share, or delete the file if `data` is None.

        We read the file's version, confirm the lock, and then send a request that is conditional
        on the version. If a job takes over after the confirmation and changes the file, the file
        has a new version. A store that has conditions then refuses our request, however late.
        """
        store = cast(ObjectStore, filesystem.storage_for(file))
        version = store.version(file)
        self.lock.confirm()
        with suppress(OSError):
            store.replace(file, version, data)
            return
        # Try once more, because a late request of an older job may have changed the version.
        version = store.version(file)
        self.lock.confirm()
        store.replace(file, version, data)

    def begin(self) -> StagingFolder:
        """Tidy each folder that is still marked, and then mark this checkpoint's folder."""
        names = filesystem.children(self.root)
        for name in names:
            if re.fullmatch(_MARKER, name):
                folder = self.root / name.removeprefix(UNFINISHED)
                with housekeeping(f"clear up {folder}"):
                    self._tidy(folder)
        if self.path.name in names:
            self._require_replaceable(filesystem.children(self.path))
        filesystem.write(self._marker_of(self.path), b"")
        token = f".{self._id[:12]}"
        return StagingFolder(self.path.name, token, manifest.METADATA + token)

    def finish(self, manifest_bytes: bytes) -> None:
        """Write the manifest, and then tidy the folder."""
        self._replace(self.path / manifest.NAME, manifest_bytes)  # the commit
        self.lock.confirm()
        with housekeeping(f"clear up after saving {self.path}"):
            self._tidy(self.path, manifest.decode(manifest_bytes, self.path))

    def abort(self) -> None:
        # Without a marker, the folder may be another tool's, which `begin` has refused to replace.
        if filesystem.is_file(self._marker_of(self.path)):
            self._tidy(self.path)

    def delete(self, old: Url) -> None:
        filesystem.write(self._marker_of(old), b"")
        self._replace(old / manifest.NAME, None)  # from here on, `old` is no checkpoint
        self._tidy(old)

    def _tidy(self, folder: Url, record: Manifest | None = None) -> None:
        """Make a marked folder agree with its manifest, update the summary, and remove the marker.

        A folder without a manifest is emptied. `record` is the manifest if the caller already has
        it. After a kill, it is safe to tidy the folder again.
        """
        present = filesystem.children(folder)
        is_damaged = False
        if record is None:
            try:
                record = manifest.read(folder, present)
            except Damaged:
                # We cannot know which files belong to the checkpoint, so all files stay.
                is_damaged = True
        self.lock.confirm()  # so `present` has no file of a newer writer
        filesystem.storage_for(folder).abort_uploads(folder)
        if record is not None:
            self._copy_metadata_to_usual_name(folder, record)
            self._delete_unnamed_files(folder, record, present)
        elif not is_damaged:
            self._delete_contents(folder, present)
        if re.fullmatch(CHECKPOINT, folder.name):
            self._replace(self.root / SUMMARY, Catalog(self.root).encode_summary())
        filesystem.remove(self.root, [UNFINISHED + folder.name])

    def _copy_metadata_to_usual_name(self, folder: Url, record: Manifest) -> None:
        """Copy the save's metadata file to `.metadata`, the name that `dcp.load` looks for."""
        if record.metadata_file != manifest.METADATA:
            metadata = filesystem.read(folder / record.metadata_file)
            self._replace(folder / manifest.METADATA, metadata)

    def _delete_unnamed_files(self, folder: Url, record: Manifest, present: Listing) -> None:
        """Delete our files that the manifest does not name. A user's own files stay."""
        needed = {manifest.NAME, manifest.METADATA, *record.files}
        unnamed = [
            name for name in present if manifest.is_checkpoint_file(name) and name not in needed
        ]
        filesystem.remove(folder, unnamed)

    def _delete_contents(self, folder: Url, present: Listing) -> None:
        """Delete all that is `present` in a folder without a manifest, subfolders included."""
        self._replace(folder / manifest.METADATA, None)  # all jobs share this name
        files = [name for name, size in present.items() if size is not None]
        filesystem.remove(folder, [name for name in files if name != manifest.METADATA])
        subfolders = present.keys() - files
        for name in subfolders:
            filesystem.storage_for(folder).remove_tree(folder / name)


def open_commit(path: Location) -> CheckpointCommit[Any]:
    """Take the root's lock, and return the kind of commit that suits the storage of `path`."""
    commit_class: type[CheckpointCommit[Any]] = (
        _DiskCommit if filesystem.storage_for(path).can_rename else _StoreCommit
    )
    return commit_class(path)
