"""Streaming sharded tensors to rank 0, in the order in which it writes them.

Each shard travels once, from one of its replicas. Rank 0 asks for one batch ahead of the one that
it writes, so no rank holds more than a few batches.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import tensors
from .._base.collective import Ranks
from .._base.sharding import Block
from ..errors import EMAError
from .weights import Spec

BATCH_BYTES = 8 << 20
_ALIGNMENT = 16  # the widest dtype's


class _Slice(NamedTuple):
    """A block of a tensor that is one run of bytes in a file."""

    key: str
    block: Block
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.block.numel * self.dtype.itemsize


def _runs(shape: Sequence[int], limit: int) -> Iterator[Block]:
    """Blocks of at most `limit` values that cover a tensor in row-major order."""
    if prod(shape) <= limit:
        yield from [Block.whole(shape)] if prod(shape) else []
        return
    dim = next(dim for dim in range(len(shape)) if prod(shape[dim + 1 :]) <= limit)
    inner, rows = tuple(shape[dim + 1 :]), limit // prod(shape[dim + 1 :])
    for *outer, start in product(*map(range, shape[:dim]), range(0, shape[dim], rows)):
        sizes = (*[1] * dim, min(rows, shape[dim] - start), *inner)
        yield Block((*outer, start, *[0] * len(inner)), sizes)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _batches(specs: Mapping[str, Spec], keys: Sequence[str]) -> list[list[_Slice]]:
    batches: list[list[_Slice]] = []
    room = 0
    for key in keys:
        _, shape, dtype = specs[key]
        assert dtype
        for block in _runs(shape, max(BATCH_BYTES // dtype.itemsize, 1)):
            part = _Slice(key, block, dtype)
            if part.nbytes > room:
                batches.append([])
                room = BATCH_BYTES
            batches[-1].append(part)
            room -= _padded(part.nbytes)
    return batches


def _view(buffer: Tensor, at: int, block: Block, dtype: torch.dtype) -> Tensor:
    return buffer[at : at + block.numel * dtype.itemsize].view(dtype).view(block.sizes)


def _message(
    batch: Sequence[_Slice], held: Mapping[str, Sequence[Block]]
) -> tuple[list[tuple[int, Block, Block, int]], int]:
    """What a rank that has `held` sends of a batch, and its size. Both sides work this out.

    Each part is the index of a slice, the rank's block, their overlap, and its place in the bytes.
    """
    parts, size = [], 0
    for index, (key, wanted, dtype) in enumerate(batch):
        for own in held.get(key, ()):
            if both := own.overlap(wanted):
                parts.append((index, own, both, size))
                size += _padded(both.numel * dtype.itemsize)
    return parts, size


class GatheredWeights:
    """A source of weights on rank 0. Meanwhile, the other ranks call `serve`."""

    def __init__(
        self,
        ranks: Ranks,
        specs: dict[str, Spec],
        own: Mapping[str, Mapping[Block, Tensor]],
        held: Sequence[Mapping[str, Sequence[Block]]],
        others: Mapping[str, Any],
    ) -> None:
        """`own` is what this rank sends. On rank 0, `held` has the blocks of every rank."""
        self.specs, self._ranks, self._own, self._held = specs, ranks, own, held
        self.other = others.__getitem__
        self._waits: list[Callable[[], None]] = []
        self._served = 0  # batches that were asked for
        self._batches: list[list[_Slice]] = []

    def prepare(self, keys: Sequence[str]) -> None:
        """Take all the memory now, while a failure can still be shared. `keys` will be streamed."""
        self._batches = _batches(self.specs, keys)
        largest = max((sum(part.nbytes for part in batch) for batch in self._batches), default=0)
        # Each block in a message is padded.
        ranks: Sequence[Mapping[str, Sized]] = self._held or [self._own]
        counts = {key: sum(len(held.get(key, ())) for held in ranks) for key in set(keys)}
        blocks = max((sum(counts[part.key] for part in b) for b in self._batches), default=0)
        size, count = largest + _ALIGNMENT * (blocks + 1), 1 if self._ranks.rank else 3
        self._buffers = [tensors.host_buffer([size], torch.uint8) for _ in range(count)]

    def _messages(self, batch: Sequence[_Slice]) -> dict[int, tuple[list[Any], int]]:
        found = {rank: _message(batch, held) for rank, held in enumerate(self._held) if rank}
        return {rank: message for rank, message in found.items() if message[1]}

    def serve(self) -> None:
        """Send each batch when rank 0 asks for it, until it has all or says to stop."""
        (buffer,), failure = self._buffers, None
        held = {key: list(blocks) for key, blocks in self._own.items()}
        go_on = torch.zeros(1, dtype=torch.uint8, device="cpu")
        for batch in self._batches:
            parts, size = _message(batch, held)
            if not size:
                continue
            try:
                for index, own, both, at in parts:
                    key, _, dtype = batch[index]
                    _view(buffer, at, both, dtype).copy_(both.cut(self._own[key][own], own))
            except Exception as error:
                failure = error  # rank 0 is waiting, and commits nothing before it hears of this
            self._ranks.receive(go_on, 0)()
            if not go_on:
                break
            self._ranks.send(buffer[:size], 0)()
        if failure:
            raise failure

    def _signal(self, go_on: bool, to: int) -> Callable[[], None]:
        return self._ranks.send(torch.tensor([go_on], dtype=torch.uint8, device="cpu"), to)

    def _ask(self) -> list[tuple[Tensor, list[Any]]]:
        """Have the next batch sent. Returns where each message will be, with its parts."""
        if self._served == len(self._batches):
            return []
        buffer, found, start = self._buffers[self._served % 2], [], 0
        for rank, (parts, size) in self._messages(self._batches[self._served]).items():
            found.append((buffer[start : start + size], parts))
            self._waits += self._signal(True, rank), self._ranks.receive(found[-1][0], rank)
            start += size
        self._served += 1
        return found

    def _arrive(self) -> None:
        while self._waits:
            self._waits.pop(0)()

    def stream(self, keys: Sequence[str]) -> Iterator[Tensor]:
        """`keys` are those that `prepare` was given."""
        coming = self._ask()
        for batch in self._batches:
            self._arrive()
            messages, coming = coming, self._ask()
            pieces: list[list[tuple[Block, Tensor]]] = [[] for _ in batch]
            for index, (key, wanted, _) in enumerate(batch):
                for own, values in self._own.get(key, {}).items():
                    if both := own.overlap(wanted):
                        pieces[index].append((both, both.cut(values, own)))
            for message, parts in messages:
                for index, _, both, at in parts:
                    pieces[index].append((both, _view(message, at, both, batch[index].dtype)))
            for part, found in zip(batch, pieces, strict=True):
                yield from self._in_order(part, found)

    def _in_order(self, part: _Slice, found: list[tuple[Block, Tensor]]) -> Iterator[Tensor]:
        if sum(block.numel for block, _ in found) != part.block.numel:
            raise EMAError(
                f"The ranks of this call do not hold each value of {part.key} exactly once. Make "
                "the call on all ranks of its mesh, and shard it alike wherever it is."
            )
        if all(
            block.sizes[1:] == part.block.sizes[1:] and values.is_cpu and values.dtype == part.dtype
            for block, values in found
        ):  # whole rows need no copy
            for _, values in sorted(found, key=lambda piece: piece[0]):
                yield tensors.as_bytes(values)
            return
        whole = _view(self._buffers[2], 0, part.block, part.dtype)
        for block, values in found:
            block.cut(whole, part.block).copy_(values)
        yield self._buffers[2][: part.nbytes]

    def stop(self) -> None:
        """On rank 0, after a stream that may have ended early: let no rank wait for it."""
        self._arrive()
        left = self._batches[self._served :]
        for rank in {rank for batch in left for rank in self._messages(batch)}:
            self._signal(False, rank)()

    def release(self) -> None:
        """Let go of the memory, which the traceback in a failed future would keep."""
        self._own, self._buffers = {}, []
