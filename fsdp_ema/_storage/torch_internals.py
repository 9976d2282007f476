"""The private parts of `torch.load` that the safe unpickler needs."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

from .._core.torch.private_api import needed_for

_FEATURE = "Reading a stored value"


@needed_for(_FEATURE)
def default_globals() -> dict[str, object]:
    """Return what `torch.load(weights_only=True)` always allows, by full name."""
    return import_module("torch._weights_only_unpickler")._get_allowed_globals()


@needed_for(_FEATURE)
def added_globals() -> dict[str, object]:
    """Return what `torch.serialization.add_safe_globals` has allowed, by full name."""
    return import_module("torch._weights_only_unpickler")._get_user_allowed_globals()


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
        try:
            return load(archive, "cpu", pickle_module, overall_storage=mapped_file, **options)
        except Exception:
            # torch keeps a list of the sparse tensors that it loads, and checks and empties the
            # list at the end of a load. The tensors of a failed load would stay on the list, and
            # could fail the next load.
            with suppress(Exception):
                check_sparse_tensors()
            raise
