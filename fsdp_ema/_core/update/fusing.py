"""Deciding which tensors `fused=True` can update with a one-pass kernel."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..._base.messages import cause
from ...errors import EMAError
from ..model.scan import Entry
from ..torch import dtensor
from . import compiled_kernel
from .interface import Move

# On these devices the one-pass kernel is `TritonKernel`. On all others it is `CompiledKernel`.
TRITON_DEVICES = ("cuda",)
_TRITON_DTYPES = {torch.float16, torch.bfloat16, torch.float32}


class Fusion(NamedTuple):
    """The decision on whether one tensor is updated by a one-pass kernel."""

    is_fused: bool
    # If the kernel also writes the teacher's copy of the average, the dtype of that copy.
    teacher_dtype: torch.dtype | None = None


_NOT_FUSED = Fusion(False)


def choose(entry: Entry, shadow_shard: Tensor, teacher_copy: Tensor | None, fused: bool) -> Fusion:
    """Decide whether a one-pass kernel updates the average of `entry`.

    Args:
        entry: The live tensor.
        shadow_shard: This rank's shard of the average.
        teacher_copy: The teacher's shard that gets a copy of the average, or None.
        fused: The user's `fused` argument.

    Raises:
        EMAError: The Triton kernel is chosen, but cannot run.
    """
    live = dtensor.local(entry.tensor)
    if not fused:
        return _NOT_FUSED
    if live.device != shadow_shard.device:
        return _NOT_FUSED  # An offloaded update is bound by the bus, so one pass gains nothing.
    if live.device.type not in TRITON_DEVICES:
        return Fusion(compiled_kernel.can_fuse(shadow_shard, live))
    if not _fits_triton_kernel(live, shadow_shard):
        return _NOT_FUSED

    teacher_dtype = None
    if teacher_copy is not None and _fits_triton_kernel(live, teacher_copy):
        teacher_dtype = teacher_copy.dtype
    _require_triton(live.device, shadow_shard.dtype, live.dtype, teacher_dtype, entry.is_buffer)
    return Fusion(True, teacher_dtype)


def _fits_triton_kernel(live: Tensor, other: Tensor) -> bool:
    """Return whether the Triton kernel can take the two tensors as flat memory, value for value."""
    is_dense = other.is_contiguous() or other.is_contiguous(memory_format=torch.channels_last)
    are_both_contiguous = live.is_contiguous() and other.is_contiguous()
    have_same_order = are_both_contiguous or live.stride() == other.stride()
    have_supported_dtypes = {live.dtype, other.dtype} <= _TRITON_DTYPES
    have_same_device_and_shape = live.device == other.device and live.shape == other.shape
    return is_dense and have_same_order and have_supported_dtypes and have_same_device_and_shape


@cache
def _require_triton(
    device: torch.device,
    shadow_dtype: torch.dtype,
    live_dtype: torch.dtype,
    teacher_dtype: torch.dtype | None,
    is_buffer: bool,
) -> None:
    """Compile the kernel for these dtypes, and run it on dummy tensors. Raise if that fails.

    After this trial Triton has the kernel in memory, so a real update cannot fail half done.
    """
    shadows = [torch.zeros(1, dtype=shadow_dtype, device=device)]
    lives = [torch.zeros(1, dtype=live_dtype, device=device)]
    teacher_copies = []
    if teacher_dtype is not None:
        teacher_copies.append(torch.zeros(1, dtype=teacher_dtype, device=device))

    try:
        from .triton_kernel import TritonKernel  # imported late, because Triton takes a second

        kernel = TritonKernel(shadows, lives, teacher_copies, is_buffer)
        kernel(lives, Move(weight=0.5, gain=1.0, seed=""))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It may come from an import, the C compiler, the cache or a driver.
        raise EMAError(
            f"The Triton kernel cannot run on {device} ({cause(error)[:300]}). It needs Triton, a "
            "C compiler, and a TRITON_CACHE_DIR that can be written. Or leave fused=True out."
        ) from error
