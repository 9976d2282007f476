"""The names under which dtypes are stored and shown."""

import torch


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name without "torch.", such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def dtype_named(name: object) -> torch.dtype:
    """Return the dtype whose `dtype_name` is `name`, or raise. `name` may come from any file."""
    found = vars(torch).get(str(name))
    if not isinstance(found, torch.dtype):
        raise ValueError(f"{name!r} is no dtype of this version of torch.")
    return found
