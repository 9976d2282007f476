"""Object stores, through fsspec. Nothing is renamed; each object appears whole and at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, ClassVar, cast

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from .._base.locations import Url
from ..errors import EMAError
from .interface import Listing, Storage

# A large object is uploaded in parts. S3 and R2 take parts of 5 MiB to 5 GiB, and GCS takes
# multiples of 256 KiB.
PART_BYTES = 16 << 20
# S3 and R2 take at most 10,000 parts. We plan for fewer, because the size of a file is known only
# roughly beforehand.
_MAX_PARTS = 9000


class ObjectStore(Storage[Url]):
    """The storage behind any fsspec URL. `S3` and `GCS` add what is particular to those stores."""

    can_rename = False
    has_stale_listings = False
    is_remote = True
    read_span_bytes = 16 << 20
    # The last sentence of the error for a URL that fsspec has no client for.
    advice_if_not_installed: ClassVar[str] = "Check the URL."

    @contextmanager
    def client(self, url: Url) -> Iterator[tuple[AbstractFileSystem, str]]:
        """Yield the fsspec client for `url`, and the path by which the client knows that URL.

        Any `Exception` inside the block becomes an `OSError` whose message has none of the URL's
        secrets. A missing object gives `FileNotFoundError`, but a missing bucket does not.
        """
        try:
            # Listings are not cached, because another process may have written since the last
            # listing. We do not keep the client either: a client does not survive a fork, and
            # fsspec already keeps a client for each process.
            client_and_path = url_to_fs(str(url), use_listings_cache=False)
        except (ImportError, ValueError) as error:
            reason = url.without_secrets(str(error))
            raise EMAError(f"Cannot open {url}: {reason}. {self.advice_if_not_installed}") from None
        try:
            yield client_and_path
        except Exception as error:  # each client has its own exception classes
            reason = url.without_secrets(str(error))
            if isinstance(error, FileNotFoundError) and "bucket does not exist" not in reason:
                raise FileNotFoundError(f"{url} does not exist") from None
            raise OSError(
                f"{url}: {reason} ({type(error).__name__}). Check the bucket, the credentials and "
                "the endpoint."
            ) from None

    def local_path(self, file: Url) -> None:
        return None

    def children(self, folder: Url) -> Listing:
        """List the objects and subfolders directly under the prefix `folder`."""
        listing: Listing = {}
        with suppress(FileNotFoundError), self.client(folder) as (client, path):
            for child in client.ls(path, detail=True):
                child_path = child["name"].rstrip("/")
                # A file lists itself, and so does the empty object that stands for a folder.
                if child_path == path.rstrip("/"):
                    continue
                name = child_path.rpartition("/")[2]
                listing[name] = child["size"] if child["type"] == "file" else None
        return listing

    def is_file(self, path: Url) -> bool:
        with suppress(FileNotFoundError), self.client(path) as (client, key):
            return bool(client.info(key)["type"] == "file")
        return False

    def is_folder(self, path: Url) -> bool:
        return bool(self.children(path))

    def is_link(self, path: Url) -> bool:
        return False

    def size(self, file: Url) -> int:
        with self.client(file) as (client, path):
            return int(client.size(path))

    def read(self, file: Url) -> bytes:
        """Return an object's contents, usually without a separate request for its size."""
        data = self.read_each([file])[0]
        if data:
            return data
        # The object is empty or unreadable. In the second case, a plain read raises the reason.
        with self.client(file) as (client, path):
            return client.cat_file(path)

    def read_each(self, files: Sequence[Url]) -> list[bytes | None]:
        """Read several objects in one batch, with None for each object that cannot be read."""
        with self.client(files[0]) as (client, _):
            urls = [str(file) for file in files]
            # Reading a range, from 0 to the end, saves the request for each object's size.
            results = client.cat_ranges(urls, 0, None, on_error="return")
        return [None if isinstance(result, Exception) else result for result in results]

    def read_into(self, buffer: memoryview, file: Url, start: int) -> int:
        """Fill `buffer` by requests of limited size, and return how many bytes were read."""
        request_bytes = 2 * PART_BYTES
        count = 0
        with self.client(file) as (client, path):
            for offset in range(0, len(buffer), request_bytes):
                end = min(offset + request_bytes, len(buffer))
                data = client.cat_file(path, start=start + offset, end=start + end)
                buffer[offset : offset + len(data)] = data
                count += len(data)
        return count

    def prepare_to_write(self, folder: Url) -> None:
        """Do nothing, because a store has no folders to make."""

    @contextmanager
    def create(self, file: Url, size: int) -> Iterator[IO[bytes]]:
        """Open an upload, which becomes an object only if the block ends without an exception."""
        upload = _Upload(self, file, size)
        try:
            yield cast(IO[bytes], upload)
            upload.commit()
        except BaseException:
            upload.discard()
            raise

    def write(self, file: Url, data: bytes) -> None:
        with self.client(file) as (client, path):
            client.pipe_file(path, data)

    def version(self, file: Url) -> str | None:
        """Return the object's current version, for `replace`, or None if it does not exist.

        This base class cannot tell versions apart, so all existing objects have the same version.
        """
        return "any" if self.is_file(file) else None

    def replace(self, file: Url, version: str | None, data: bytes | None) -> None:
        """Write or delete an object, on the condition that it still has `version`.

        A `version` of None means that the object must not exist. A `data` of None means delete.

        The only condition that fsspec offers for every store is that an object does not exist yet.
        So this base class overwrites or deletes an existing object without any condition.
        """
        if data is None:
            names = [] if version is None else [file.name]
            self.remove(file.parent, names)
            return
        mode = "create" if version is None else "overwrite"
        with self.client(file) as (client, path):
            client.pipe_file(path, data, mode=mode)

    def remove(self, folder: Url, names: Sequence[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError), self.client(folder / name) as (client, path):
                client.rm_file(path)

    def remove_tree(self, folder: Url) -> None:
        """Delete the objects directly in `folder`, and then those in each subfolder."""
        listing = self.children(folder)
        files = [name for name, size in listing.items() if size is not None]
        subfolders = [name for name, size in listing.items() if size is None]
        self.remove(folder, files)
        for name in subfolders:
            self.remove_tree(folder / name)

    def claim(self, file: Url, name: bytes) -> Callable[[], None]:
        """Take over the lock file by writing `name` into it, which is never refused.

        A store cannot tell whether a writer is still running, so the last writer to arrive wins.
        """
        self.write(file, name)
        return lambda: None


class _Upload:
    """A stream that uploads one object in parts of equal size, as Cloudflare's R2 demands.

    The client holds at most two parts in memory. `size` is the object's rough size in bytes.
    """

    def __init__(self, store: ObjectStore, file: Url, size: int) -> None:
        self._store = store
        self._file = file
        # A very large object gets larger parts, so that it needs at most `_MAX_PARTS` of them.
        multiple = 1 + size // (_MAX_PARTS * PART_BYTES)
        self._part_bytes = PART_BYTES * multiple
        self._written_bytes = 0
        with store.client(file) as (client, path):
            # Without autocommit, a stream that is dropped half-written publishes nothing.
            self._stream = client.open(path, "wb", block_size=self._part_bytes, autocommit=False)

    def write(self, data: bytes | memoryview) -> int:
        """Pass `data` to the client's stream, split at the boundaries between parts.

        The client sends its whole buffer as soon as the buffer holds a part or more. So a write
        that reached over the end of a part would make that part too large.
        """
        remaining = memoryview(data)
        while remaining:
            room_in_part = self._part_bytes - self._written_bytes % self._part_bytes
            portion = remaining[:room_in_part]
            remaining = remaining[room_in_part:]
            try:
                self._stream.write(portion)
            except Exception:
                # Raise the error inside `client`, which turns it into an `OSError` without secrets.
                with self._store.client(self._file):
                    raise
            self._written_bytes += len(portion)
        return len(data)

    def flush(self) -> None:
        """Do nothing. `torch.save` calls `flush`, but a part cannot be sent before it is full."""

    def commit(self) -> None:
        """Send the last part, and make the object appear."""
        with self._store.client(self._file):
            self._stream.close()
            self._stream.commit()

    def discard(self) -> None:
        """Give up the upload, so that no object appears."""
        # An open stream would send its remaining data when it is garbage collected.
        self._stream.closed = True
        # The server may be unreachable. In that case the next write clears up.
        with suppress(Exception):
            self._stream.discard()
