"""A local or network file system. Data is flushed, and then a rename commits it."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4

from .._base.messages import cause
from .._process import forks
from ..errors import EMAError
from .interface import Listing, Storage


class Disk(Storage[Path]):
    """The storage behind a `Path`: a local or network file system."""

    can_rename = True
    has_stale_listings = True  # NFS clients cache listings
    is_remote = False
    read_span_bytes = 1 << 20

    def local_path(self, file: Path) -> Path:
        return file

    def children(self, folder: Path) -> Listing:
        """List `folder`, leaving out any file that is deleted during the listing."""
        listing: Listing = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(folder)):
                # A save in the background may have pruned the entry since the scan.
                with suppress(FileNotFoundError):
                    listing[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return listing

    def is_file(self, path: Path) -> bool:
        return path.is_file()

    def is_folder(self, path: Path) -> bool:
        return path.is_dir()

    def is_link(self, path: Path) -> bool:
        return path.is_symlink()

    def size(self, file: Path) -> int:
        return file.stat().st_size

    def read(self, file: Path) -> bytes:
        return file.read_bytes()

    def read_each(self, files: Sequence[Path]) -> list[bytes | None]:
        contents: list[bytes | None] = [None] * len(files)
        for index, file in enumerate(files):
            with suppress(OSError):
                contents[index] = self.read(file)
        return contents

    def read_into(self, buffer: memoryview, file: Path, start: int) -> int:
        with file.open("rb") as stream:
            stream.seek(start)
            return stream.readinto(buffer)

    def prepare_to_write(self, folder: Path) -> None:
        """Make `folder` and its missing parents, and flush the name of each new folder.

        A checkpoint is durable only if all the folders above it are durable too.
        """
        new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
        if folder.is_file():
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
        folder.mkdir(parents=True, exist_ok=True)
        for new_folder in new_folders:
            flush(new_folder.parent)

    @contextmanager
    def create(self, file: Path, size: int) -> Iterator[IO[bytes]]:
        """Open `file` for writing, and flush its data to the disk when the block ends."""
        with file.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def write(self, file: Path, data: bytes) -> None:
        with self.create(file, len(data)) as stream:
            stream.write(data)

    def remove(self, folder: Path, names: Sequence[str]) -> None:
        for name in names:
            (folder / name).unlink(missing_ok=True)

    def remove_tree(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def claim(self, file: Path, name: bytes) -> Callable[[], None] | None:
        """Try to lock `file` with `flock`, and write the writer's `name` into the file.

        The operating system releases the lock of a writer that is killed.
        """
        try:
            descriptor = os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)
        except PermissionError:
            if not file.exists():
                raise
            # The lock file belongs to another user. Once it is gone, a later try makes a new one.
            _remove_unless_locked(file)
            return None
        forks.keep_from_forks(descriptor)
        with ExitStack() as cleanup:
            cleanup.callback(forks.close, descriptor)
            if not (_try_lock(descriptor) and _is_still_named(descriptor, file)):
                return None
            if os.fstat(descriptor).st_size:  # the file has the name of an earlier writer
                os.ftruncate(descriptor, 0)
            os.write(descriptor, name)
            # The descriptor stays open until the caller releases the lock by closing it.
            return cleanup.pop_all().close


def _try_lock(descriptor: int) -> bool:
    """Lock an open file without waiting. Return False if another process holds the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # File systems without locks raise errors of every kind, and those errors count as
        # success: there, the last writer to arrive wins. See [Note: the writer's lock].
        is_held_by_another = error.errno in (errno.EWOULDBLOCK, errno.EACCES)
        return not is_held_by_another
    return True


def _remove_unless_locked(file: Path) -> None:
    """Delete a lock file that another user's killed job has left behind.

    The file stays if a process holds its lock. If we may not even read the file, we cannot test
    the lock, and delete the file anyway.
    """
    with suppress(FileNotFoundError), ExitStack() as open_files:
        with suppress(PermissionError):
            # The file stays open, and so locked by us, until it is deleted.
            descriptor = open_files.enter_context(file.open("rb")).fileno()
            if not (_try_lock(descriptor) and _is_still_named(descriptor, file)):
                return
        file.unlink()


def _is_still_named(descriptor: int, file: Path) -> bool:
    """Return whether the path `file` still leads to the file that is open as `descriptor`.

    The last holder of a lock file may delete it after we open it and before we lock it.
    """
    try:
        return os.path.samestat(os.fstat(descriptor), file.stat())
    except FileNotFoundError:
        return False


def flush(path: Path) -> None:
    """Wait until a file's data, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(finished: Path, name: Path) -> None:
    """Rename a finished file, or a folder of flushed files, to `name` in one atomic step.

    The contents are flushed before the rename, and the new name is flushed after it.
    """
    flush(finished)
    os.replace(finished, name)
    flush(name.parent)


def discard_folder(folder: Path, hidden_prefix: str) -> None:
    """Rename `folder` to a new name that starts with `hidden_prefix`, and then delete it.

    The rename comes first, so that nobody finds or commits a half-deleted folder.
    """
    hidden = folder.with_name(hidden_prefix + uuid4().hex)
    folder.rename(hidden)
    shutil.rmtree(hidden)


def make_staging_folder(staging: Path, is_committed_whole: bool) -> None:
    """Make an empty folder to write in, and try the kind of rename that the commit will need.

    The commit renames the folder itself if `is_committed_whole`, and otherwise the files in it.
    A mounted bucket may be unable to rename. That should show now, and not after the whole write.
    """
    trial_folder = staging / "trial"
    trial_file = trial_folder / "file"
    renamed = staging / "renamed"
    trial_folder.mkdir(parents=True)
    trial_file.write_bytes(b"")
    to_rename = trial_folder if is_committed_whole else trial_file
    try:
        to_rename.rename(renamed)
    except OSError as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise EMAError(
            f"The file system of {staging.parent} cannot rename "
            f"{'folders' if is_committed_whole else 'files'} ({cause(error)}), so a write could "
            "not be committed. If it is a mounted bucket, give the bucket's URL instead, such as "
            "s3://bucket/run or gs://bucket/run."
        ) from error
    # Clear the trial away: first its folder, under whichever name, and then a renamed file.
    shutil.rmtree(renamed if is_committed_whole else trial_folder)
    renamed.unlink(missing_ok=True)
