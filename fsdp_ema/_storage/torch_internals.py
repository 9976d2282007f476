"""The private parts of `torch.load` that the safe unpickler needs."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

from .._core.torch.private_api import needed_for

_FEATURE = "Reading a stored value"
_READER_CHECKS_SIZES = torch.__version__ >= "2.11"  # see `_SizeCheckingReader`


@needed_for(_FEATURE)
def default_globals() -> dict[str, object]:
    """Return what `torch.load(weights_only=True)` always allows, by full name."""
    return import_module("torch._weights_only_unpickler")._get_allowed_globals()


@needed_for(_FEATURE)
def added_globals() -> dict[str, object]:
    """Return what `torch.serialization.add_safe_globals` has allowed, by full name.

    Nothing from the modules that torch never allows, such as `os`, is in the result. Only a newer
    torch leaves those out by itself.
    """
    unpickler = import_module("torch._weights_only_unpickler")
    return {
        name: value
        for name, value in unpickler._get_user_allowed_globals().items()
        if getattr(value, "__module__", None) not in unpickler._blocklisted_modules
    }


@needed_for(_FEATURE)
def storage_bytes(storage: torch.TypedStorage) -> int:
    """Return a storage's size. The public methods would warn that its class is deprecated."""
    return storage._untyped_storage.nbytes()


def read_pickle(source: Path | IO[bytes]) -> bytes:
    """Return the pickle that `load_archive` would unpickle."""
    with _open_archive(source) as archive:
        return archive.get_record("data.pkl")


def _open_archive(source: Path | IO[bytes]) -> Any:
    """Return a context manager that yields torch's reader for a `torch.save` archive."""
    with needed_for(_FEATURE):
        open_archive: Any = torch.serialization._open_zipfile_reader
    if isinstance(source, Path):
        return open_archive(str(source))
    source.seek(0)
    return open_archive(source)


class _SizeCheckingReader:
    """torch's reader for an archive, with the check of a storage's size that torch 2.11 has.

    An older reader believes the size that the pickle claims. A forged size would give a tensor that
    reads and writes the process's other memory.
    """

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def __getattr__(self, name: str) -> object:
        return getattr(self._reader, name)

    def get_storage_from_record(self, name: str, nbytes: int, storage_class: type) -> object:
        # The reader tells a size only by reading the record. `zipfile` cannot be asked in its
        # place, because the two can find different records in a forged archive.
        if len(self._reader.get_record(name)) != nbytes:
            raise ValueError("it claims another size for a storage than the storage has")
        return self._reader.get_storage_from_record(name, nbytes, storage_class)


def load_archive(source: Path | IO[bytes], unpickler: type, **options: object) -> object:
    """Load a `torch.save` archive onto the CPU, with the class `unpickler`.

    `torch.load` itself is not called, because it hands some archives over to TorchScript. The
    `options` go to the unpickler's constructor. A `Path` is mapped into memory.
    """
    with needed_for(_FEATURE):
        load = torch.serialization._load
        check_sparse_tensors = torch._utils._validate_loaded_sparse_tensors
    mapped_file = None
    if isinstance(source, Path):
        # False makes the mapping private: a change to a loaded tensor does not reach the file.
        mapped_file = torch.UntypedStorage.from_file(str(source), False, source.stat().st_size)
    pickle_module = SimpleNamespace(Unpickler=unpickler)
    with _open_archive(source) as archive, torch.sparse.check_sparse_tensor_invariants():
        if not _READER_CHECKS_SIZES:
            archive = _SizeCheckingReader(archive)
        try:
            return load(archive, "cpu", pickle_module, overall_storage=mapped_file, **options)
        except Exception:
            # torch keeps a list of the sparse tensors that it loads, and checks and empties the
            # list at the end of a load. The tensors of a failed load would stay on the list, and
            # could fail the next load.
            with suppress(Exception):
                check_sparse_tensors()
            raise
