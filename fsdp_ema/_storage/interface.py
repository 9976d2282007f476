"""The operations that each kind of storage, a disk or an object store, has to offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, ClassVar, Generic, TypeVar

from .._base.locations import Url

# The type of a storage's locations: `Path` on a disk, and `Url` in an object store.
Where = TypeVar("Where", Path, Url)
# The contents of a folder, by name: the size of each file in bytes, and None for each subfolder.
Listing = dict[str, int | None]


class Storage(ABC, Generic[Where]):
    """The file operations of one kind of storage.

    An operation that fails raises `OSError`, and a missing file raises `FileNotFoundError`.
    """

    # Whether the storage can rename. If so, a rename commits finished work. If not, each file
    # appears whole, and the last file of a write commits that write.
    can_rename: ClassVar[bool]
    # Whether a listing may lack a file that exists.
    has_stale_listings: ClassVar[bool]
    # Whether reads are so slow that a caller should avoid reading the same bytes twice.
    is_remote: ClassVar[bool]
    # Neighbouring pieces of a file are fetched with a single read, up to this many bytes.
    read_span_bytes: ClassVar[int]

    @abstractmethod
    def local_path(self, file: Where) -> Path | None:
        """Return a path for a library that opens files by itself, or None if `file` has none."""

    @abstractmethod
    def children(self, folder: Where) -> Listing:
        """Return the contents of `folder`, or an empty listing if the folder does not exist."""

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
        """Return the contents of several small files, with None for each unreadable file."""

    @abstractmethod
    def read_into(self, buffer: memoryview, file: Where, start: int) -> int:
        """Fill `buffer` with the file's bytes from `start` on, and return how many were read."""

    @abstractmethod
    def prepare_to_write(self, folder: Where) -> None:
        """Make `folder`, or raise now if a write into that folder could not be committed."""

    @abstractmethod
    def create(self, file: Where, size: int) -> AbstractContextManager[IO[bytes]]:
        """Open a stream for about `size` bytes. The file is durable when the `with` block ends."""

    @abstractmethod
    def write(self, file: Where, data: bytes) -> None: ...

    @abstractmethod
    def remove(self, folder: Where, names: Sequence[str]) -> None:
        """Delete the named files of `folder`. A file that is already gone is not an error."""

    @abstractmethod
    def remove_tree(self, folder: Where) -> None: ...

    @abstractmethod
    def claim(self, file: Where, name: bytes) -> Callable[[], None] | None:
        """Try to take the lock file `file`, and write the writer's `name` into it.

        Return the function that releases the lock. Return None if the caller has to try again,
        as when a running writer is known to hold the lock. See [Note: the writer's lock].
        """

    def abort_uploads(self, folder: Where, names: Sequence[str] | None = None) -> None:
        """Drop the unfinished uploads into `folder`, which no listing shows.

        If `names` is given, only the uploads of those files are dropped. Most kinds of storage
        have no such uploads, so the default does nothing.
        """
        return None
