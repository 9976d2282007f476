"""Cutting tensors into batches of bounded size, and packing what each rank sends of a batch.

[Note: batches]
A *slice* is a chunk of a whole tensor that is one run of bytes in row-major order. A *batch* is a
list of slices that travel together. A rank's *message* for a batch is the values that the rank
contributes to those slices, packed into one buffer.

A large tensor is cut into several slices, and small tensors share a batch. Every rank computes the
same batches from the tensors' specs. The sender and the receiver of a message both know which
chunks the sender holds, so both compute the same layout for it. Thus only values travel, with no
names, shapes or offsets.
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

# The size of an export's batches. A stream has its own sizes, in `all_gather.py`.
BATCH_BYTES = 8 << 20
# Each chunk in a message starts at a multiple of this many bytes, the size of the widest dtype.
_ALIGNMENT = 16

# This rank's values, by key and then by chunk.
LocalChunks = Mapping[str, Mapping[Chunk, Tensor]]


class Slice(NamedTuple):
    """A chunk of a tensor that is one run of bytes in row-major order."""

    key: str
    chunk: Chunk
    dtype: torch.dtype  # the dtype to write, in which the values also travel

    @property
    def nbytes(self) -> int:
        return self.chunk.numel * self.dtype.itemsize


class Fragment(NamedTuple):
    """The overlap of a slice with one chunk that a rank holds, and the values in that overlap."""

    chunk: Chunk
    values: Tensor


Batch = list[Slice]
# One list for each slice of a batch, with the fragments that make up the slice.
BatchFragments = list[list[Fragment]]


def _row_major_chunks(shape: Sequence[int], max_values: int) -> Iterator[Chunk]:
    """Yield chunks of at most `max_values` values that cover a tensor in row-major order."""
    if prod(shape) == 0:
        return
    if prod(shape) <= max_values:
        yield Chunk.whole(shape)
        return

    # Find the first dimension of which one index, a "row", fits into a chunk. A chunk has a range
    # of those rows, and a single index of each dimension before that one.
    dim = 0
    while prod(shape[dim + 1 :]) > max_values:
        dim += 1
    row_shape = tuple(shape[dim + 1 :])
    rows_per_chunk = max_values // prod(row_shape)

    outer_ranges = [range(size) for size in shape[:dim]]
    for outer_index in product(*outer_ranges):
        for first_row in range(0, shape[dim], rows_per_chunk):
            rows = min(rows_per_chunk, shape[dim] - first_row)
            offsets = (*outer_index, first_row) + (0,) * len(row_shape)
            sizes = (1,) * dim + (rows, *row_shape)
            yield Chunk(offsets, sizes)


def _padded(nbytes: int) -> int:
    """Round `nbytes` up to a multiple of the alignment."""
    return nbytes + -nbytes % _ALIGNMENT


def cut_into_batches(
    specs: Mapping[str, Spec], keys: Sequence[str], limit: int, longest_slice: int
) -> list[Batch]:
    """Cut the tensors of `keys` into slices, and group the slices into batches, in order.

    Args:
        limit: The most bytes in a batch. A slice that is longer is a batch by itself.
        longest_slice: The most bytes in a slice.
    """
    batches: list[Batch] = []
    free_bytes = 0  # in the last batch
    for key in keys:
        _, shape, dtype = specs[key]
        assert dtype
        max_values = max(longest_slice // dtype.itemsize, 1)
        for chunk in _row_major_chunks(shape, max_values):
            tensor_slice = Slice(key, chunk, dtype)
            if tensor_slice.nbytes > free_bytes:
                batches.append([])
                free_bytes = limit
            batches[-1].append(tensor_slice)
            free_bytes -= _padded(tensor_slice.nbytes)
    return batches


def buffer_size(batches: Sequence[Batch], senders: Sequence[Mapping[str, Sized]]) -> int:
    """Return a number of bytes that holds the messages of all `senders` for any one batch.

    `senders` has, for each sending rank, the chunks that the rank holds of each key.
    """
    chunk_counts: Counter[str] = Counter()
    for sender_chunks in senders:
        chunk_counts.update({key: len(chunks) for key, chunks in sender_chunks.items()})

    largest = 0
    for batch in batches:
        size = 0
        for tensor_slice in batch:
            most_padding = _ALIGNMENT * chunk_counts[tensor_slice.key]  # each chunk is padded
            size += tensor_slice.nbytes + most_padding
        largest = max(largest, size)
    return largest + _ALIGNMENT


def view_in_buffer(buffer: Tensor, start: int, chunk: Chunk, dtype: torch.dtype) -> Tensor:
    """Return the bytes of `buffer` from `start` on, viewed as a tensor of the chunk's shape."""
    end = start + chunk.numel * dtype.itemsize
    return buffer[start:end].view(dtype).view(chunk.sizes)


class _MessagePart(NamedTuple):
    """One fragment of a message: the chunk that it is cut from, and its place in the buffer."""

    slice_index: int  # which slice of the batch the fragment belongs to
    held_chunk: Chunk  # the sender's chunk that the fragment is cut from
    chunk: Chunk  # the fragment's own place in the whole tensor
    start: int  # the offset of the fragment's bytes in the message


class Message:
    """The layout of what one rank sends of a batch. See [Note: batches].

    `sender_chunks` has the chunks that the sending rank holds, by key.
    """

    def __init__(self, batch: Batch, sender_chunks: Mapping[str, Iterable[Chunk]]) -> None:
        self._batch = batch
        self._parts: list[_MessagePart] = []
        self.nbytes = 0
        for slice_index, (key, slice_chunk, dtype) in enumerate(batch):
            for held_chunk in sender_chunks.get(key, ()):
                if overlap := held_chunk.overlap(slice_chunk):
                    self._parts.append(_MessagePart(slice_index, held_chunk, overlap, self.nbytes))
                    self.nbytes += _padded(overlap.numel * dtype.itemsize)

    def pack(self, local_chunks: LocalChunks, buffer: Tensor) -> None:
        """Copy this rank's fragments into `buffer`, cast to the dtypes of their slices."""
        originals = []
        for slice_index, held_chunk, chunk, start in self._parts:
            key, _, dtype = self._batch[slice_index]
            original = chunk.view_in(local_chunks[key][held_chunk], held_chunk)
            originals.append(original)
            destination = view_in_buffer(buffer, start, chunk, dtype)
            tensors.bounded_copy(destination, original, non_blocking=True)
        overwriting.wait_for_transfers([buffer, *originals])

    def add_packed_fragments(self, fragments: BatchFragments, buffer: Tensor) -> None:
        """Add the message's fragments to `fragments`, as views of the packed `buffer`."""
        for slice_index, _, chunk, start in self._parts:
            values = view_in_buffer(buffer, start, chunk, self._batch[slice_index].dtype)
            fragments[slice_index].append(Fragment(chunk, values))

    def add_local_fragments(self, fragments: BatchFragments, local_chunks: LocalChunks) -> None:
        """Add this rank's fragments to `fragments`, as views of its shards with no cast."""
        for slice_index, held_chunk, chunk, _ in self._parts:
            held_values = local_chunks[self._batch[slice_index].key][held_chunk]
            fragments[slice_index].append(Fragment(chunk, chunk.view_in(held_values, held_chunk)))


def require_complete(key: str, expected_values: int, chunks: Iterable[Chunk]) -> None:
    """Raise unless `chunks` together have exactly the expected number of values."""
    if sum(chunk.numel for chunk in chunks) != expected_values:
        raise EMAError(
            f"The ranks of this call do not hold each value of {key} exactly once. Make the call "
            "on all ranks of its mesh, and shard it the same way on all."
        )
