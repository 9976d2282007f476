"""The private parts of `torch.load` that the safe unpickler needs."""

from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

from .._core.torch.private_api import needed_for


@needed_for("Reading a stored value")
def safe_global(full_name: str) -> object | None:
    """What `torch.load(weights_only=True)` allows under this name, or the user has added."""
    theirs = import_module("torch._weights_only_unpickler")
    return theirs._get_allowed_globals().get(full_name) or theirs._get_user_allowed_globals().get(
        full_name
    )


def load_archive(source: Path | IO[bytes], unpickler: type) -> object:
    """`torch.load` with this unpickler, and without its turn to TorchScript for some archives."""
    with needed_for("Reading a stored value"):
        load, open_archive = torch.serialization._load, torch.serialization._open_zipfile_reader
    mapped = None
    if isinstance(source, Path):
        mapped = torch.UntypedStorage.from_file(str(source), False, source.stat().st_size)
    opened: Any = str(source) if isinstance(source, Path) else source
    with open_archive(opened) as archive, torch.sparse.check_sparse_tensor_invariants():
        return load(archive, "cpu", SimpleNamespace(Unpickler=unpickler), overall_storage=mapped)
