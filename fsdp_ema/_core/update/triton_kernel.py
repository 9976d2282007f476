"""The whole update of a list of tensors as one Triton kernel: cast, average, round, and copy.

Each tensor is cut into *blocks* of `BLOCK` values, and each Triton program takes one block. The
program finds its tensors in the *address table*, which has a `_TableRow` for each shadow. So the
tensors may have any size and alignment. Importing this module needs Triton.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
import triton
import triton.language as tl
import xxhash
from torch import Tensor

from .interface import Move

BLOCK = 4096
_ALIGNMENT = 16  # the bytes in the widest load
# The type as which the kernel sees each dtype. A bfloat16 is the upper half of a float32, and is
# handled as those bits. So in the kernel, `tl.int16` always means bfloat16, and 0x7FC0 is its NaN.
TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.int16}
_dtype_of = attrgetter("dtype")


class _TableRow(NamedTuple):
    """One row of the address table. `update` reads the six columns by their positions."""

    shadow_address: int
    live_address: int
    copy_address: int  # of the teacher's copy, or 0 if there is none
    first_block: int  # the number of the program that takes the tensor's first block
    length: int  # the number of values
    wide_length: int  # the number of values in whole, aligned blocks, which allow wide loads


@triton.jit
def _to_float32(values):
    if values.dtype == tl.int16:
        return (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def _round_to_nearest(values, dtype: tl.constexpr):
    """Return float32 `values` in `dtype`, rounded to the nearest value, with ties to even."""
    if dtype == tl.int16:
        bits = values.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(values != values, 0x7FC0, rounded).to(tl.int16)  # NaN stays NaN
    else:
        return values.to(dtype)


@triton.jit
def _noise(positions, seed):
    """Return 16 uniform bits for each position, from the integer hash that ends MurmurHash3."""
    bits = positions.to(tl.uint32) + seed.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return ((bits ^ (bits >> 16)) >> 16).to(tl.int32)


@triton.jit
def _round_stochastically(values, noise, dtype: tl.constexpr):
    """Return float32 `values` in a 16-bit `dtype`, rounded with 16 bits of `noise` for each.

    The arithmetic is that of `rounding.Rounding`. See [Note: stochastic rounding].
    """
    bits = values.to(tl.int32, bitcast=True)
    if dtype == tl.int16:
        return tl.where(values != values, 0x7FC0, (bits + noise) >> 16).to(tl.int16)
    else:
        # The smallest normal float16 is 2**-14, and its epsilon is 2**-10. It has 13 bits fewer
        # than float32 after the point, so 13 bits of the noise are used.
        power_of_two = (bits & 0x7F800000).to(tl.float32, bitcast=True)
        spacing = tl.minimum(tl.maximum(power_of_two, 2.0**-14), 2.0**127) * 2.0**-10
        fraction = (noise >> 3).to(tl.float32) * 2.0**-13 + 0.49 * 2.0**-13
        return (tl.floor(values / spacing + fraction) * spacing).to(tl.float16)


@triton.jit
def _update_block(
    shadow_ptrs, live_ptrs, copy_ptrs, mask, weight, gain, seed, is_buffer: tl.constexpr
):
    """Update one block of a shadow, and of the teacher's copy unless `copy_ptrs` is None."""
    old = _to_float32(tl.load(shadow_ptrs, mask))
    live = _to_float32(tl.load(live_ptrs, mask))

    # Compute both forms of `torch.lerp`, with its fused multiply-adds, and choose as it does.
    scaled = live * gain
    distance = scaled - old
    from_old = tl.fma(distance, weight, old)
    from_live = tl.fma(distance, weight - 1, scaled)
    new = tl.where(weight < 0.5, from_old, from_live)
    if is_buffer:
        # Take the live value where the result is not finite. Otherwise the infinities of a buffer
        # such as an attention mask would become NaN.
        new = tl.where(tl.abs(new) < float("inf"), new, live)

    dtype: tl.constexpr = shadow_ptrs.dtype.element_ty
    if dtype == tl.float32:
        stored = new
    else:
        positions = tl.program_id(0) * new.shape[0] + tl.arange(0, new.shape[0])
        stored = _round_stochastically(new, _noise(positions, seed), dtype)
    tl.store(shadow_ptrs, stored, mask)
    if copy_ptrs is not None:
        copied = _round_to_nearest(_to_float32(stored), copy_ptrs.dtype.element_ty)
        tl.store(copy_ptrs, copied, mask)


@triton.jit
def _block_ptrs(address, start, dtype: tl.constexpr, block: tl.constexpr, aligned: tl.constexpr):
    """Return pointers to `block` values of the tensor at `address`, from the value `start` on."""
    first = address.to(tl.pointer_type(dtype)) + start
    if aligned:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, block)


@triton.jit(do_not_specialize=["seed"])
def update(
    table,
    row_of_block,
    weight,
    gain,
    seed,
    shadow_type: tl.constexpr,
    live_type: tl.constexpr,
    copy_type: tl.constexpr,
    is_buffer: tl.constexpr,
    block: tl.constexpr,
):
    """Update this program's block. This is the function that is launched.

    `table` is the address table, and `row_of_block` has the number of each block's row in it.
    `copy_type` is None if no teacher is written.
    """
    row = table + 6 * tl.load(row_of_block + tl.program_id(0))
    shadow = tl.load(row)
    live = tl.load(row + 1)
    copy = tl.load(row + 2)
    start = (tl.program_id(0) - tl.load(row + 3)) * block  # this block's offset in its tensor
    length = tl.load(row + 4)
    wide_length = tl.load(row + 5)

    # Only a whole, aligned block can have loads of 128 bits. So this loop is unrolled into two
    # versions of the code: one for those wide blocks, and one with a mask for all other blocks.
    # Each program runs one of the two.
    for wide in tl.static_range(2):
        if (start < wide_length) == wide:
            _update_block(
                _block_ptrs(shadow, start, shadow_type, block, wide),
                _block_ptrs(live, start, live_type, block, wide),
                None if copy_type is None else _block_ptrs(copy, start, copy_type, block, wide),
                None if wide else start + tl.arange(0, block) < length,
                weight,
                gain,
                seed,
                is_buffer,
            )


def _table_row(shadow: Tensor, live: Tensor, copy: Tensor | None, first_block: int) -> _TableRow:
    """Return the address table's row for one shadow. `copy` is None if no teacher is written."""
    addresses = (shadow.data_ptr(), live.data_ptr(), 0 if copy is None else copy.data_ptr())
    length = shadow.numel()
    is_aligned = all(address % _ALIGNMENT == 0 for address in addresses)
    wide_length = length - length % BLOCK if is_aligned else 0
    return _TableRow(*addresses, first_block, length, wide_length)


def _upload(host_tensor: Tensor, device: torch.device) -> Tensor:
    """Return `host_tensor` on a CUDA `device`, with no host wait. Else return it as it is."""
    if device.type != "cuda":
        return host_tensor
    return host_tensor.pin_memory().to(device, non_blocking=True)


class TritonKernel:
    """A `Kernel` that updates all of its shadows with one launch of `update`.

    The kernel stores the addresses of the given tensors, so it serves only for these very tensors.
    `still_fits` tells whether it may be used again.

    Args:
        shadows: The shards to update, which all have one dtype.
        lives: Their live shards.
        copies: For each shadow, the teacher's shard that gets the new average too. Or empty.
        is_buffer: Whether the live tensors are buffers, which may hold infinities.
    """

    def __init__(
        self,
        shadows: Sequence[Tensor],
        lives: Sequence[Tensor],
        copies: Sequence[Tensor],
        is_buffer: bool,
    ) -> None:
        self._written = [*shadows, *copies]
        self._expected_signature = self._signature(lives)

        rows = []
        block_counts = []
        total_blocks = 0
        for index, (shadow, live) in enumerate(zip(shadows, lives, strict=True)):
            copy = copies[index] if copies else None
            rows.append(_table_row(shadow, live, copy, first_block=total_blocks))
            block_count = triton.cdiv(shadow.numel(), BLOCK)
            block_counts.append(block_count)
            total_blocks += block_count

        with torch.device("cpu"):
            table = torch.tensor(rows)
            row_of_block = torch.repeat_interleave(torch.tensor(block_counts)).int()
        self._device = shadows[0].device
        self._table = _upload(table, self._device)
        self._row_of_block = _upload(row_of_block, self._device)

        # The `tl.constexpr` arguments of `update`, in their order.
        shadow_type = TYPES[shadows[0].dtype]
        live_type = TYPES[lives[0].dtype]
        copy_type = TYPES[copies[0].dtype] if copies else None
        self._constants = (shadow_type, live_type, copy_type, is_buffer, BLOCK)
        self._launch = update[(total_blocks,)]

    def _signature(self, lives: Sequence[Tensor]) -> tuple[object, ...]:
        """Return the facts that the address table relies on, except for the live addresses.

        The plan's `Watch` compares the live addresses. That is not enough, because a GPU's
        allocator hands a freed address out again at once. So a live tensor with another dtype or
        other strides may stand at the old address. The written tensors stay the same objects, but
        their addresses change if their storage is resized.
        """
        written_addresses = list(map(Tensor.data_ptr, self._written))
        live_dtypes = list(map(_dtype_of, lives))
        live_strides = list(map(Tensor.stride, lives))
        return written_addresses, live_dtypes, live_strides

    def still_fits(self, lives: Sequence[Tensor]) -> bool:
        """Return whether the address table is still right, given unchanged live addresses."""
        return self._signature(lives) == self._expected_signature

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        # `lives` is not read here. The kernel finds the live shards through its address table.
        seed = xxhash.xxh32_intdigest(move.seed.encode()) >> 1
        # For a negative index, `torch.cuda.device` does nothing.
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            self._launch(
                self._table,
                self._row_of_block,
                float(move.weight),
                float(move.gain),
                seed,
                *self._constants,
                num_warps=8,
                # Without the compiler's own fusing, the roundings are where torch has them.
                enable_fp_fusion=False,
            )
        # Count the write, as torch's own operations do, so that autograd refuses a backward pass
        # that needs the old values.
        torch.autograd.graph.increment_version(self._written)
