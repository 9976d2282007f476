"""Arithmetic on lists of plain tensors that share a device."""

import random
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._base import internals
from .._base.tensors import pieces
from .rounding import Rounding

# Values in one batch. On the host a batch should stay in cache between its passes; on an
# accelerator it should outlast a kernel launch.
HOST_BATCH = 1 << 18
DEVICE_SCRATCH_BYTES = 64 << 20
# Below this many values, calling a compiled kernel costs more than it saves.
FUSED_FROM = 1 << 18
# Tensors in one compiled call, which costs tens of microseconds however much it does.
FUSED_AT_ONCE = 16


class Kernel(Protocol):
    def __call__(self, lives: Sequence[Tensor], weight: float, seed: str) -> None:
        """Move the shadows that it was made for by `weight` towards `lives`."""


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
    def __init__(self, shadows: Sequence[Tensor]) -> None:
        self._shadows = list(shadows)

    def __call__(self, lives: Sequence[Tensor], weight: float, seed: str) -> None:
        internals.foreach_lerp(self._shadows, lives, weight)


class _Casting:
    """`lerp_` refuses mixed dtypes, so the live values are cast one batch at a time."""

    def __init__(self, shadows: Sequence[Tensor], scratch: Scratch) -> None:
        dtype = shadows[0].dtype
        self._batches = Batches(shadows, scratch.limit(dtype, 1))
        (flat,) = scratch.take(dtype, 1, self._batches.largest)
        self._work = [(batch, lay_out(flat, batch)) for batch in self._batches.of(shadows)]

    def __call__(self, lives: Sequence[Tensor], weight: float, seed: str) -> None:
        for (shadows, cast), batch in zip(self._work, self._batches.of(lives), strict=True):
            internals.foreach_copy(cast, batch)
            internals.foreach_lerp(shadows, cast, weight)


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

    def __call__(self, lives: Sequence[Tensor], weight: float, seed: str) -> None:
        draws = random.Random(seed)  # its own generator, which leaves all others alone
        for work, batch in zip(self._work, self._batches.of(lives), strict=True):
            internals.foreach_copy(work.views, work.shadows)
            if self._copies_live:
                internals.foreach_copy(work.live_views, batch)
                work.flat.lerp_(work.flat_live, weight)
            else:
                internals.foreach_lerp(work.views, batch, weight)
            if self._are_buffers:
                torch.where(work.flat.isfinite(), work.flat, work.flat_live, out=work.flat)
            work.store(draws.getrandbits(32))


@cache
def _compiled_lerp() -> Callable[[list[Tensor], list[Tensor], Tensor], None]:
    def lerp(shadows: list[Tensor], lives: list[Tensor], weight: Tensor) -> None:
        for shadow, live in zip(shadows, lives, strict=True):
            shadow.add_((live.to(shadow.dtype) - shadow) * weight)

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
        self._weight = shadows[0].new_empty(())

    def __call__(self, lives: Sequence[Tensor], weight: float, seed: str) -> None:
        lerp, flat = _compiled_lerp(), [*map(_flat, lives), *self._spare_lives]
        self._weight.fill_(weight)
        with internals.independent_sizes():
            for start in range(0, len(flat), FUSED_AT_ONCE):
                span = slice(start, start + FUSED_AT_ONCE)
                lerp(self._shadows[span], flat[span], self._weight)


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
        return _Direct(shadows)
    if fused and all(shadow.numel() > 1 and shadow.is_contiguous() for shadow in shadows):
        return _Fused(shadows, live_dtype)
    return _Casting(shadows, scratch)
