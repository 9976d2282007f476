"""DCP's index of a checkpoint. It is a pickle, which is read here without running any code."""

import io
import pickle
from collections import OrderedDict
from typing import Any

import torch
from torch.distributed.checkpoint import metadata

from .._base import internals


class _Ignored:
    """Stands in for an object that the index does not need, such as the path of the save."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """It takes anything, and keeps nothing."""

    __setstate__ = __init__


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == metadata.__name__ and isinstance(found := vars(metadata).get(name), type):
            if found.__module__ == module:
                return found
        elif (module, name) == ("torch.distributed.checkpoint.filesystem", "_StorageInfo"):
            return internals.dcp_place_class()
        elif module == "torch":
            found = vars(torch).get(name)
            if found is torch.Size or isinstance(found, torch.dtype):
                return found
        elif (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return _Ignored


def parse(data: bytes) -> metadata.Metadata:
    found = _Unpickler(io.BytesIO(data)).load()
    if not isinstance(found, metadata.Metadata) or not isinstance(found.storage_data, dict):
        raise ValueError("it is no index of DCP")
    return found
