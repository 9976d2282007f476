"""The arithmetic of an update in plain torch, with one kernel for each mix of dtypes."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..torch import foreach
from .batching import Batches, Scratch, lay_out
from .compiled_kernel import CompiledKernel
from .interface import Kernel, Move
from .rounding import Rounding


def make(
    shadows: Sequence[Tensor], live_dtype: torch.dtype, scratch: Scratch, buffers: bool, fused: bool
) -> Kernel:
    """Return the cheapest kernel that is right for `shadows`.

    Args:
        shadows: The shards to update, which all have one dtype.
        live_dtype: The dtype of their live tensors.
        scratch: The working memory on their device.
        buffers: Whether the live tensors are buffers, and not parameters.
        fused: Whether the compiled one-pass kernel may be used.
    """
    shadow_dtype = shadows[0].dtype
    if buffers or shadow_dtype.itemsize < 4:
        return _WideningKernel(shadows, live_dtype, scratch, are_buffers=buffers)
    if live_dtype == shadow_dtype:
        return _SameDtypeKernel(shadows, scratch)
    if fused and all(map(_fits_compiled_kernel, shadows)):
        return CompiledKernel(shadows, live_dtype)
    return _CastingKernel(shadows, scratch)


def _fits_compiled_kernel(shadow: Tensor) -> bool:
    """Return whether `shadow` has a flat view, of a size that the compiler won't specialise on."""
    return shadow.numel() > 1 and shadow.is_contiguous()


class _SameDtypeKernel:
    """The kernel for shadows of 32 bits or more that have the dtype of their live tensors."""

    def __init__(self, shadows: Sequence[Tensor], scratch: Scratch) -> None:
        self._shadows = list(shadows)
        # Only a dithered update, or one with a huge tensor, works in batches. It needs one row, a
        # temporary that is not in the scratch memory. `rows=2` holds that temporary to half of
        # `DEVICE_SCRATCH_BYTES`.
        self._batches = Batches(shadows, scratch.limit(shadows[0].dtype, rows=2))
        self._shadow_batches = self._batches.of(shadows)
        self._fits_one_call = not any(map(foreach.is_too_large, shadows))

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        if move.gain == 1 and self._fits_one_call:
            foreach.foreach_lerp(self._shadows, lives, move.weight)
            return
        # Dither scales the live values: see [Note: slow decays]. That makes a temporary, so work in
        # batches. The temporary gets no name, so that it is freed before the next batch.
        live_batches = self._batches.of(lives)
        for shadows, live_batch in zip(self._shadow_batches, live_batches, strict=True):
            foreach.foreach_lerp(shadows, foreach.foreach_mul(live_batch, move.gain), move.weight)


class _CastingBatch(NamedTuple):
    """One batch of shadows, and the place for its live values in the dtype of the shadows."""

    shadows: list[Tensor]
    cast_lives: list[Tensor]  # views of the scratch memory, with the shapes of the shadows


class _CastingKernel:
    """The kernel for shadows of 32 bits or more whose live tensors have another dtype.

    `lerp_` refuses mixed dtypes, so the live values are cast into scratch memory, one batch at a
    time.
    """

    def __init__(self, shadows: Sequence[Tensor], scratch: Scratch) -> None:
        dtype = shadows[0].dtype
        self._batches = Batches(shadows, scratch.limit(dtype, rows=1))
        (self._flat_live,) = scratch.take(dtype, rows=1, size=self._batches.largest)
        self._prepared_batches = [
            _CastingBatch(shadow_batch, lay_out(self._flat_live, shadow_batch))
            for shadow_batch in self._batches.of(shadows)
        ]

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        for batch, live_batch in zip(self._prepared_batches, self._batches.of(lives), strict=True):
            foreach.foreach_copy(batch.cast_lives, live_batch)
            if move.gain != 1:
                self._flat_live.mul_(move.gain)
            foreach.foreach_lerp(batch.shadows, batch.cast_lives, move.weight)


class _WideBatch(NamedTuple):
    """One batch of shadows, with the scratch memory for its wide working copies."""

    shadows: list[Tensor]
    flat_average: Tensor  # the working copy of all the shadows
    flat_live: Tensor  # the working copy of all their live values
    average_views: list[Tensor]  # views of `flat_average`, with the shapes of the shadows
    live_views: list[Tensor]  # the same views of `flat_live`
    store: Callable[[int], None]  # writes `flat_average` into the shadows, given a random number


class _WideningKernel:
    """The kernel for 16-bit shadows and for buffers, which need more than a `lerp_`.

    It works on flat copies in float32 or a wider dtype. A 16-bit shadow is then rounded
    stochastically, or small moves would be rounded away: see [Note: stochastic rounding]. A buffer
    may hold infinities, which `lerp_` turns into NaN. So wherever the new average of a buffer is
    not finite, the live value is taken.
    """

    def __init__(
        self,
        shadows: Sequence[Tensor],
        live_dtype: torch.dtype,
        scratch: Scratch,
        are_buffers: bool,
    ) -> None:
        wide_dtype = torch.promote_types(shadows[0].dtype, torch.float32)
        self._are_buffers = are_buffers
        self._needs_live_copy = are_buffers or live_dtype != wide_dtype
        # Two rows hold the average and the live values. The third is room for the repeated noise
        # table of a 16-bit shadow, which `Rounding` makes about as long as the largest batch.
        self._batches = Batches(shadows, scratch.limit(wide_dtype, rows=3))
        rows = scratch.take(wide_dtype, rows=2, size=self._batches.largest)
        rounding = Rounding(shadows[0], live_dtype, self._batches.largest, scratch)

        self._prepared_batches = []
        for shadow_batch in self._batches.of(shadows):
            value_count = sum(segment.numel() for segment in shadow_batch)
            flat_average, flat_live = rows[:, :value_count]
            average_views = lay_out(flat_average, shadow_batch)
            live_views = lay_out(flat_live, shadow_batch)
            # The live values are no longer needed by then, so rounding may use their memory.
            store = rounding.make_store(shadow_batch, flat_average, average_views, spare=flat_live)
            self._prepared_batches.append(
                _WideBatch(shadow_batch, flat_average, flat_live, average_views, live_views, store)
            )

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        # A private generator, so that the update leaves all other random states alone.
        generator = random.Random(move.seed)
        for batch, live_batch in zip(self._prepared_batches, self._batches.of(lives), strict=True):
            average = batch.flat_average
            foreach.foreach_copy(batch.average_views, batch.shadows)
            if self._needs_live_copy:
                foreach.foreach_copy(batch.live_views, live_batch)
                live = batch.flat_live if move.gain == 1 else batch.flat_live * move.gain
                average.lerp_(live, move.weight)
            else:
                foreach.foreach_lerp(batch.average_views, live_batch, move.weight)
            if self._are_buffers:
                torch.where(average.isfinite(), average, batch.flat_live, out=average)
            batch.store(generator.getrandbits(32))
