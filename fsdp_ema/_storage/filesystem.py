"""File operations on a path or a URL, each passed to the storage class that serves it."""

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
_STORES = {"s3": S3, "s3a": S3, "gs": GCS, "gcs": GCS}


def storage_for(location: Location) -> Storage[Any]:
    if isinstance(location, Path):
        return Disk()
    return _STORES.get(location.scheme, ObjectStore)()


def retry_once(look: Callable[[], T]) -> T:
    """A network file system may miss a file or cut a read short, so one failure is no verdict."""
    try:
        return look()
    except (OSError, Damaged):
        time.sleep(RETRY_DELAY_SECONDS)
    return look()


def children(folder: Location) -> Listing:
    return storage_for(folder).children(folder)


def is_file(path: Location) -> bool:
    return storage_for(path).is_file(path)


def read(file: Location) -> bytes:
    return storage_for(file).read(file)


def read_each(files: Sequence[Location]) -> list[bytes | None]:
    return storage_for(files[0]).read_each(files) if files else []


def read_into(buffer: memoryview, file: Location, start: int) -> None:
    count = storage_for(file).read_into(buffer, file, start)
    if count != len(buffer):
        raise OSError(f"{file} ended after {start + count:,} bytes")


def create(file: Location, size: int) -> AbstractContextManager[IO[bytes]]:
    return storage_for(file).create(file, size)


def write(file: Location, data: bytes) -> None:
    storage_for(file).write(file, data)


def remove(folder: Location, names: Sequence[str]) -> None:
    storage_for(folder).remove(folder, names)
