"""Arithmetic on lists of plain tensors that share a device."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from . import internals

# Values in one batch. On the host a batch should stay in cache between its passes; on an
# accelerator it should outlast a kernel launch.
HOST_BATCH = 1 << 19
DEVICE_SCRATCH_BYTES = 64 << 20
# Below this many values, calling a compiled kernel costs more than it saves.
FUSED_FROM = 1 << 18
# Tensors in one compiled call, which costs tens of microseconds however much it does.
FUSED_AT_ONCE = 16
# Values that are cast to `widest` at a time.
WIDE_PIECE = 1 << 17


class Kernel(Protocol):
    def __call__(self, lives: Sequence[Tensor], weight: float, seed: str) -> None:
        """Move the shadows that it was made for by `weight` towards `lives`."""


def copy(into: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    if into:
        torch._foreach_copy_(list(into), list(values))


def pieces(tensor: Tensor, limit: int) -> Sequence[Tensor]:
    """Views of at most `limit` values that cover `tensor`. They depend on its shape alone."""
    if tensor.numel() <= limit:
        return [tensor]
    if rows := limit // (tensor.numel() // len(tensor)):
        return tensor.split(rows)
    return [piece for row in tensor.unbind() for piece in pieces(row, limit)]


def widest(tensor: Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64


def host_buffer(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor, for loops that make one after another.

    glibc reuses the aligned blocks of `torch.empty` so badly that it would hold on to about ten.
    """
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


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
        torch._foreach_lerp_(self._shadows, list(lives), weight)


class _Casting:
    """`lerp_` refuses mixed dtypes, so the live values are cast one batch at a time."""

    def __init__(self, shadows: Sequence[Tensor], scratch: Scratch) -> None:
        dtype = shadows[0].dtype
        self._batches = Batches(shadows, scratch.limit(dtype, 1))
        (flat,) = scratch.take(dtype, 1, self._batches.largest)
        self._work = [(batch, lay_out(flat, batch)) for batch in self._batches.of(shadows)]

    def __call__(self, lives: Sequence[Tensor], weight: float, seed: str) -> None:
        for (shadows, cast), batch in zip(self._work, self._batches.of(lives), strict=True):
            torch._foreach_copy_(cast, batch)
            torch._foreach_lerp_(shadows, cast, weight)


@cache
def _noise(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each fraction of a `dtype` step that float32 can tell apart, once, in a fixed shuffle."""
    levels = round(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    order = torch.randperm(levels, generator=torch.Generator().manual_seed(0), device="cpu")
    # Subnormals have finer fractions than these, and would drift down if the draws were not
    # centred. Just under a half, so that elsewhere float32 rounds it away.
    return ((order.float() + 0.49) / levels).to(device)


def _round_stochastically(
    values: Tensor, spacing: Tensor, noise: Tensor, dtype: torch.dtype
) -> None:
    """Move each float32 value to a neighbour in `dtype`, the nearer the likelier. In place."""
    info = torch.finfo(dtype)
    torch.bitwise_and(values.view(torch.int32), 0x7F800000, out=spacing.view(torch.int32))
    # The floor of 2^-100 keeps the spacing of bfloat16 zeros out of float32's subnormals.
    spacing.clamp_(min=max(info.tiny, 2.0**-100), max=2.0**127).mul_(info.eps)
    torch.addcdiv(noise, values, spacing, out=values).floor_().mul_(spacing)


class _Widening:
    """Works on flat copies in float32 or wider, for shadows that need more than a `lerp_`.

    A 16-bit shadow is rounded stochastically, or small moves would be rounded away. A buffer may
    hold infinities, which `lerp_` turns into NaN; there the live value is taken.
    """

    def __init__(self, shadows: Sequence[Tensor], scratch: Scratch, buffers: bool) -> None:
        self._dtype, self._buffers = shadows[0].dtype, buffers
        wide = torch.promote_types(self._dtype, torch.float32)
        self._batches = Batches(shadows, scratch.limit(wide, 4))
        rows = scratch.take(wide, 3, self._batches.largest)
        self._work = [
            (batch, lay_out(rows[0], batch), lay_out(rows[1], batch), rows[:, :size].unbind())
            for batch in self._batches.of(shadows)
            for size in [sum(piece.numel() for piece in batch)]
        ]
        self._noise = None
        if wide != self._dtype:
            cycle = _noise(self._dtype, scratch.device)
            self._period = len(cycle)
            self._noise = cycle.repeat(self._batches.largest // self._period + 2)

    def __call__(self, lives: Sequence[Tensor], weight: float, seed: str) -> None:
        for index, batch in enumerate(self._batches.of(lives)):
            shadows, shadow_views, live_views, (shadow, live, spare) = self._work[index]
            torch._foreach_copy_(shadow_views, shadows)
            torch._foreach_copy_(live_views, batch)
            shadow.lerp_(live, weight)
            if self._buffers:
                torch.where(shadow.isfinite(), shadow, live, out=shadow)
            if self._noise is not None:
                # A random turn of the cycle gives each value an exactly uniform draw, at no cost.
                digest = hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=4).digest()
                turn = int.from_bytes(digest, "little") % self._period
                noise = self._noise[turn : turn + len(shadow)]
                _round_stochastically(shadow, spare, noise, self._dtype)
            torch._foreach_copy_(shadows, shadow_views)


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
        return _Widening(shadows, scratch, buffers)
    if live_dtype == shadows[0].dtype:
        return _Direct(shadows)
    if fused and all(shadow.numel() > 1 and shadow.is_contiguous() for shadow in shadows):
        return _Fused(shadows, live_dtype)
    return _Casting(shadows, scratch)


def _flat_pieces(tensor: Tensor) -> Iterator[Tensor]:
    for piece in pieces(tensor.detach(), 1 << 20):
        if piece.numel():
            flat = piece.reshape(-1).contiguous()
            yield torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def fingerprint(tensor: Tensor) -> int:
    """A hash of the tensor's bits, computed where it lives."""
    total = 0
    for piece in _flat_pieces(tensor):
        kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[piece.itemsize]
        odd = torch.arange(1, 2 * len(piece), 2, device=piece.device)
        total = hash((total, int(odd.mul_(piece.view(kind)).sum())))
    return total


def flaw(tensor: Tensor, dtype: torch.dtype) -> str | None:
    """The worst of "nan", "overflow" (on a cast to `dtype`) and "inf" that the values have."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    found = set()
    for piece in _flat_pieces(tensor):
        wide = piece.float() if piece.itemsize < 2 else piece
        if torch.stack(torch.aminmax(wide)).to(dtype).to(torch.complex128).isfinite().all():
            continue
        if wide.isnan().any():
            return "nan"
        # Masks are often filled with the extreme value, which means what infinity means.
        extreme = wide.abs() >= torch.finfo(piece.dtype).max
        overflows = (wide.to(dtype).isinf() & ~extreme).any()
        found.add("overflow" if overflows else "inf")
    return max(found, default=None)
