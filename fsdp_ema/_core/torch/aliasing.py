"""Finding out which tensors share their memory.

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
    """The part of a storage that a tensor shows. Tensors with equal views are the same values.

    A view does not keep the memory alive. It never equals the view of a later tensor that happens
    to get the same address.
    """

    storage: StorageWeakRef
    offset: int  # in elements, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def start(self) -> int:
        """The position of the first byte, counted from the start of the storage."""
        return self.offset * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The position of the byte after the last value."""
        if 0 in self.shape:
            return self.start
        last_element = 0
        for size, stride in zip(self.shape, self.strides, strict=True):
            last_element += (size - 1) * stride
        return self.start + (last_element + 1) * self.dtype.itemsize


def view_of(value: object) -> MemoryView | None:
    """Return the memory that `value` shows, or None if it has no plain memory.

    Sparse, lazy and quantized tensors have no plain memory, nor has a value that is not a tensor.
    """
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return None
    shard = dtensor.local(value)
    if shard.layout != torch.strided or dtensor.is_quantized(shard):
        return None
    storage = StorageWeakRef(shard.untyped_storage())
    offset = int(shard.storage_offset())
    return MemoryView(storage, offset, shard.shape, shard.stride(), shard.dtype)


def key_of(value: object) -> MemoryView | int:
    """Return a dictionary key that tensors share if they are the same values in the same memory.

    A value with no plain memory is keyed by its identity.
    """
    view = view_of(value)
    return id(value) if view is None else view


def is_same(first: object, second: object) -> bool:
    """Return whether the two are one object, or show the same values in the same memory."""
    return key_of(first) == key_of(second)


class _Region(NamedTuple):
    """One tensor in a `MemoryIndex`. Regions sort by their first byte."""

    start: int
    label_index: int  # unique, so that sorting never goes on to compare `view`
    view: MemoryView


class MemoryIndex(Generic[Label]):
    """A collection of labelled tensors, for finding the ones that another tensor overlaps."""

    def __init__(self) -> None:
        self._labels: list[Label] = []
        # For each storage: its regions in sorted order, and the length in bytes of the longest.
        self._regions: dict[StorageWeakRef, list[_Region]] = defaultdict(list)
        self._longest: dict[StorageWeakRef, int] = defaultdict(int)
        # Values with no plain memory, and their labels. Holding a value keeps its id from reuse.
        self._by_identity: dict[int, tuple[object, list[Label]]] = {}

    def add(self, value: object, label: Label) -> None:
        """Index `value` by its memory, or by its identity if it has no plain memory."""
        view = view_of(value)
        if view is None:
            _, labels = self._by_identity.setdefault(id(value), (value, []))
            labels.append(label)
            return
        region = _Region(view.start, len(self._labels), view)
        insort(self._regions[view.storage], region)
        self._labels.append(label)
        self._longest[view.storage] = max(self._longest[view.storage], view.end - view.start)

    def overlapping(self, value: object) -> list[Label]:
        """Return the labels of the tensors whose memory overlaps the memory of `value`.

        A tensor's memory runs from its first byte to its last, including any gaps that its strides
        leave. A value with no plain memory overlaps only itself.
        """
        view = view_of(value)
        if view is None:
            _, labels = self._by_identity.get(id(value), (None, []))
            return labels

        # All of a model's parameters may be cut from one flat buffer. So try only the regions that
        # start near enough to reach `value`.
        regions = self._regions.get(view.storage, [])
        earliest_start = view.start - self._longest[view.storage]
        first = bisect_left(regions, (earliest_start,))
        last = bisect_left(regions, (view.end + 1,))
        found = []
        for region in regions[first:last]:
            # Equal views of an empty tensor share no byte, and still count.
            if region.view == view or _share_a_byte(region.view, view):
                found.append(self._labels[region.label_index])
        return found


def _share_a_byte(first: MemoryView, second: MemoryView) -> bool:
    """Return whether the byte ranges of two views of one storage intersect."""
    return max(first.start, second.start) < min(first.end, second.end)
