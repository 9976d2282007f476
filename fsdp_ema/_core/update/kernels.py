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


class _SameDtypeKernel:
    """For shadows of the live dtype."""

    def __init__(self, shadows: Sequence[Tensor], scratch: Scratch) -> None:
        self._shadows = list(shadows)
        self._batches = Batches(shadows, scratch.limit(shadows[0].dtype, 2))
        self._shadow_batches = self._batches.of(shadows)

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        if move.gain == 1:
            foreach.foreach_lerp(self._shadows, lives, move.weight)
            return
        for shadows, batch in zip(self._shadow_batches, self._batches.of(lives), strict=True):
            foreach.foreach_lerp(shadows, foreach.foreach_mul(batch, move.gain), move.weight)


class _CastingKernel:
    """`lerp_` refuses mixed dtypes, so the live values are cast one batch at a time."""

    def __init__(self, shadows: Sequence[Tensor], scratch: Scratch) -> None:
        dtype = shadows[0].dtype
        self._batches = Batches(shadows, scratch.limit(dtype, 1))
        (self._flat,) = scratch.take(dtype, 1, self._batches.largest)
        self._work = [(batch, lay_out(self._flat, batch)) for batch in self._batches.of(shadows)]

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        for (shadows, cast), batch in zip(self._work, self._batches.of(lives), strict=True):
            foreach.foreach_copy(cast, batch)
            if move.gain != 1:
                self._flat.mul_(move.gain)
            foreach.foreach_lerp(shadows, cast, move.weight)


class _WideBatch(NamedTuple):
    """One batch of shadows, and the flat working copies of it and of its live values."""

    shadows: list[Tensor]
    flat: Tensor
    flat_live: Tensor
    views: list[Tensor]  # of `flat`, with the shapes of the shadows
    live_views: list[Tensor]
    store: Callable[[int], None]  # writes `flat` back, given a random number


class _WideningKernel:
    """Works on flat copies in float32 or wider, for shadows that need more than a `lerp_`.

    A 16-bit shadow is rounded stochastically, or small moves would be rounded away. A buffer may
    hold infinities, which `lerp_` turns into NaN; there the live value is taken.
    """

    def __init__(
        self, shadows: Sequence[Tensor], live_dtype: torch.dtype, scratch: Scratch, buffers: bool
    ) -> None:
        wide = torch.promote_types(shadows[0].dtype, torch.float32)
        self._are_buffers = buffers
        self._copies_live = buffers or live_dtype != wide
        self._batches = Batches(shadows, scratch.limit(wide, 3))
        rows = scratch.take(wide, 2, self._batches.largest)
        rounding = Rounding(shadows[0], live_dtype, self._batches.largest, scratch)
        self._work = []
        for batch in self._batches.of(shadows):
            flat, flat_live = rows[:, : sum(segment.numel() for segment in batch)]
            views, live_views = lay_out(flat, batch), lay_out(flat_live, batch)
            store = rounding.prepare(batch, flat, views, spare=flat_live)
            self._work.append(_WideBatch(batch, flat, flat_live, views, live_views, store))

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        draws = random.Random(move.seed)  # its own generator, which leaves all others alone
        for work, batch in zip(self._work, self._batches.of(lives), strict=True):
            foreach.foreach_copy(work.views, work.shadows)
            if self._copies_live:
                foreach.foreach_copy(work.live_views, batch)
                live = work.flat_live if move.gain == 1 else work.flat_live * move.gain
                work.flat.lerp_(live, move.weight)
            else:
                foreach.foreach_lerp(work.views, batch, move.weight)
            if self._are_buffers:
                torch.where(work.flat.isfinite(), work.flat, work.flat_live, out=work.flat)
            work.store(draws.getrandbits(32))


def make(
    shadows: Sequence[Tensor], live_dtype: torch.dtype, scratch: Scratch, buffers: bool, fused: bool
) -> Kernel:
    """The cheapest kernel that is right for these shadows, which share a dtype."""
    if buffers or shadows[0].dtype.itemsize < 4:
        return _WideningKernel(shadows, live_dtype, scratch, buffers)
    if live_dtype == shadows[0].dtype:
        return _SameDtypeKernel(shadows, scratch)
    if fused and all(shadow.numel() > 1 and shadow.is_contiguous() for shadow in shadows):
        return CompiledKernel(shadows, live_dtype)
    return _CastingKernel(shadows, scratch)
