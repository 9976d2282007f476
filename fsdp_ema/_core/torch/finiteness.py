"""Finding NaN, infinity, and values that a cast would turn into infinity."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import foreach
from .tensors import flat_segments, is_inexact, read_all


def finite_on_device(tensors: Sequence[tuple[Tensor, torch.dtype]]) -> list[bool]:
    """Tell which device tensors are known to be finite in the dtype beside them, with one wait."""
    by_kind: dict[object, list[int]] = {}
    for index, (tensor, _) in enumerate(tensors):
        if (
            not tensor.is_cpu
            and tensor.is_floating_point()
            and tensor.itemsize > 1
            and tensor.numel()
        ):
            by_kind.setdefault((tensor.device, tensor.dtype), []).append(index)
    finite = [False] * len(tensors)
    for indices in by_kind.values():
        largest = foreach.foreach_largest([tensors[index][0].detach() for index in indices])
        for index, size in zip(indices, read_all(largest), strict=True):
            finite[index] = size <= torch.finfo(tensors[index][1]).max
    return finite


def find_nonfinite(tensor: Tensor, dtype: torch.dtype | None = None) -> str | None:
    """The worst of "nan", "overflow" (on a cast to `dtype`) and "inf" that the values have."""
    if not is_inexact(tensor.dtype):
        return None
    uncast = dtype in (None, tensor.dtype) and tensor.itemsize > 1 and not tensor.is_complex()
    if uncast and math.isfinite(tensor.detach().sum()):  # the usual case, in one quick pass
        return None
    dtype, found = dtype or tensor.dtype, set()
    for segment in flat_segments(tensor):
        wide = segment.float() if segment.itemsize < 2 else segment
        if torch.stack(torch.aminmax(wide)).to(dtype).to(torch.complex128).isfinite().all():
            continue
        if wide.isnan().any():
            return "nan"
        # Masks are often filled with the extreme value, which means what infinity means.
        extreme = wide.abs() >= torch.finfo(segment.dtype).max
        overflows = (wide.to(dtype).isinf() & ~extreme).any()
        found.add("overflow" if overflows else "inf")
    return max(found, default=None)


def shows_divergence(found: str | None, is_buffer: bool) -> bool:
    """Whether a result of `find_nonfinite` means divergence. A buffer may mask with infinities."""
    return found == "nan" or (found == "inf" and not is_buffer)
