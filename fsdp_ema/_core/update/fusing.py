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

TRITON_DEVICES = ("cuda",)
_TRITON_DTYPES = {torch.float16, torch.bfloat16, torch.float32}


class Fusion(NamedTuple):
    """How one tensor is updated."""

    is_fused: bool
    teacher_dtype: torch.dtype | None = None  # set if the kernel writes the teacher's copy too


_PLAIN = Fusion(False)


def choose(entry: Entry, shard: Tensor, teacher_copy: Tensor | None, fused: bool) -> Fusion:
    """Pick the kernel for the average of `entry`, of which this rank has `shard`."""
    live = dtensor.local(entry.tensor)
    # An offloaded update is bound by the bus, so one pass would gain nothing.
    if not fused or live.device != shard.device:
        return _PLAIN
    if live.device.type not in TRITON_DEVICES:
        return Fusion(compiled_kernel.can_fuse(shard, live))
    if not _fits_one_pass(live, shard):
        return _PLAIN
    teacher_dtype = None
    if teacher_copy is not None and _fits_one_pass(live, teacher_copy):
        teacher_dtype = teacher_copy.dtype
    _require_triton(live.device, shard.dtype, live.dtype, teacher_dtype, entry.is_buffer)
    return Fusion(True, teacher_dtype)


def _fits_one_pass(live: Tensor, other: Tensor) -> bool:
    """Whether the Triton kernel can take the two tensors as flat memory, value for value."""
    is_dense = other.is_contiguous() or other.is_contiguous(memory_format=torch.channels_last)
    has_same_order = live.stride() == other.stride() or (
        live.is_contiguous() and other.is_contiguous()
    )
    are_floats = {live.dtype, other.dtype} <= _TRITON_DTYPES
    is_alike = live.device == other.device and live.shape == other.shape
    return is_dense and has_same_order and are_floats and is_alike


@cache
def _require_triton(
    device: torch.device,
    shadow_dtype: torch.dtype,
    live_dtype: torch.dtype,
    teacher_dtype: torch.dtype | None,
    is_buffer: bool,
) -> None:
    """Compile the kernel for these dtypes, and run it on spare values. Raise if that fails.

    After this trial Triton has the kernel in memory, so an update cannot fail half done.
    """

    def spare(dtype: torch.dtype | None) -> list[Tensor]:
        return [torch.zeros(1, dtype=dtype, device=device)] if dtype else []

    shadows, lives, copies = spare(shadow_dtype), spare(live_dtype), spare(teacher_dtype)
    try:
        from .triton_kernel import TritonKernel  # importing Triton takes a second

        TritonKernel(shadows, lives, copies, is_buffer)(lives, Move(0.5, 1.0, ""))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an import, the C compiler, the cache or the driver
        raise EMAError(
            f"The Triton kernel cannot run on {device} ({cause(error)[:300]}). It needs Triton, a "
            "C compiler, and a TRITON_CACHE_DIR that can be written. Or leave fused=True out."
        ) from error
