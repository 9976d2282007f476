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

from .._base.sharding import Block
from ..errors import EMAError
from .weights import Spec

BATCH_BYTES = 8 << 20
_ALIGNMENT = 16  # the widest dtype's

# The blocks that this rank sends, with their values, by key.
Own = Mapping[str, Mapping[Block, Tensor]]


class Slice(NamedTuple):
    """A block of a tensor that is one run of bytes in row-major order."""

    key: str
    block: Block
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.block.numel * self.dtype.itemsize


Batch = list[Slice]
# For each slice of a batch: the blocks that make it up, with their values.
Pieces = list[list[tuple[Block, Tensor]]]


def _runs(shape: Sequence[int], limit: int) -> Iterator[Block]:
    """Blocks of at most `limit` values that cover a tensor in row-major order."""
    if prod(shape) == 0:
        return
    if prod(shape) <= limit:
        yield Block.whole(shape)
        return
    # The first dimension of which one index fits is cut into ranges, and those before it into ones.
    dim = next(dim for dim in range(len(shape)) if prod(shape[dim + 1 :]) <= limit)
    inner = tuple(shape[dim + 1 :])
    rows = limit // prod(inner)
    for outer in product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], rows):
            offsets = (*outer, start) + (0,) * len(inner)
            sizes = (1,) * dim + (min(rows, shape[dim] - start), *inner)
            yield Block(offsets, sizes)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def cut(specs: Mapping[str, Spec], keys: Sequence[str]) -> list[Batch]:
    batches: list[Batch] = []
    room = 0
    for key in keys:
        _, shape, dtype = specs[key]
        assert dtype
        for block in _runs(shape, max(BATCH_BYTES // dtype.itemsize, 1)):
            part = Slice(key, block, dtype)
            if part.nbytes > room:
                batches.append([])
                room = BATCH_BYTES
            batches[-1].append(part)
            room -= _padded(part.nbytes)
    return batches


def buffer_size(batches: Sequence[Batch], senders: Sequence[Mapping[str, Sized]]) -> int:
    """Bytes that hold all the messages of these `senders` for any one batch."""
    block_counts: Counter[str] = Counter()
    for held in senders:
        block_counts.update({key: len(blocks) for key, blocks in held.items()})
    largest = 0
    for batch in batches:
        # Each block in a message is padded.
        size = sum(part.nbytes + _ALIGNMENT * block_counts[part.key] for part in batch)
        largest = max(largest, size)
    return largest + _ALIGNMENT


def view(buffer: Tensor, start: int, block: Block, dtype: torch.dtype) -> Tensor:
    return buffer[start : start + block.numel * dtype.itemsize].view(dtype).view(block.sizes)


class _Part(NamedTuple):
    position: int  # of its slice in the batch
    shard: Block  # the sender's block, of which it is a part
    block: Block
    start: int  # of its bytes in the message


class Message:
    """What the rank that has `held` sends of a batch."""

    def __init__(self, batch: Batch, held: Mapping[str, Iterable[Block]]) -> None:
        self._batch = batch
        self._parts: list[_Part] = []
        self.size = 0
        for position, (key, wanted, dtype) in enumerate(batch):
            for shard in held.get(key, ()):
                if block := shard.overlap(wanted):
                    self._parts.append(_Part(position, shard, block, self.size))
                    self.size += _padded(block.numel * dtype.itemsize)

    def pack(self, own: Own, buffer: Tensor) -> None:
        for position, shard, block, start in self._parts:
            key, _, dtype = self._batch[position]
            view(buffer, start, block, dtype).copy_(block.cut(own[key][shard], shard))

    def add_received(self, pieces: Pieces, buffer: Tensor) -> None:
        for position, _, block, start in self._parts:
            pieces[position].append(
                (block, view(buffer, start, block, self._batch[position].dtype))
            )

    def add_own(self, pieces: Pieces, own: Own) -> None:
        """This rank's parts, straight from its shards."""
        for position, shard, block, _ in self._parts:
            values = own[self._batch[position].key][shard]
            pieces[position].append((block, block.cut(values, shard)))


def require_complete(key: str, wanted: int, blocks: Iterable[Block]) -> None:
    if sum(block.numel for block in blocks) != wanted:
        raise EMAError(
            f"The ranks of this call do not hold each value of {key} exactly once. Make the call "
            "on all ranks of its mesh, and shard it alike wherever it is."
        )
