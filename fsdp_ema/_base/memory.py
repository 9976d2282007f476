"""The memory under tensors: which of them share it, and pinned memory on the host."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from . import sharding, tensors

# The one answer to "is this the same memory?".
#
# Python's `is` cannot give it: `detach()`, `.data` and `load_state_dict(assign=True)` all make new
# tensor objects over old memory. So tensors are compared by their storage and by the part of the
# storage that they cover. A DTensor stands for this rank's shard.


Label = TypeVar("Label")


class View(NamedTuple):
    """Which values of which storage a tensor shows. Equal views are the same values.

    A view does not keep the memory alive, and never equals that of a later tensor which happens to
    get the same address.
    """

    storage: StorageWeakRef
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def start(self) -> int:
        """The first byte, counted from the start of the storage."""
        return self.offset * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The byte after the last value."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return self.start + (0 if 0 in self.shape else (last + 1) * self.dtype.itemsize)


def view_of(value: object) -> View | None:
    """None for what has no plain memory: other objects, and sparse, lazy or quantized tensors."""
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    shard = sharding.local(value)
    if shard.layout != torch.strided or sharding.is_encoded(shard):
        return None
    storage = StorageWeakRef(shard.untyped_storage())
    return View(storage, int(shard.storage_offset()), shard.shape, shard.stride(), shard.dtype)


def key_of(value: object) -> View | int:
    """A dictionary key that two values share if they are the same values in the same memory."""
    return view_of(value) or id(value)


def is_same(first: object, second: object) -> bool:
    return key_of(first) == key_of(second)


class _Region(NamedTuple):
    start: int
    number: int  # the position of the label, which also keeps `view` from being compared
    view: View


class Register(Generic[Label]):
    """Tensors with a label each, for finding those that another tensor overlaps."""

    def __init__(self) -> None:
        self._labels: list[Label] = []
        self._regions: dict[StorageWeakRef, list[_Region]] = defaultdict(list)
        self._longest: dict[StorageWeakRef, int] = defaultdict(int)
        self._by_identity: dict[int, tuple[object, list[Label]]] = {}

    def add(self, value: object, label: Label) -> None:
        view = view_of(value)
        if view is None:
            self._by_identity.setdefault(id(value), (value, []))[1].append(label)
            return
        insort(self._regions[view.storage], _Region(view.start, len(self._labels), view))
        self._labels.append(label)
        self._longest[view.storage] = max(self._longest[view.storage], view.end - view.start)

    def overlapping(self, value: object) -> list[Label]:
        """The labels of the tensors whose bytes, with any gaps, meet those of `value`."""
        view = view_of(value)
        if view is None:
            return self._by_identity.get(id(value), (None, []))[1]
        # All of a model's parameters may be cut from one flat buffer, so only neighbours are tried.
        regions = self._regions.get(view.storage, [])
        first = bisect_left(regions, (view.start - self._longest[view.storage],))
        last = bisect_left(regions, (view.end + 1,))
        return [
            self._labels[number]
            for start, number, other in regions[first:last]
            if other == view or max(start, view.start) < min(other.end, view.end)
        ]


# Pinned host memory for offloaded shadows, backups and copies that are being saved.
#
# Torch rounds each pinned allocation up to a power of two, which would nearly double a shadow. So
# the tensors are cut from a few slabs of such sizes. Neighbours in a slab also cross the bus as
# one. Torch keeps a slab that is freed, and hands it out again for the next of its size.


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
        shards = [sharding.local(wanted[index][0]).detach() for index in indices]
        for slab in pack_slabs([shard.numel() for shard in shards]):
            sizes = [shards[at].numel() for at in slab]
            with torch.inference_mode(False):
                memory = torch.empty(sum(sizes), dtype=dtype, device="cpu", pin_memory=True)
                for at, part in zip(slab, memory.split(sizes), strict=True):
                    copy = part.view(shards[at].shape)
                    transfers.append((copy, shards[at]))
                    made[indices[at]] = sharding.wrap(copy, wanted[indices[at]][0])
    tensors.overwrite_all(transfers)
    return [made[index] for index in range(len(wanted))]


def host_copies(wanted: Sequence[tuple[Tensor, torch.dtype]]) -> list[Tensor]:
    """As `copies`, but only what comes from a device is pinned."""
    is_pinned = [
        not sharding.local(tensor).is_cpu and sharding.local(tensor).numel() > 0
        for tensor, _ in wanted
    ]
    from_device = iter(pinned_copies(list(compress(wanted, is_pinned))))
    return [
        next(from_device)
        if pins
        else sharding.wrap(tensors.host_copy(sharding.local(each), dtype), each)
        for (each, dtype), pins in zip(wanted, is_pinned, strict=True)
    ]
