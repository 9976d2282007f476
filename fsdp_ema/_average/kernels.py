"""Arithmetic on lists of plain tensors that share a device.

[Note: slow decays]
An update moves the average by `weight = 1 - decay` of its distance from the live value. In float32,
a move of under half a unit in the last place is rounded away, so with a tiny weight the average
stops short of the live value. Dither cures that. Scaling the live value by
`gain = 1 + g * eps / weight` adds about `g` units in the last place to the sum before it is
rounded, and a small move then tips the rounding with just the right chance. `g` is one normal draw
for the whole update, and the next update takes `-g`, so the noise does not pile up. It depends only
on the count of steps: it needs no memory, and gives the same bits for any sharding and resume.
"""

import math
import random
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._base import internals
from .._base.tensors import pieces

# Values in one batch. On the host a batch should stay in cache between its passes; on an
# accelerator it should outlast a kernel launch.
HOST_BATCH = 1 << 18
DEVICE_SCRATCH_BYTES = 64 << 20
# Below this many values, calling a compiled kernel costs more than it saves.
FUSED_FROM = 1 << 18
# Tensors in one compiled call, which costs tens of microseconds however much it does.
FUSED_AT_ONCE = 16
# Decays above 0.9999 are dithered. The margin keeps out a 0.9999 that is a product of decays.
_DITHERED_BELOW = 0.999999e-4
_DITHER_DEVIATION = 0.6 * torch.finfo(torch.float32).eps


class Move(NamedTuple):
    """One update: `shadow.lerp_(live * gain, weight)`."""

    weight: float
    gain: float  # 1, but for a float32 shadow at a slow decay
    seed: str  # for rounding a 16-bit shadow


def dither_gain(weight: float, count: int) -> float:
    """The gain of a float32 shadow's `count`-th update. See [Note: slow decays]."""
    if weight >= _DITHERED_BELOW:
        return 1.0
    pair, is_second = divmod(count, 2)
    noise = random.Random(pair).gauss(0, _DITHER_DEVIATION)
    return 1 + (-noise if is_second else noise) / weight


class Kernel(Protocol):
    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        """Move the shadows that it was made for towards `lives`."""


class Batches:
    """Cuts large tensors and packs small ones into batches of at most `limit` values."""

    def __init__(self, tensors: Sequence[Tensor], limit: int) -> None:
        self._limit = limit
        self._large = [index for index, tensor in enumerate(tensors) if tensor.numel() > limit]
        self._spans: list[slice] = []
        self.largest = 0
        start = size = 0
        for index, piece in enumerate(self._cut(tensors)):
            if size + piece.numel() > limit:
                self._spans.append(slice(start, index))
                start, size = index, 0
            size += piece.numel()
            self.largest = max(self.largest, size)
        self._spans.append(slice(start, None))

    def _cut(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        cut: list[Tensor] = []
        start = 0
        for index in self._large:
            cut += [*tensors[start:index], *pieces(tensors[index], self._limit)]
            start = index + 1
        return [*cut, *tensors[start:]]

    def of(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """The batches of any tensors with the shapes first given."""
        cut = self._cut(tensors)
        return [cut[span] for span in self._spans]


def lay_out(flat: Tensor, batch: Sequence[Tensor]) -> list[Tensor]:
    """Views of the start of `flat`, one after another, with the shapes of `batch`."""
    sizes = [piece.numel() for piece in batch]
    parts = flat[: sum(sizes)].split(sizes)
    return [part.view(piece.shape) for part, piece in zip(parts, batch, strict=True)]


class Scratch:
    """Working memory for kernels that run one after another on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)

    @property
    def nbytes(self) -> int:
        return len(self._bytes)

    def limit(self, dtype: torch.dtype, rows: int) -> int:
        """The most values in a batch that needs `rows` buffers of `dtype`."""
        on_device = DEVICE_SCRATCH_BYTES // (dtype.itemsize * rows)
        return HOST_BATCH if self.device.type == "cpu" else on_device

    def take(self, dtype: torch.dtype, rows: int, size: int) -> Tensor:
        needed = rows * size * dtype.itemsize
        if needed > len(self._bytes):
            self._bytes.resize_(needed)  # in place, so that views taken earlier move along
        return self._bytes[:needed].view(dtype).view(rows, size)


class _Direct:
    """For shadows of the live dtype."""

    def __init__(self, shadows: Sequence[Tensor], scratch: Scratch) -> None:
        self._shadows = list(shadows)
        self._batches = Batches(shadows, scratch.limit(shadows[0].dtype, 2))
        self._shadow_batches = self._batches.of(shadows)

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        if move.gain == 1:
            internals.foreach_lerp(self._shadows, lives, move.weight)
            return
        for shadows, batch in zip(self._shadow_batches, self._batches.of(lives), strict=True):
            internals.foreach_lerp(shadows, internals.foreach_mul(batch, move.gain), move.weight)


class _Casting:
    """`lerp_` refuses mixed dtypes, so the live values are cast one batch at a time."""

    def __init__(self, shadows: Sequence[Tensor], scratch: Scratch) -> None:
        dtype = shadows[0].dtype
        self._batches = Batches(shadows, scratch.limit(dtype, 1))
        (self._flat,) = scratch.take(dtype, 1, self._batches.largest)
        self._work = [(batch, lay_out(self._flat, batch)) for batch in self._batches.of(shadows)]

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        for (shadows, cast), batch in zip(self._work, self._batches.of(lives), strict=True):
            internals.foreach_copy(cast, batch)
            if move.gain != 1:
                self._flat.mul_(move.gain)
            internals.foreach_lerp(shadows, cast, move.weight)


class _WideBatch(NamedTuple):
    """One batch of shadows, and the flat working copies of it and of its live values."""

    shadows: list[Tensor]
    flat: Tensor
    flat_live: Tensor
    views: list[Tensor]  # of `flat`, with the shapes of the shadows
    live_views: list[Tensor]
    store: Callable[[int], None]  # writes `flat` back, given a random number


class _Widening:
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
        rounding = Rounding(shadows[0], live_dtype, self._batches.largest)
        self._work = []
        for batch in self._batches.of(shadows):
            flat, flat_live = rows[:, : sum(piece.numel() for piece in batch)]
            views, live_views = lay_out(flat, batch), lay_out(flat_live, batch)
            store = rounding.prepare(batch, flat, views, spare=flat_live)
            self._work.append(_WideBatch(batch, flat, flat_live, views, live_views, store))

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        draws = random.Random(move.seed)  # its own generator, which leaves all others alone
        for work, batch in zip(self._work, self._batches.of(lives), strict=True):
            internals.foreach_copy(work.views, work.shadows)
            if self._copies_live:
                internals.foreach_copy(work.live_views, batch)
                live = work.flat_live if move.gain == 1 else work.flat_live * move.gain
                work.flat.lerp_(live, move.weight)
            else:
                internals.foreach_lerp(work.views, batch, move.weight)
            if self._are_buffers:
                torch.where(work.flat.isfinite(), work.flat, work.flat_live, out=work.flat)
            work.store(draws.getrandbits(32))


@cache
def _compiled_lerp() -> Callable[[list[Tensor], list[Tensor], Tensor, Tensor], None]:
    def lerp(shadows: list[Tensor], lives: list[Tensor], weight: Tensor, gain: Tensor) -> None:
        for shadow, live in zip(shadows, lives, strict=True):
            shadow.add_((live.to(shadow.dtype) * gain - shadow) * weight)

    # With AVX-512, Inductor reads 16-bit values by masked loads, and 256-bit vectors are faster.
    narrower = torch.backends.cpu.get_cpu_capability() == "AVX512"
    options: dict[str, Any] = {"cpp.simdlen": 256} if narrower else {}
    return torch.compile(lerp, dynamic=True, fullgraph=True, options=options)


def _flat(tensor: Tensor) -> Tensor:
    # Through .data, the compiler sees no view, and so does not specialise on the original shape.
    return tensor.reshape(-1).data


class _Fused:
    """One compiled kernel serves all sizes. The weight is a tensor, so it never recompiles."""

    def __init__(self, shadows: Sequence[Tensor], live_dtype: torch.dtype) -> None:
        # Spares fill up the last call. The compiler would specialise on a size of 0 or 1.
        spares = [shadows[0].new_zeros(2) for _ in range(-len(shadows) % FUSED_AT_ONCE)]
        self._shadows = [*map(_flat, shadows), *spares]
        self._spare_lives = [spare.to(live_dtype) for spare in spares]
        self._weight, self._gain = shadows[0].new_empty(()), shadows[0].new_empty(())

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        lerp, flat = _compiled_lerp(), [*map(_flat, lives), *self._spare_lives]
        self._weight.fill_(move.weight)
        self._gain.fill_(move.gain)
        with internals.independent_sizes():
            for start in range(0, len(flat), FUSED_AT_ONCE):
                span = slice(start, start + FUSED_AT_ONCE)
                lerp(self._shadows[span], flat[span], self._weight, self._gain)


def can_fuse(shadow: Tensor, live: Tensor) -> bool:
    """Whether there is a cast to fuse, on a tensor that is worth a kernel of its own."""
    return (
        live.dtype.itemsize < 4 <= shadow.dtype.itemsize
        and shadow.numel() >= FUSED_FROM
        and shadow.is_contiguous()
    )


def make(
    shadows: Sequence[Tensor], live_dtype: torch.dtype, scratch: Scratch, buffers: bool, fused: bool
) -> Kernel:
    """The cheapest kernel that is right for these shadows, which share a dtype."""
    if buffers or shadows[0].dtype.itemsize < 4:
        return _Widening(shadows, live_dtype, scratch, buffers)
    if live_dtype == shadows[0].dtype:
        return _Direct(shadows, scratch)
    if fused and all(shadow.numel() > 1 and shadow.is_contiguous() for shadow in shadows):
        return _Fused(shadows, live_dtype)
    return _Casting(shadows, scratch)


# Stochastic rounding from float32 to 16 bits.
#
# Each value goes to one of its two neighbours, the nearer the likelier, so that on average it stays
# what it was. Drawing a random number for every value would cost more than the whole update.
# Instead there is one fixed shuffle of all the fractions that float32 can tell apart between two
# neighbours. Reading it from a random place gives each value a uniform draw.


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

    def __init__(self, example: Tensor, live_dtype: torch.dtype, largest: int) -> None:
        self._dtype = example.dtype
        if example.itemsize == 2:
            shuffle = _shuffle(example.dtype, example.device)
            self._period = len(shuffle)
            self._repeated = shuffle.repeat(largest // self._period + 2)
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
            internals.foreach_copy(shadows, views)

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
            internals.foreach_copy(shadow_bits, bit_views)

        return store


def _round_to_float16(values: Tensor, spacing: Tensor, noise: Tensor) -> None:
    """In place. Below 6e-5 float16's spacing stays fixed, so its bits are no part of float32's."""
    info = torch.finfo(torch.float16)
    torch.bitwise_and(values.view(torch.int32), _EXPONENT_BITS, out=spacing.view(torch.int32))
    spacing.clamp_(min=info.tiny, max=2.0**127).mul_(info.eps)
    torch.addcdiv(noise, values, spacing, out=values).floor_().mul_(spacing)
