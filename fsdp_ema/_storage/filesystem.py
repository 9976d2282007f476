"""File operations on a path or a URL, each passed to the storage class that serves it.

`Storage`, in `interface.py`, documents the operations.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, TypeVar

from .._base.locations import Location
from ..errors import Damaged
from .disk import Disk
from .gcs import GCS
from .interface import Listing, Storage
from .object_store import ObjectStore
from .s3 import S3

T = TypeVar("T")
RETRY_DELAY_SECONDS = 0.5
_STORE_CLASS_BY_SCHEME = {"s3": S3, "s3a": S3, "gs": GCS, "gcs": GCS}


def storage_for(location: Location) -> Storage[Any]:
    """Return the disk for a path, and for a URL the object store that its scheme names."""
    if isinstance(location, Path):
        return Disk()
    store_class = _STORE_CLASS_BY_SCHEME.get(location.scheme, ObjectStore)
    return store_class()


def retry_once(attempt: Callable[[], T]) -> T:
    """Call `attempt`, and call it again after a pause if it raises `OSError` or `Damaged`.

    A network file system may miss a file or cut a read short, so a single failure does not prove
    that the file is missing or damaged.
    """
    try:
        return attempt()
    except (OSError, Damaged):
        time.sleep(RETRY_DELAY_SECONDS)
    return attempt()


def children(folder: Location) -> Listing:
    return storage_for(folder).children(folder)


def is_file(path: Location) -> bool:
    return storage_for(path).is_file(path)


def read(file: Location) -> bytes:
    return storage_for(file).read(file)


def read_each(files: Sequence[Location]) -> list[bytes | None]:
    """Return the contents of small files on one storage, with None for each unreadable file."""
    if not files:
        return []
    return storage_for(files[0]).read_each(files)


def read_into(buffer: memoryview, file: Location, start: int) -> None:
    """Fill all of `buffer` with the file's bytes from `start` on, or raise `OSError`."""
    count = storage_for(file).read_into(buffer, file, start)
    if count != len(buffer):
        raise OSError(f"{file} ended after {start + count:,} bytes")


def create(file: Location, size: int) -> AbstractContextManager[IO[bytes]]:
    return storage_for(file).create(file, size)


def write(file: Location, data: bytes) -> None:
    storage_for(file).write(file, data)


def remove(folder: Location, names: Sequence[str]) -> None:
    storage_for(folder).remove(folder, names)
