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
SECONDS_BEFORE_A_SECOND_LOOK = 0.5
_STORES = {"s3": S3, "s3a": S3, "gs": GCS, "gcs": GCS}


def of(place: Location) -> Storage[Any]:
    if isinstance(place, Path):
        return Disk()
    return _STORES.get(place.scheme, ObjectStore)()


def look_twice(look: Callable[[], T]) -> T:
    """A network file system may miss a file or cut a read short, so one failure is no verdict."""
    try:
        return look()
    except (OSError, Damaged):
        time.sleep(SECONDS_BEFORE_A_SECOND_LOOK)
    return look()


def children(folder: Location) -> Listing:
    return of(folder).children(folder)


def is_file(path: Location) -> bool:
    return of(path).is_file(path)


def read(file: Location) -> bytes:
    return of(file).read(file)


def read_each(files: Sequence[Location]) -> list[bytes | None]:
    return of(files[0]).read_each(files) if files else []


def read_into(buffer: memoryview, file: Location, start: int) -> None:
    count = of(file).read_into(buffer, file, start)
    if count != len(buffer):
        raise OSError(f"{file} ended after {start + count:,} bytes")


def create(file: Location, size: int) -> AbstractContextManager[IO[bytes]]:
    return of(file).create(file, size)


def write(file: Location, data: bytes) -> None:
    of(file).write(file, data)


def remove(folder: Location, names: Sequence[str]) -> None:
    of(folder).remove(folder, names)
