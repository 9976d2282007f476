"""The names under which dtypes are stored and shown."""

import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: object) -> torch.dtype:
    """The reverse of `dtype_name`, for a name that a file gives."""
    found = vars(torch).get(str(name))
    if not isinstance(found, torch.dtype):
        raise ValueError(f"{name!r} is no dtype of this version of torch.")
    return found
