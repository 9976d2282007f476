"""The operations that each kind of storage, a disk or an object store, has to offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, ClassVar, Generic, TypeVar

from .._base.locations import Url

Where = TypeVar("Where", Path, Url)
# What is in a folder: the size of each file, and None for each folder.
Listing = dict[str, int | None]


class Storage(ABC, Generic[Where]):
    """Every failure is an `OSError`, and a file that is not there is a `FileNotFoundError`."""

    # With renames, finished work is committed by giving it its name. Without them, each file
    # appears whole, and the last file of a write commits it.
    renames: ClassVar[bool]
    # Whether a listing may lack a file that is there.
    has_stale_listings: ClassVar[bool]
    # Whether reading the same bytes twice is worth avoiding.
    is_remote: ClassVar[bool]
    # Neighbouring pieces of a file are read at once, up to this size.
    read_span_bytes: ClassVar[int]

    @abstractmethod
    def local_path(self, file: Where) -> Path | None:
        """The path for a library that opens files by itself, if there is one."""

    @abstractmethod
    def children(self, folder: Where) -> Listing:
        """Empty if there is no such folder."""

    @abstractmethod
    def is_file(self, path: Where) -> bool: ...

    @abstractmethod
    def is_folder(self, path: Where) -> bool: ...

    @abstractmethod
    def is_link(self, path: Where) -> bool: ...

    @abstractmethod
    def size(self, file: Where) -> int: ...

    @abstractmethod
    def read(self, file: Where) -> bytes: ...

    @abstractmethod
    def read_each(self, files: Sequence[Where]) -> list[bytes | None]:
        """Several small files at once, with None for each that could not be read."""

    @abstractmethod
    def read_into(self, buffer: memoryview, file: Where, start: int) -> int:
        """Fill `buffer` with the bytes from `start` on. Returns how many there were."""

    @abstractmethod
    def prepare_to_write(self, folder: Where) -> None:
        """Make `folder`, or say now why a write into it could not be committed."""

    @abstractmethod
    def create(self, file: Where, size: int) -> AbstractContextManager[IO[bytes]]:
        """A stream for about `size` bytes, which are stored for good when the block ends."""

    @abstractmethod
    def write(self, file: Where, data: bytes) -> None: ...

    @abstractmethod
    def remove(self, folder: Where, names: Sequence[str]) -> None:
        """Delete these files of `folder`. One that is gone already is no failure."""

    @abstractmethod
    def remove_tree(self, folder: Where) -> None: ...

    @abstractmethod
    def claim(self, file: Where, name: bytes) -> Callable[[], None] | None:
        """Write a writer's `name` into a lock file. Returns the call that lets go of the lock, or
        None if a living writer is known to hold it."""

    def abort_uploads(self, folder: Where, names: Sequence[str] | None = None) -> None:
        """Drop unfinished uploads into `folder` that no listing shows. Most kinds have none."""
        return None
