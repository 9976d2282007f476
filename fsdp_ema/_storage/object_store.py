"""Object stores, through fsspec. Nothing is renamed; each object appears whole and at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, ClassVar, cast

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from .._base.locations import Url
from ..errors import EMAError
from .interface import Listing, Storage

# S3 and R2 take parts of 5 MiB to 5 GiB, and GCS multiples of 256 KiB.
PART_BYTES = 16 << 20
# S3 and R2 take at most 10,000 parts. The size of a file is known only roughly beforehand.
_MOST_PARTS = 9000


class ObjectStore(Storage[Url]):
    """Any store of fsspec. The subclasses have what is particular to one."""

    renames = False
    has_stale_listings = False
    is_remote = True
    read_span_bytes = 16 << 20
    advice_if_not_installed: ClassVar[str] = "Check the URL."

    @contextmanager
    def client(self, url: Url) -> Iterator[tuple[AbstractFileSystem, str]]:
        """The client for `url` and its path there. Failures become `OSError`s with no secret."""
        try:
            # Another process may have written since the last listing. No client is kept here:
            # fsspec keeps one for each process, since a client does not survive a fork.
            found = url_to_fs(str(url), use_listings_cache=False)
        except (ImportError, ValueError) as error:
            said = url.without_secrets(str(error))
            raise EMAError(f"Cannot open {url}: {said}. {self.advice_if_not_installed}") from None
        try:
            yield found
        except Exception as error:  # each client has exceptions of its own
            said = url.without_secrets(str(error))
            if isinstance(error, FileNotFoundError) and "bucket does not exist" not in said:
                raise FileNotFoundError(f"{url} does not exist") from None
            raise OSError(
                f"{url}: {said} ({type(error).__name__}). Check the bucket, the credentials and "
                "the endpoint."
            ) from None

    def local_path(self, file: Url) -> None:
        return None

    def children(self, folder: Url) -> Listing:
        found: Listing = {}
        with suppress(FileNotFoundError), self.client(folder) as (client, path):
            for item in client.ls(path, detail=True):
                name = item["name"].rstrip("/")
                # A file lists itself, and so does the empty object that stands for a folder.
                if name != path.rstrip("/"):
                    is_file = item["type"] == "file"
                    found[name.rpartition("/")[2]] = item["size"] if is_file else None
        return found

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
        if data := self.read_each([file])[0]:
            return data
        with self.client(file) as (client, path):  # it is empty, or this says what is wrong
            return client.cat_file(path)

    def read_each(self, files: Sequence[Url]) -> list[bytes | None]:
        with self.client(files[0]) as (client, _):
            # Reading a range saves the request for the size.
            found = client.cat_ranges(list(map(str, files)), 0, None, on_error="return")
        return [None if isinstance(item, Exception) else item for item in found]

    def read_into(self, buffer: memoryview, file: Url, start: int) -> int:
        count = 0
        with self.client(file) as (client, path):
            for at in range(0, len(buffer), 2 * PART_BYTES):
                end = min(at + 2 * PART_BYTES, len(buffer))
                data = client.cat_file(path, start=start + at, end=start + end)
                buffer[at : at + len(data)] = data
                count += len(data)
        return count

    def prepare_to_write(self, folder: Url) -> None:
        """A store has no folders to make."""

    @contextmanager
    def create(self, file: Url, size: int) -> Iterator[IO[bytes]]:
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
        """What `replace` needs to know of the object as it is now. None if there is none."""
        return "any" if self.is_file(file) else None

    def replace(self, file: Url, version: str | None, data: bytes | None) -> None:
        """Write the object, or with no `data` delete it, only if it still has this `version`.

        Of any store, fsspec offers that only for an object which does not exist yet.
        """
        if data is None:
            self.remove(file.parent, [file.name] if version is not None else [])
            return
        with self.client(file) as (client, path):
            client.pipe_file(path, data, mode="create" if version is None else "overwrite")

    def remove(self, folder: Url, names: Sequence[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError), self.client(folder / name) as (client, path):
                client.rm_file(path)

    def remove_tree(self, folder: Url) -> None:
        found = self.children(folder)
        self.remove(folder, [name for name, size in found.items() if size is not None])
        for name, size in found.items():
            if size is None:
                self.remove_tree(folder / name)

    def claim(self, file: Url, name: bytes) -> Callable[[], None]:
        """A store cannot tell whether a writer lives, so the last one to come wins."""
        self.write(file, name)
        return lambda: None


class _Upload:
    """Writes an object in parts of one size, as R2 demands. The client holds two at most."""

    def __init__(self, store: ObjectStore, file: Url, size: int) -> None:
        self._store, self._file = store, file
        self._part_bytes = PART_BYTES * (1 + size // (_MOST_PARTS * PART_BYTES))
        self._written = 0
        with store.client(file) as (client, path):
            # Without autocommit, a stream that is dropped half-written publishes nothing.
            self._stream = client.open(path, "wb", block_size=self._part_bytes, autocommit=False)

    def write(self, data: bytes | memoryview) -> int:
        rest = memoryview(data)
        while rest:
            # The client sends all that it holds once that is a part or more, so no write may
            # reach over the end of a part.
            room = self._part_bytes - self._written % self._part_bytes
            piece, rest = rest[:room], rest[room:]
            try:
                self._stream.write(piece)
            except Exception:
                with self._store.client(self._file):  # for its wording of the failure
                    raise
            self._written += len(piece)
        return len(data)

    def flush(self) -> None:
        """`torch.save` calls this. A part cannot be sent before it is full."""

    def commit(self) -> None:
        with self._store.client(self._file):
            self._stream.close()
            self._stream.commit()

    def discard(self) -> None:
        self._stream.closed = True  # or collecting it would send the rest
        with suppress(Exception):  # the server may be gone; the next write clears up
            self._stream.discard()
