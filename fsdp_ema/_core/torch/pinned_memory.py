"""Pinned host memory for offloaded shadows, backups and copies that are being saved.

Torch rounds each pinned allocation up to a power of two, which would nearly double a shadow. So we
make a few allocations of about such sizes, called *slabs*, and cut the tensors from them.
An offloaded update can also move neighbours in a slab with one transfer. Torch keeps a slab that is
freed, and hands it out again for the next slab of its size.
"""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from . import dtensor, overwriting, tensors


def _next_power_of_two(size: int) -> int:
    """Return a positive `size` rounded up to a power of two."""
    return 1 << (size - 1).bit_length()


def _fill_slab(sizes: dict[int, int], room: int) -> list[int]:
    """Return the sorted keys of the `sizes` that fit into `room`, taking the largest first."""
    taken = []
    largest_first = sorted(sizes, key=lambda index: -sizes[index])
    for index in largest_first:
        if sizes[index] <= room:
            taken.append(index)
            room -= sizes[index]
    return sorted(taken)


def pack_slabs(sizes: Sequence[int]) -> list[list[int]]:
    """Divide `sizes` among slabs so that little is lost to rounding. Return each slab's indices.

    The *cost* of a slab is its size after rounding. The loop splits off one well-filled slab after
    another. Before each split, it considers putting all the rest into one last slab, and the
    cheapest of these packings wins.
    """
    remaining = dict(enumerate(sizes))
    filled_slabs: list[list[int]] = []
    filled_cost = 0
    best_packing: list[list[int]] = []
    best_cost = 0
    while remaining:
        last_slab_cost = _next_power_of_two(sum(remaining.values()))
        if not best_packing or filled_cost + last_slab_cost < best_cost:
            best_packing = [*filled_slabs, list(remaining)]
            best_cost = filled_cost + last_slab_cost

        # Split off a slab of half that size, or a larger one if the largest tensor needs it.
        room = max(last_slab_cost // 2, _next_power_of_two(max(remaining.values())))
        slab = _fill_slab(remaining, room)
        filled_slabs.append(slab)
        filled_cost += _next_power_of_two(sum(remaining[index] for index in slab))
        for index in slab:
            del remaining[index]
    return best_packing


def pinned_copies(wanted: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """Return a pinned copy for each `(tensor, dtype)`, in that dtype and sharded as the tensor is.

    Each copy is contiguous, and is filled by the time that this returns.
    """
    indices_by_dtype: dict[torch.dtype, list[int]] = {}
    for index, (_, dtype) in enumerate(wanted):
        indices_by_dtype.setdefault(dtype, []).append(index)
    originals = [tensor for tensor, _ in wanted]
    shards = [dtensor.local(tensor).detach() for tensor in originals]

    copies: dict[int, Tensor] = {}
    transfers = []
    for dtype, indices in indices_by_dtype.items():
        sizes_of_dtype = [shards[index].numel() for index in indices]
        for positions in pack_slabs(sizes_of_dtype):
            slab_indices = [indices[position] for position in positions]
            sizes = [sizes_of_dtype[position] for position in positions]
            # Leave any inference mode, since an inference tensor could not be updated afterwards.
            with torch.inference_mode(False):
                slab = torch.empty(sum(sizes), dtype=dtype, device="cpu", pin_memory=True)
                for index, flat in zip(slab_indices, slab.split(sizes), strict=True):
                    pinned_shard = flat.view(shards[index].shape)
                    transfers.append((pinned_shard, shards[index]))
                    copies[index] = dtensor.wrap(pinned_shard, originals[index])
    overwriting.overwrite_all(transfers)
    return [copies[index] for index in range(len(wanted))]


def _has_values_on_a_device(tensor: Tensor) -> bool:
    shard = dtensor.local(tensor)
    return not shard.is_cpu and shard.numel() > 0


def host_copies(wanted: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """Return a host copy for each `(tensor, dtype)`, in that dtype and sharded as the tensor is.

    A copy is pinned only if its values come from a device.
    """
    should_pin = [_has_values_on_a_device(tensor) for tensor, _ in wanted]
    to_pin = list(compress(wanted, should_pin))
    pinned = iter(pinned_copies(to_pin))
    copies = []
    for (tensor, dtype), is_pinned in zip(wanted, should_pin, strict=True):
        if is_pinned:
            copies.append(next(pinned))
        else:
            host_shard = tensors.host_copy(dtensor.local(tensor), dtype)
            copies.append(dtensor.wrap(host_shard, tensor))
    return copies
