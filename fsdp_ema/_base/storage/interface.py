"""Places that hold files: their addresses, and what the package needs of each kind."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, ClassVar, Generic, TypeVar

# The address of a file or folder in an object store.


_SECRETS = re.compile(r"(?<=://)[^/@]*:[^@]*(?=@)|(?<=\?).*")


@dataclass(frozen=True, order=True)
class Url:
    """An fsspec URL, which every call that takes a path accepts. `url / "name"` joins.

    `str(url)` is the URL. `repr(url)` and f-strings hide a password in it, so that no message
    shows one. It is no `os.PathLike`, since `open` would take it for a local path.
    """

    text: str

    def __post_init__(self) -> None:
        scheme, _, rest = self.text.partition("://")
        object.__setattr__(self, "text", f"{scheme}://{rest.rstrip('/')}")

    def __str__(self) -> str:
        return self.text

    def __format__(self, spec: str) -> str:
        return format(self.without_secrets(self.text), spec)

    def __repr__(self) -> str:
        return f"Url('{self}')"

    def __truediv__(self, name: str) -> "Url":
        if "::" in name:  # fsspec would read what follows as the URL of another store
            raise ValueError(f"A name in {self} cannot have '::' in it, as {name!r} has.")
        return Url(f"{self.text}/{name}")

    @property
    def scheme(self) -> str:
        """What stands before "://"."""
        return self.text.partition("://")[0]

    @property
    def name(self) -> str:
        """The last part."""
        return self.text.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        """The last part's ending, such as ".pt"."""
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        """The folder above. That of a bucket is the bucket."""
        return Url(self.text.rpartition("/")[0]) if self.text.count("/") > 2 else self

    def absolute(self) -> "Url":
        """Itself: a URL does not depend on the working directory."""
        return self

    def without_secrets(self, message: str) -> str:
        """`message` with any password or query of this URL blanked."""
        for secret in filter(None, _SECRETS.findall(self.text)):
            # A client may quote only the part before a slash, as the name of a bucket.
            for part in (secret, *(p for p in re.split(r"[:/&]", secret) if len(p) > 5)):
                message = message.replace(part, "***")
        return message


Location = Path | Url


# What the package needs of a place that holds files. Each kind of place has a class.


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
    # Neighbouring items of a file are read at once, up to this size.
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
