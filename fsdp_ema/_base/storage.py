"""The file operations that the package needs, on a disk or in an object store.

A write is committed in one of two ways. On a disk, data is flushed and then renamed. A store has
no rename, but each object appears whole, so there the last object of a write commits it.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fsspec.core import url_to_fs

from ..errors import EMAError
from .url import Location, Url

PART_BYTES = 16 << 20
# S3 takes at most 10,000 parts in an upload.
_MOST_PARTS = 9000
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


@contextmanager
def _store(url: Url) -> Iterator[tuple[Any, str]]:
    """The client for `url` and its path there. Failures become `OSError`s with no secret."""
    try:
        # Another process may have written since the last listing. No client is kept here: fsspec
        # keeps one for each process, since a client does not survive a fork.
        found = url_to_fs(str(url), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(str(url).partition(":")[0])
        fix = f"Install the extra fsdp-ema[{extra}]." if extra else "Check the URL."
        raise EMAError(f"Cannot open {url}: {url.without_secrets(str(error))}. {fix}") from None
    try:
        yield found
    except Exception as error:  # each client has exceptions of its own
        said = url.without_secrets(str(error))
        if isinstance(error, FileNotFoundError) and "bucket does not exist" not in said:
            raise FileNotFoundError(f"{url} does not exist") from None
        raise OSError(
            f"{url}: {said} ({type(error).__name__}). Check the bucket, the credentials and the "
            "endpoint."
        ) from None


def children(folder: Location) -> dict[str, int | None]:
    """The size of each file in `folder`, and None for each folder. Empty if there is no such."""
    found: dict[str, int | None] = {}
    if isinstance(folder, Path):
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(folder)):
                with suppress(FileNotFoundError):  # pruned by a save in the background
                    found[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return found
    with suppress(FileNotFoundError), _store(folder) as (client, path):
        for item in client.ls(path, detail=True):
            # A file lists itself, and so does the empty object that a console makes for a folder.
            if (name := item["name"].rstrip("/")) != path.rstrip("/"):
                is_file = item["type"] == "file"
                found[name.rpartition("/")[2]] = item["size"] if is_file else None
    return found


def is_file(file: Location) -> bool:
    if isinstance(file, Path):
        return file.is_file()
    with suppress(FileNotFoundError), _store(file) as (client, path):
        return bool(client.info(path)["type"] == "file")
    return False


def read(file: Location) -> bytes:
    if isinstance(file, Path):
        return file.read_bytes()
    with _store(file) as (client, path):
        return client.cat_file(path)


def read_each(files: Sequence[Location]) -> list[bytes | None]:
    """Several small files of one place, with None for each that is not there."""
    if files and isinstance(files[0], Url):
        with _store(files[0]) as (client, _):
            found = client.cat_ranges(list(map(str, files)), None, None, on_error="return")
            for item in found:
                if isinstance(item, Exception) and not isinstance(item, FileNotFoundError):
                    raise item
        return [None if isinstance(item, Exception) else item for item in found]
    found = [None] * len(files)
    for index, file in enumerate(files):
        with suppress(FileNotFoundError, NotADirectoryError):
            found[index] = read(file)
    return found


def read_into(buffer: memoryview, file: Location, start: int) -> None:
    """Fill `buffer` with the bytes from `start` on."""
    if isinstance(file, Path):
        with file.open("rb") as stream:
            stream.seek(start)
            count = stream.readinto(buffer)
    else:
        count = 0
        with _store(file) as (client, path):
            for at in range(0, len(buffer), 2 * PART_BYTES):
                end = min(at + 2 * PART_BYTES, len(buffer))
                data = client.cat_file(path, start=start + at, end=start + end)
                buffer[at : at + len(data)] = data
                count += len(data)
    if count != len(buffer):
        raise OSError(f"{file} ended after {start + count:,} bytes")


class _Upload:
    """Writes to a store in parts, so that the client never holds more than two."""

    def __init__(self, file: Url, size: int) -> None:
        self._file, self._part = file, max(PART_BYTES, size // _MOST_PARTS)
        with _store(file) as (client, path):
            # Without autocommit, a stream that is dropped half-written publishes nothing.
            self._stream = client.open(path, "wb", block_size=self._part, autocommit=False)

    def write(self, data: Any) -> int:
        data = memoryview(data)
        for at in range(0, len(data), self._part):
            try:
                self._stream.write(data[at : at + self._part])
            except Exception:
                with _store(self._file):
                    raise
        return len(data)

    def flush(self) -> None:
        """`torch.save` calls this. A part cannot be sent before it is full."""

    def commit(self) -> None:
        with _store(self._file):
            self._stream.close()
            self._stream.commit()

    def discard(self) -> None:
        self._stream.closed = True  # or collecting it would send the rest
        with suppress(Exception):  # the server may be gone; the next write clears up
            self._stream.discard()


@contextmanager
def create(file: Location, size: int) -> Iterator[IO[bytes]]:
    """A stream for about `size` bytes, which are stored for good when the block ends."""
    if isinstance(file, Path):
        with file.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        return
    upload: Any = _Upload(file, size)
    try:
        yield upload
        upload.commit()
    except BaseException:
        upload.discard()
        raise


def write(file: Location, data: bytes) -> None:
    if isinstance(file, Url):
        with _store(file) as (client, path):
            client.pipe_file(path, data)
    else:
        with create(file, len(data)) as stream:
            stream.write(data)


def remove(folder: Url, names: Sequence[str]) -> None:
    """Delete these objects of `folder`."""
    if names:
        with suppress(FileNotFoundError), _store(folder) as (client, path):
            client.rm([f"{path}/{name}" for name in names])


def remove_tree(folder: Location) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
        return
    found = children(folder)
    remove(folder, [name for name, size in found.items() if size is not None])
    for name in (name for name, size in found.items() if size is None):
        remove_tree(folder / name)


def abort_uploads(folder: Url, names: Sequence[str] | None = None) -> None:
    """Drop the unfinished uploads into `folder`, which S3 would keep, unlisted, and bill for."""
    # Without the permission for this, a lifecycle rule of the bucket has to do it.
    with suppress(OSError), _store(folder) as (client, path):
        if hasattr(client, "abort_mpu"):
            bucket, _, prefix = f"{path}/".partition("/")
            page: dict[str, Any] = {"IsTruncated": True}
            after: dict[str, str] = {}
            while page.get("IsTruncated"):  # S3 lists 1,000 at a time
                page = client.call_s3(
                    "list_multipart_uploads", Bucket=bucket, Prefix=prefix, **after
                )
                for upload in page.get("Uploads", ()):
                    after = {"KeyMarker": upload["Key"], "UploadIdMarker": upload["UploadId"]}
                    if names is None or upload["Key"][len(prefix) :] in names:
                        client.abort_mpu(bucket, upload["Key"], upload["UploadId"])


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


def make_folder(path: Path) -> None:
    """`mkdir -p`, flushed: a checkpoint is only as safe as the folders above it."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        flush(folder.parent)
