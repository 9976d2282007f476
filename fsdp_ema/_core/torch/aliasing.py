"""Which tensors share their memory.

Python's `is` cannot tell: `detach()`, `.data` and `load_state_dict(assign=True)` all make new
tensor objects over old memory. So tensors are compared by their storage and by the part of the
storage that they cover. A DTensor stands for this rank's shard.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from . import dtensor

Label = TypeVar("Label")


class MemoryView(NamedTuple):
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


def view_of(value: object) -> MemoryView | None:
    """None for what has no plain memory: other objects, and sparse, lazy or quantized tensors."""
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    shard = dtensor.local(value)
    if shard.layout != torch.strided or dtensor.is_quantized(shard):
        return None
    storage = StorageWeakRef(shard.untyped_storage())
    return MemoryView(
        storage, int(shard.storage_offset()), shard.shape, shard.stride(), shard.dtype
    )


def key_of(value: object) -> MemoryView | int:
    """A dictionary key that two values share if they are the same values in the same memory."""
    return view_of(value) or id(value)


def is_same(first: object, second: object) -> bool:
    return key_of(first) == key_of(second)


class _Region(NamedTuple):
    start: int
    number: int  # the position of the label, which also keeps `view` from being compared
    view: MemoryView


class MemoryIndex(Generic[Label]):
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
