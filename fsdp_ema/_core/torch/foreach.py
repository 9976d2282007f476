"""Torch's private operations on whole lists of tensors."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

# On CUDA, these operations have two faults in an older torch. `_foreach_copy_` writes all of its
# destinations in the dtype of the first (pytorch/pytorch#173383). And positions are 32-bit numbers,
# so that a larger tensor is written beyond its end (pytorch/pytorch#156261).
_COPY_NEEDS_ONE_DTYPE = torch.__version__ < "2.12"
_MAX_VALUES = 2**31 - 1 if torch.__version__ < "2.9" else math.inf


def is_too_large(tensor: Tensor) -> bool:
    """Return whether `tensor` has too many values for this torch's operations on lists."""
    return tensor.numel() > _MAX_VALUES


def foreach_copy(into: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copy each of `values` into its tensor of `into`, which must all have one dtype.

    The lists may be empty. A copy to or from the host may still be running afterwards. To wait for
    it, call `overwriting.wait_for_transfers`.
    """
    if into:
        torch._foreach_copy_(list(into), list(values), non_blocking=True)


def copy_any(into: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Do what `foreach_copy` does, for tensors of any dtypes and sizes."""
    if not _COPY_NEEDS_ONE_DTYPE:
        foreach_copy(into, values)
        return
    lists_by_dtypes: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for destination, source in zip(into, values, strict=True):
        if is_too_large(destination):
            destination.copy_(source, non_blocking=True)
            continue
        dtypes = (destination.dtype, source.dtype)
        destinations, sources = lists_by_dtypes.setdefault(dtypes, ([], []))
        destinations.append(destination)
        sources.append(source)
    for destinations, sources in lists_by_dtypes.values():
        foreach_copy(destinations, sources)


def foreach_largest(values: list[Tensor]) -> Sequence[Tensor]:
    """Return the largest magnitude in each tensor, or NaN for a tensor that has a NaN."""
    return torch._foreach_norm(values, math.inf)


def foreach_lerp(into: list[Tensor], values: Sequence[Tensor], weight: float) -> None:
    """Move each tensor of `into`, in place, by the fraction `weight` of the way to its `values`."""
    torch._foreach_lerp_(into, cast(list[Tensor], values), weight)


def foreach_mul(values: list[Tensor], factor: float) -> Sequence[Tensor]:
    """Return new tensors: each of `values` times `factor`."""
    return torch._foreach_mul(values, factor)
