"""Cutting tensors into batches of bounded size, and what each rank sends of a batch.

Every rank works out the same batches, and sender and receiver work out the same message, so only
values travel. Large tensors are cut, and small ones travel together.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.torch import overwriting, tensors
from .._core.torch.chunking import Chunk
from ..errors import EMAError
from .source import Spec

BATCH_BYTES = 8 << 20  # of an export
_ALIGNMENT = 16  # the widest dtype's

# The chunks that this rank sends, with their values, by key.
Own = Mapping[str, Mapping[Chunk, Tensor]]


class Slice(NamedTuple):
    """A chunk of a tensor that is one run of bytes in row-major order."""

    key: str
    chunk: Chunk
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.chunk.numel * self.dtype.itemsize


Batch = list[Slice]
# For each slice of a batch: the chunks that make it up, with their values.
BatchChunks = list[list[tuple[Chunk, Tensor]]]


def _runs(shape: Sequence[int], limit: int) -> Iterator[Chunk]:
    """Chunks of at most `limit` values that cover a tensor in row-major order."""
    if prod(shape) == 0:
        return
    if prod(shape) <= limit:
        yield Chunk.whole(shape)
        return
    # The first dimension of which one index fits is cut into ranges, and those before it into ones.
    dim = next(dim for dim in range(len(shape)) if prod(shape[dim + 1 :]) <= limit)
    inner = tuple(shape[dim + 1 :])
    rows = limit // prod(inner)
    for outer in product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], rows):
            offsets = (*outer, start) + (0,) * len(inner)
            sizes = (1,) * dim + (min(rows, shape[dim] - start), *inner)
            yield Chunk(offsets, sizes)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def cut_into_batches(
    specs: Mapping[str, Spec], keys: Sequence[str], limit: int, longest_slice: int
) -> list[Batch]:
    """Batches of `limit` bytes. A longer slice is a batch by itself."""
    batches: list[Batch] = []
    room = 0
    for key in keys:
        _, shape, dtype = specs[key]
        assert dtype
        for chunk in _runs(shape, max(longest_slice // dtype.itemsize, 1)):
            part = Slice(key, chunk, dtype)
            if part.nbytes > room:
                batches.append([])
                room = limit
            batches[-1].append(part)
            room -= _padded(part.nbytes)
    return batches


def buffer_size(batches: Sequence[Batch], senders: Sequence[Mapping[str, Sized]]) -> int:
    """Bytes that hold all the messages of these `senders` for any one batch."""
    chunk_counts: Counter[str] = Counter()
    for held in senders:
        chunk_counts.update({key: len(chunks) for key, chunks in held.items()})
    largest = 0
    for batch in batches:
        # Each chunk in a message is padded.
        size = sum(part.nbytes + _ALIGNMENT * chunk_counts[part.key] for part in batch)
        largest = max(largest, size)
    return largest + _ALIGNMENT


def view_in_buffer(buffer: Tensor, start: int, chunk: Chunk, dtype: torch.dtype) -> Tensor:
    return buffer[start : start + chunk.numel * dtype.itemsize].view(dtype).view(chunk.sizes)


class _Part(NamedTuple):
    position: int  # of its slice in the batch
    shard: Chunk  # the sender's chunk, of which it is a part
    chunk: Chunk
    start: int  # of its bytes in the message


class Message:
    """What the rank that has `held` sends of a batch."""

    def __init__(self, batch: Batch, held: Mapping[str, Iterable[Chunk]]) -> None:
        self._batch = batch
        self._parts: list[_Part] = []
        self.size = 0
        for position, (key, wanted, dtype) in enumerate(batch):
            for shard in held.get(key, ()):
                if chunk := shard.overlap(wanted):
                    self._parts.append(_Part(position, shard, chunk, self.size))
                    self.size += _padded(chunk.numel * dtype.itemsize)

    def pack(self, own: Own, buffer: Tensor) -> None:
        sources = []
        for position, shard, chunk, start in self._parts:
            key, _, dtype = self._batch[position]
            sources.append(chunk.cut(own[key][shard], shard))
            place = view_in_buffer(buffer, start, chunk, dtype)
            tensors.bounded_copy(place, sources[-1], non_blocking=True)
        overwriting.wait_for_transfers([buffer, *sources])

    def add_received(self, segments: BatchChunks, buffer: Tensor) -> None:
        for position, _, chunk, start in self._parts:
            segments[position].append(
                (chunk, view_in_buffer(buffer, start, chunk, self._batch[position].dtype))
            )

    def add_own(self, segments: BatchChunks, own: Own) -> None:
        """This rank's parts, straight from its shards."""
        for position, shard, chunk, _ in self._parts:
            values = own[self._batch[position].key][shard]
            segments[position].append((chunk, chunk.cut(values, shard)))


def require_complete(key: str, wanted: int, chunks: Iterable[Chunk]) -> None:
    if sum(chunk.numel for chunk in chunks) != wanted:
        raise EMAError(
            f"The ranks of this call do not hold each value of {key} exactly once. Make the call "
            "on all ranks of its mesh, and shard it the same way on all."
        )
