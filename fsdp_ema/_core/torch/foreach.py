"""Torch's private operations on whole lists of tensors."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor


def foreach_copy(into: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """It does not wait for a copy to or from the host. See `overwriting.wait_for_transfers`."""
    if into:
        torch._foreach_copy_(list(into), list(values), non_blocking=True)


def foreach_largest(values: list[Tensor]) -> Sequence[Tensor]:
    """The largest magnitude in each tensor, or NaN."""
    return torch._foreach_norm(values, math.inf)


def foreach_lerp(into: list[Tensor], values: Sequence[Tensor], weight: float) -> None:
    torch._foreach_lerp_(into, cast(list[Tensor], values), weight)


def foreach_mul(values: list[Tensor], factor: float) -> Sequence[Tensor]:
    return torch._foreach_mul(values, factor)
