"""Stochastic rounding from float32 to 16 bits.

Each value goes to one of its two neighbours, the nearer the likelier, so that on average it stays
what it was. Drawing a random number for every value would cost more than the whole update.
Instead there is one fixed shuffle of all the fractions that float32 can tell apart between two
neighbours. Reading it from a random place gives each value a uniform draw.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..torch import foreach
from .batching import Scratch

_EXPONENT_BITS = 0x7F800000


@cache
def _shuffle(dtype: torch.dtype, device: torch.device) -> Tensor:
    levels = round(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    order = torch.randperm(levels, generator=torch.Generator().manual_seed(0), device="cpu")
    if dtype == torch.bfloat16:
        return order.to(device, torch.int32)
    # Each draw sits in the middle of its interval, or subnormal values, whose fractions are
    # finer, would drift down. 0.49 and not 0.5, so that the largest never rounds up to 1.
    return ((order.float() + 0.49) / levels).to(device)


class Rounding:
    """Stores working copies of up to `largest` values in shadows like `example`."""

    def __init__(
        self, example: Tensor, live_dtype: torch.dtype, largest: int, scratch: Scratch
    ) -> None:
        self._dtype = example.dtype
        if example.itemsize == 2:
            shuffle = _shuffle(example.dtype, example.device)
            self._period = len(shuffle)
            self._repeated = scratch.repeated(shuffle, largest // self._period + 2)
        # A GPU's NaN has all its low bits set, and adding to those would carry it over into zero.
        # Only bfloat16 weights on a CPU cannot bring such a NaN along.
        self._may_meet_full_nan = not (example.is_cpu and live_dtype == torch.bfloat16)

    def _noise(self, draw: int, count: int) -> Tensor:
        start = draw % self._period
        return self._repeated[start : start + count]

    def prepare(
        self, shadows: list[Tensor], flat: Tensor, views: list[Tensor], spare: Tensor
    ) -> Callable[[int], None]:
        """The call that writes `flat` into `shadows`, given a random number.

        `views` are the parts of `flat` for each shadow. It overwrites `flat` and `spare`.
        """
        if self._dtype == torch.bfloat16:
            return self._prepare_bfloat16(shadows, flat, views)

        def store(draw: int) -> None:
            if self._dtype == torch.float16:
                _round_to_float16(flat, spare, self._noise(draw, len(flat)))
            foreach.foreach_copy(shadows, views)

        return store

    def _prepare_bfloat16(
        self, shadows: list[Tensor], flat: Tensor, views: list[Tensor]
    ) -> Callable[[int], None]:
        """A bfloat16 is the upper half of a float32. Noise that is added to the lower half carries
        into the upper half with just the chance that is wanted."""
        bits = flat.view(torch.int32)
        bit_views = [view.view(torch.int32) for view in views]
        shadow_bits = [shadow.view(torch.int16) for shadow in shadows]

        def store(draw: int) -> None:
            if self._may_meet_full_nan:
                flat.nan_to_num_(math.nan, math.inf, -math.inf)
            bits.add_(self._noise(draw, len(flat))).bitwise_right_shift_(16)
            foreach.foreach_copy(shadow_bits, bit_views)

        return store


def _round_to_float16(values: Tensor, spacing: Tensor, noise: Tensor) -> None:
    """In place. Below 6e-5 float16's spacing stays fixed, so its bits are no part of float32's."""
    info = torch.finfo(torch.float16)
    torch.bitwise_and(values.view(torch.int32), _EXPONENT_BITS, out=spacing.view(torch.int32))
    spacing.clamp_(min=info.tiny, max=2.0**127).mul_(info.eps)
    torch.addcdiv(noise, values, spacing, out=values).floor_().mul_(spacing)
