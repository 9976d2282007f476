"""Pinned host memory for offloaded shadows, backups and copies that are being saved.

Torch rounds each pinned allocation up to a power of two, which would nearly double a shadow. So
the tensors are cut from a few slabs of such sizes. Neighbours in a slab also cross the bus as
one. Torch keeps a slab that is freed, and hands it out again for the next of its size.
"""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from . import dtensor, overwriting, tensors


def _rounded_up(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _fill(sizes: dict[int, int], room: int) -> list[int]:
    """The keys of the sizes that go into a slab, largest first as long as they fit."""
    taken = []
    for index in sorted(sizes, key=lambda index: -sizes[index]):
        if sizes[index] <= room:
            taken.append(index)
            room -= sizes[index]
    return sorted(taken)


def pack_slabs(sizes: Sequence[int]) -> list[list[int]]:
    """The indices of the `sizes` in each slab, so that little is lost to rounding."""
    slabs: list[list[int]] = []
    best: list[list[int]] = []
    left, least, spent = dict(enumerate(sizes)), 0, 0
    while left:
        # Either one slab takes all the rest, or a full one of half its size is split off.
        total = _rounded_up(sum(left.values()))
        if not best or spent + total < least:
            best, least = [*slabs, list(left)], spent + total
        slabs.append(_fill(left, max(total // 2, _rounded_up(max(left.values())))))
        spent += _rounded_up(sum(left.pop(index) for index in slabs[-1]))
    return best


def pinned_copies(wanted: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """A pinned copy of each tensor in the dtype beside it, sharded as the tensor is."""
    made: dict[int, Tensor] = {}
    transfers = []
    for dtype in dict.fromkeys(dtype for _, dtype in wanted):
        indices = [index for index, (_, own) in enumerate(wanted) if own == dtype]
        shards = [dtensor.local(wanted[index][0]).detach() for index in indices]
        for slab in pack_slabs([shard.numel() for shard in shards]):
            sizes = [shards[at].numel() for at in slab]
            with torch.inference_mode(False):
                memory = torch.empty(sum(sizes), dtype=dtype, device="cpu", pin_memory=True)
                for at, part in zip(slab, memory.split(sizes), strict=True):
                    copy = part.view(shards[at].shape)
                    transfers.append((copy, shards[at]))
                    made[indices[at]] = dtensor.wrap(copy, wanted[indices[at]][0])
    overwriting.overwrite_all(transfers)
    return [made[index] for index in range(len(wanted))]


def host_copies(wanted: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """As `pinned_copies`, but only what comes from a device is pinned."""
    is_pinned = [
        not dtensor.local(tensor).is_cpu and dtensor.local(tensor).numel() > 0
        for tensor, _ in wanted
    ]
    from_device = iter(pinned_copies(list(compress(wanted, is_pinned))))
    return [
        next(from_device)
        if pins
        else dtensor.wrap(tensors.host_copy(dtensor.local(each), dtype), each)
        for (each, dtype), pins in zip(wanted, is_pinned, strict=True)
    ]
