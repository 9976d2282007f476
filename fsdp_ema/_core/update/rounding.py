"""Stochastic rounding from float32 to 16 bits.

[Note: stochastic rounding]
The *neighbours* of a float32 value are the two 16-bit values around it. Its *fraction* is how far
it lies on the way from one neighbour to the other.

Rounding to the nearest neighbour would lose the small moves of an average. Stochastic rounding
takes either neighbour, and the nearer one more often, so that on average the value stays what it
was. It adds uniform noise of up to the distance between the neighbours, and then truncates.

Drawing a random number for every value would cost more than the whole update. Instead there is one
fixed *noise table*: a shuffle of all the fractions that float32 can tell apart between two
neighbours. Reading the table from a random start gives each value a uniform draw.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..torch import foreach
from .batching import Scratch

_FLOAT32_EXPONENT_MASK = 0x7F800000


@cache
def _noise_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the noise table of a 16-bit dtype.

    The table of bfloat16 has integers, to add to the bits of a float32. The table of float16 has
    fractions between 0 and 1.
    """
    fraction_count = round(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    generator = torch.Generator().manual_seed(0)
    shuffled = torch.randperm(fraction_count, generator=generator, device="cpu")
    if dtype == torch.bfloat16:
        return shuffled.to(device, torch.int32)
    # Put each draw in the middle of its interval. Otherwise subnormal values, whose fractions are
    # finer, would drift down. The offset is 0.49 and not 0.5, so that the largest draw never rounds
    # up to 1.
    return ((shuffled.float() + 0.49) / fraction_count).to(device)


class Rounding:
    """Writes wide working copies back into shadows, with stochastic rounding for 16-bit shadows.

    Args:
        example: One of the shadows, for its dtype and device.
        live_dtype: The dtype of the live tensors.
        largest_batch: The most values that are written at once.
        scratch: The working memory, which also holds the repeated noise table.
    """

    def __init__(
        self, example: Tensor, live_dtype: torch.dtype, largest_batch: int, scratch: Scratch
    ) -> None:
        self._dtype = example.dtype
        if example.itemsize == 2:
            table = _noise_table(example.dtype, example.device)
            self._table_length = len(table)
            # Repeat the table until the largest batch fits, from any start in the first copy.
            self._repeated_table = scratch.repeated(table, largest_batch // self._table_length + 2)
        # A NaN that a GPU makes has all its low bits set. Adding noise to those bits would carry
        # through, and turn the NaN into zero. Only with bfloat16 weights on a CPU can no such NaN
        # reach the working copy.
        self._may_meet_all_ones_nan = not (example.is_cpu and live_dtype == torch.bfloat16)

    def _noise(self, random_number: int, count: int) -> Tensor:
        """Return `count` values of the noise table, from a start that `random_number` picks."""
        start = random_number % self._table_length
        return self._repeated_table[start : start + count]

    def make_store(
        self, shadows: list[Tensor], flat: Tensor, views: list[Tensor], spare: Tensor
    ) -> Callable[[int], None]:
        """Return the function that writes `flat` into `shadows`, given a random number.

        Args:
            shadows: One batch of shadows.
            flat: Their working copy. The function overwrites it.
            views: The part of `flat` for each shadow.
            spare: Working memory like `flat`. The function overwrites it too.
        """
        if self._dtype == torch.bfloat16:
            return self._make_bfloat16_store(shadows, flat, views)

        def store(random_number: int) -> None:
            if self._dtype == torch.float16:
                _round_to_float16(flat, spare, self._noise(random_number, len(flat)))
            foreach.foreach_copy(shadows, views)

        return store

    def _make_bfloat16_store(
        self, shadows: list[Tensor], flat: Tensor, views: list[Tensor]
    ) -> Callable[[int], None]:
        """Return the store function for bfloat16, which works on the bits as integers.

        A bfloat16 is the upper half of a float32. Noise that is added to the lower half carries
        into the upper half with just the chance that is wanted.
        """
        flat_bits = flat.view(torch.int32)
        bit_views = [view.view(torch.int32) for view in views]
        shadow_bits = [shadow.view(torch.int16) for shadow in shadows]

        def store(random_number: int) -> None:
            if self._may_meet_all_ones_nan:
                # Replace each NaN by the standard NaN, whose low bits are zero. Keep infinities.
                flat.nan_to_num_(math.nan, math.inf, -math.inf)
            flat_bits.add_(self._noise(random_number, len(flat)))
            flat_bits.bitwise_right_shift_(16)
            foreach.foreach_copy(shadow_bits, bit_views)

        return store


def _round_to_float16(values: Tensor, spacing: Tensor, noise: Tensor) -> None:
    """Round the float32 `values` in place, stochastically, to numbers that float16 can hold.

    The integer method of bfloat16 does not work here. Below 6e-5 the spacing of float16 stays
    fixed, so its bits are not a part of float32's bits. `spacing` is working memory.
    """
    info = torch.finfo(torch.float16)
    # The distance between a value's neighbours is its power of two, times float16's epsilon.
    exponent_bits = spacing.view(torch.int32)
    torch.bitwise_and(values.view(torch.int32), _FLOAT32_EXPONENT_MASK, out=exponent_bits)
    spacing.clamp_(min=info.tiny, max=2.0**127).mul_(info.eps)
    # values = floor(noise + values / spacing) * spacing
    torch.addcdiv(noise, values, spacing, out=values)
    values.floor_().mul_(spacing)
