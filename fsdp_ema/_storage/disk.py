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
    renames = True
    has_stale_listings = True  # NFS clients cache them
    is_remote = False
    read_span_bytes = 1 << 20

    def local_path(self, file: Path) -> Path:
        return file

    def children(self, folder: Path) -> Listing:
        found: Listing = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(folder)):
                with suppress(FileNotFoundError):  # pruned by a save in the background
                    found[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return found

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
        found: list[bytes | None] = [None] * len(files)
        for index, file in enumerate(files):
            with suppress(OSError):
                found[index] = self.read(file)
        return found

    def read_into(self, buffer: memoryview, file: Path, start: int) -> int:
        with file.open("rb") as stream:
            stream.seek(start)
            return stream.readinto(buffer)

    def prepare_to_write(self, folder: Path) -> None:
        """`mkdir -p`, flushed: a checkpoint is only as safe as the folders above it."""
        missing = [each for each in (folder, *folder.parents) if not each.exists()]
        if folder.is_file():
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
        folder.mkdir(parents=True, exist_ok=True)
        for each in missing:
            flush(each.parent)

    @contextmanager
    def create(self, file: Path, size: int) -> Iterator[IO[bytes]]:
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
        """The operating system lets go of a killed writer's lock."""
        try:
            descriptor = os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)
        except PermissionError:
            if not file.exists():
                raise
            _remove_if_nobody_holds(file)
            return None
        forks.keep_from_forks(descriptor)
        with ExitStack() as failing:
            failing.callback(forks.close, descriptor)
            if not (_lock(descriptor) and _is_still_named(descriptor, file)):
                return None
            if os.fstat(descriptor).st_size:
                os.ftruncate(descriptor, 0)
            os.write(descriptor, name)
            return failing.pop_all().close


def _lock(descriptor: int) -> bool:
    """False if another process holds the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # File systems without locks have errors of every kind. There the last writer to come wins.
        return error.errno not in (errno.EWOULDBLOCK, errno.EACCES)
    return True


def _remove_if_nobody_holds(file: Path) -> None:
    """For a lock file that another user's killed job has left."""
    with suppress(FileNotFoundError), ExitStack() as stack:
        with suppress(PermissionError):
            descriptor = stack.enter_context(file.open("rb")).fileno()
            if not (_lock(descriptor) and _is_still_named(descriptor, file)):
                return
        file.unlink()


def _is_still_named(descriptor: int, file: Path) -> bool:
    """False if the last holder deleted the file between our opening and our locking it."""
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
    """Give a finished file, or a folder of flushed files, its name in one atomic step."""
    flush(finished)
    os.replace(finished, name)
    flush(name.parent)


def discard_folder(folder: Path, hidden_prefix: str) -> None:
    """Take a folder's name away and then delete it, so that nobody finds or commits half of it."""
    shutil.rmtree(folder.rename(folder.with_name(hidden_prefix + uuid4().hex)))


def make_staging_folder(staging: Path, is_committed_whole: bool) -> None:
    """Make a folder to write in, and try the rename that will commit it or the files in it.

    A mounted bucket may be unable to rename. That should show now, and not after the whole write.
    """
    trial, renamed = staging / "trial", staging / "renamed"
    trial.mkdir(parents=True)
    (trial / "file").write_bytes(b"")
    try:
        (trial if is_committed_whole else trial / "file").rename(renamed)
    except OSError as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise EMAError(
            f"The file system of {staging.parent} cannot rename "
            f"{'folders' if is_committed_whole else 'files'} ({cause(error)}), so a write could "
            "not be committed. If it is a mounted bucket, give the bucket's URL instead, such as "
            "s3://bucket/run or gs://bucket/run."
        ) from error
    shutil.rmtree(renamed if is_committed_whole else trial)
    renamed.unlink(missing_ok=True)
