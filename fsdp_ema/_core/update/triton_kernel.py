"""The whole update of a list of tensors as one Triton kernel: cast, average, round, and copy.

Each program takes one block of one tensor. It finds its tensor in a table of addresses, so the
tensors may have any size and alignment. Importing this module needs Triton.
"""

from collections.abc import Sequence
from operator import attrgetter

import torch
import triton
import triton.language as tl
import xxhash
from torch import Tensor

from .interface import Move

BLOCK = 4096
_ALIGNMENT = 16  # bytes in the widest load
# A bfloat16 is the upper half of a float32, and is handled as those bits.
TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.int16}
_dtype_of = attrgetter("dtype")


@triton.jit
def _widened(values):
    if values.dtype == tl.int16:
        return (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def _to_nearest(values, dtype: tl.constexpr):
    if dtype == tl.int16:
        bits = values.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(values != values, 0x7FC0, rounded).to(tl.int16)
    else:
        return values.to(dtype)


@triton.jit
def _noise(positions, seed):
    """16 uniform bits for each position: the integer hash that ends MurmurHash3."""
    bits = positions.to(tl.uint32) + seed.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return ((bits ^ (bits >> 16)) >> 16).to(tl.int32)


@triton.jit
def _stochastically(values, noise, dtype: tl.constexpr):
    """As `rounding.Rounding` does it."""
    bits = values.to(tl.int32, bitcast=True)
    if dtype == tl.int16:
        return tl.where(values != values, 0x7FC0, (bits + noise) >> 16).to(tl.int16)
    else:
        power_of_two = (bits & 0x7F800000).to(tl.float32, bitcast=True)
        spacing = tl.minimum(tl.maximum(power_of_two, 2.0**-14), 2.0**127) * 2.0**-10
        fraction = (noise >> 3).to(tl.float32) * 2.0**-13 + 0.49 * 2.0**-13
        return (tl.floor(values / spacing + fraction) * spacing).to(tl.float16)


@triton.jit
def _update_block(shadow_at, live_at, copy_at, mask, weight, gain, seed, is_buffer: tl.constexpr):
    old, live = _widened(tl.load(shadow_at, mask)), _widened(tl.load(live_at, mask))
    # These are the two forms of torch.lerp, with its fused multiply-adds.
    scaled = live * gain
    distance = scaled - old
    from_old, from_live = tl.fma(distance, weight, old), tl.fma(distance, weight - 1, scaled)
    new = tl.where(weight < 0.5, from_old, from_live)
    if is_buffer:  # a mask's infinities would become NaN
        new = tl.where(tl.abs(new) < float("inf"), new, live)
    dtype: tl.constexpr = shadow_at.dtype.element_ty
    if dtype == tl.float32:
        stored = new
    else:
        positions = tl.program_id(0) * new.shape[0] + tl.arange(0, new.shape[0])
        stored = _stochastically(new, _noise(positions, seed), dtype)
    tl.store(shadow_at, stored, mask)
    if copy_at is not None:
        tl.store(copy_at, _to_nearest(_widened(stored), copy_at.dtype.element_ty), mask)


@triton.jit
def _block_of(address, start, dtype: tl.constexpr, block: tl.constexpr, aligned: tl.constexpr):
    first = address.to(tl.pointer_type(dtype)) + start
    if aligned:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, block)


@triton.jit(do_not_specialize=["seed"])
def update(
    table,
    owners,
    weight,
    gain,
    seed,
    shadow_type: tl.constexpr,
    live_type: tl.constexpr,
    copy_type: tl.constexpr,
    is_buffer: tl.constexpr,
    block: tl.constexpr,
):
    """`owners` has each block's row of `table`. For the columns, see `TritonKernel`."""
    row = table + 6 * tl.load(owners + tl.program_id(0))
    shadow, live, copy = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    start = (tl.program_id(0) - tl.load(row + 3)) * block
    length, wide_length = tl.load(row + 4), tl.load(row + 5)
    # Only a whole, aligned block can have loads of 128 bits. So the code is there once for those,
    # and once for the rest.
    for wide in tl.static_range(2):
        if (start < wide_length) == wide:
            _update_block(
                _block_of(shadow, start, shadow_type, block, wide),
                _block_of(live, start, live_type, block, wide),
                None if copy_type is None else _block_of(copy, start, copy_type, block, wide),
                None if wide else start + tl.arange(0, block) < length,
                weight,
                gain,
                seed,
                is_buffer,
            )


class TritonKernel:
    """A kernel for these very tensors. `copies`, if any, get the new average too."""

    def __init__(
        self,
        shadows: Sequence[Tensor],
        lives: Sequence[Tensor],
        copies: Sequence[Tensor],
        is_buffer: bool,
    ) -> None:
        self._written = [*shadows, *copies]
        self._known = self._signature(lives)
        rows, counts = [], []
        first_block = 0
        for index, (shadow, live) in enumerate(zip(shadows, lives, strict=True)):
            addresses = (
                shadow.data_ptr(),
                live.data_ptr(),
                copies[index].data_ptr() if copies else 0,
            )
            length = shadow.numel()
            is_aligned = not any(address % _ALIGNMENT for address in addresses)
            wide_length = length - length % BLOCK if is_aligned else 0
            rows.append((*addresses, first_block, length, wide_length))
            counts.append(triton.cdiv(length, BLOCK))
            first_block += counts[-1]
        with torch.device("cpu"):
            table, owners = torch.tensor(rows), torch.repeat_interleave(torch.tensor(counts))
        self._device = device = shadows[0].device
        self._tables = [
            each.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else each
            for each in (table, owners.int())
        ]
        copy_type = TYPES[copies[0].dtype] if copies else None
        self._constants = (
            TYPES[shadows[0].dtype],
            TYPES[lives[0].dtype],
            copy_type,
            is_buffer,
            BLOCK,
        )
        self._launch = update[(first_block,)]

    def _signature(self, lives: Sequence[Tensor]) -> tuple[object, ...]:
        """What the table relies on, beyond the live addresses, which the plan's watch compares.

        A GPU's allocator hands a freed address out again at once, so a live tensor of another dtype
        or order may stand at the old address. And a storage that is resized moves under its tensor.
        """
        addresses = list(map(Tensor.data_ptr, self._written))
        return addresses, list(map(_dtype_of, lives)), list(map(Tensor.stride, lives))

    def still_fits(self, lives: Sequence[Tensor]) -> bool:
        return self._signature(lives) == self._known

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        seed = xxhash.xxh32_intdigest(move.seed.encode()) >> 1
        numbers = float(move.weight), float(move.gain), seed
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            # With no fusing of its own, the compiler leaves the roundings where torch has them.
            self._launch(
                *self._tables, *numbers, *self._constants, num_warps=8, enable_fp_fusion=False
            )
        # As torch's own operations do, so that autograd refuses a pass that needs the old values.
        torch.autograd.graph.increment_version(self._written)
