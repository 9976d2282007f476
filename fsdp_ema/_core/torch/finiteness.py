"""Finding NaN, infinity, and values that a cast would turn into infinity."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import foreach
from .tensors import flat_segments, is_inexact, read_all


def _can_check_on_device(tensor: Tensor) -> bool:
    """Return whether `tensor` is on a device, and holds some real floats of at least 16 bits."""
    if tensor.is_cpu or not tensor.is_floating_point() or foreach.is_too_large(tensor):
        return False
    return tensor.itemsize > 1 and tensor.numel() > 0


def finite_on_device(tensors: Sequence[tuple[Tensor, torch.dtype]]) -> list[bool]:
    """Return, for each `(tensor, dtype)`, whether the values are known to be finite in that dtype.

    This is a quick first check, with one wait for all tensors of a device and dtype. False only
    means "not known": a host tensor, for one, is not looked at. `find_nonfinite` then decides.
    """
    indices_by_kind: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, (tensor, _) in enumerate(tensors):
        if _can_check_on_device(tensor):
            indices_by_kind.setdefault((tensor.device, tensor.dtype), []).append(index)

    is_finite = [False] * len(tensors)
    for indices in indices_by_kind.values():
        batch = [tensors[index][0].detach() for index in indices]
        magnitudes = read_all(foreach.foreach_largest(batch))
        for index, magnitude in zip(indices, magnitudes, strict=True):
            _, dtype = tensors[index]
            is_finite[index] = magnitude <= torch.finfo(dtype).max  # False for NaN too
    return is_finite


def _is_finite_after_cast(values: Tensor, dtype: torch.dtype) -> bool:
    """Return whether all `values` are finite in `dtype`, by casting the lowest and the highest."""
    extremes = torch.stack(torch.aminmax(values)).to(dtype)
    # The test is made in complex128, which can hold the values of any dtype.
    return bool(extremes.to(torch.complex128).isfinite().all())


def find_nonfinite(tensor: Tensor, dtype: torch.dtype | None = None) -> str | None:
    """Return the worst kind of non-finite value that `tensor` has after a cast to `dtype`, if any.

    The kinds, from the worst: "nan"; "overflow", for a finite value that the cast makes infinite;
    and "inf". With no `dtype`, there is no cast. If the cast makes the extreme value of the
    tensor's own dtype infinite, that counts as "inf", since masks often use it for infinity.
    """
    if not is_inexact(tensor.dtype):
        return None
    if dtype is None:
        dtype = tensor.dtype

    # The usual case takes one quick pass: if the sum is finite, every value is.
    can_use_sum = dtype == tensor.dtype and tensor.itemsize > 1 and not tensor.is_complex()
    if can_use_sum and math.isfinite(tensor.detach().sum()):
        return None

    worst = None
    for segment in flat_segments(tensor):  # real, also for a complex tensor
        values = segment.float() if segment.itemsize < 2 else segment  # widen float8
        if _is_finite_after_cast(values, dtype):
            continue
        if values.isnan().any():
            return "nan"
        means_infinity = values.abs() >= torch.finfo(segment.dtype).max
        overflows = (values.to(dtype).isinf() & ~means_infinity).any()
        if overflows:
            worst = "overflow"
        elif worst is None:
            worst = "inf"
    return worst


def shows_divergence(found: str | None, is_buffer: bool) -> bool:
    """Return whether `found`, a result of `find_nonfinite`, means that training has diverged.

    Infinity in a buffer does not, because the buffer may be a mask.
    """
    return found == "nan" or (found == "inf" and not is_buffer)
