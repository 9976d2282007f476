"""Torch's private operations on whole lists of tensors."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor


def foreach_copy(into: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copy each of `values` into its tensor of `into`. The lists may be empty.

    A copy to or from the host may still be running afterwards. To wait for it, call
    `overwriting.wait_for_transfers`.
    """
    if into:
        torch._foreach_copy_(list(into), list(values), non_blocking=True)


def foreach_largest(values: list[Tensor]) -> Sequence[Tensor]:
    """Return the largest magnitude in each tensor, or NaN for a tensor that has a NaN."""
    return torch._foreach_norm(values, math.inf)


def foreach_lerp(into: list[Tensor], values: Sequence[Tensor], weight: float) -> None:
    """Move each tensor of `into`, in place, by the fraction `weight` of the way to its `values`."""
    torch._foreach_lerp_(into, cast(list[Tensor], values), weight)


def foreach_mul(values: list[Tensor], factor: float) -> Sequence[Tensor]:
    """Return new tensors: each of `values` times `factor`."""
    return torch._foreach_mul(values, factor)
