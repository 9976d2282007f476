"""Sending an export's shards to rank 0, in the order in which rank 0 writes them.

Each shard travels once, from one of its replicas. A rank sends a batch only when rank 0 asks for
it, and rank 0 asks for one batch ahead of the one that it writes. So the transfer overlaps the
write, and no rank holds more than a few batches.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._comm.ranks import Ranks
from .._core.torch import tensors
from .._core.torch.chunking import Chunk
from . import batches
from .averaged_state import Shards
from .batches import Batch, BatchChunks, Message, Slice


class GatheredWeights:
    """A source of weights on rank 0. Meanwhile, the other ranks call `serve`."""

    def __init__(self, ranks: Ranks, shards: Shards) -> None:
        self.specs = shards.specs
        self._ranks = ranks
        self._own, self._by_rank, self._others = shards.own, shards.by_rank, shards.others
        self._batches: list[Batch] = []
        self._asked = 0  # how many of the batches rank 0 has asked for
        self._waits: list[Callable[[], None]] = []

    def other(self, key: str) -> object:
        return self._others[key]

    def prepare(self, keys: Sequence[str]) -> None:
        """Take all the memory now, while a failure can still be shared. `keys` will be streamed."""
        self._batches = batches.cut_into_batches(
            self.specs, keys, batches.BATCH_BYTES, batches.BATCH_BYTES
        )
        size = batches.buffer_size(self._batches, self._by_rank or [self._own])
        # Rank 0 receives into two buffers in turn, and puts segments together in a third.
        count = 3 if self._ranks.rank == 0 else 1
        self._buffers = [tensors.host_buffer([size], torch.uint8) for _ in range(count)]
        # Shards on a device reach the host batch by batch, through pinned memory.
        self._is_on_device = not all(t.is_cpu for own in self._own.values() for t in own.values())
        if self._is_on_device:
            pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._buffers = [*self._buffers, pinned] if self._ranks.rank == 0 else [pinned]

    def serve(self) -> None:
        """Send each batch when rank 0 asks for it, until it has all or says to stop."""
        (buffer,) = self._buffers
        failure = None
        go_on = torch.zeros(1, dtype=torch.uint8, device="cpu")
        for batch in self._batches:
            message = Message(batch, self._own)
            if not message.size:
                continue
            try:
                message.pack(self._own, buffer)
            except Exception as error:
                failure = error  # rank 0 is waiting, and commits nothing before it hears of this
            self._ranks.receive(go_on, 0)()
            if not go_on:
                break
            self._ranks.send(buffer[: message.size], 0)()
        if failure:
            raise failure

    def _messages(self, batch: Batch) -> dict[int, Message]:
        """What each other rank has of a batch, if anything."""
        found = {}
        for rank in range(1, len(self._by_rank)):
            message = Message(batch, self._by_rank[rank])
            if message.size:
                found[rank] = message
        return found

    def _signal(self, go_on: bool, to: int) -> Callable[[], None]:
        return self._ranks.send(torch.tensor([go_on], dtype=torch.uint8, device="cpu"), to)

    def _ask_for_next_batch(self) -> list[tuple[Message, Tensor]]:
        """Returns each message with the memory that it is going to arrive in."""
        if self._asked == len(self._batches):
            return []
        free = self._buffers[self._asked % 2]
        coming = []
        for rank, message in self._messages(self._batches[self._asked]).items():
            room, free = free[: message.size], free[message.size :]
            coming.append((message, room))
            self._waits += self._signal(True, rank), self._ranks.receive(room, rank)
        self._asked += 1
        return coming

    def _wait_for_batch(self) -> None:
        while self._waits:
            self._waits.pop(0)()

    def stream(self, keys: Sequence[str]) -> Iterator[Tensor]:
        """`keys` are those that `prepare` was given."""
        coming = self._ask_for_next_batch()
        for batch in self._batches:
            self._wait_for_batch()
            arrived, coming = coming, self._ask_for_next_batch()
            segments: BatchChunks = [[] for _ in batch]
            own = Message(batch, self._own)
            if self._is_on_device:
                own.pack(self._own, self._buffers[3])
                own.add_received(segments, self._buffers[3])
            else:
                own.add_own(segments, self._own)
            for message, room in arrived:
                message.add_received(segments, room)
            for part, found in zip(batch, segments, strict=True):
                yield from self._bytes_of(part, found)

    def _bytes_of(self, part: Slice, found: list[tuple[Chunk, Tensor]]) -> Iterator[Tensor]:
        batches.require_complete(part.key, part.chunk.numel, (chunk for chunk, _ in found))

        def is_ready_to_write(chunk: Chunk, values: Tensor) -> bool:
            has_whole_rows = chunk.sizes[1:] == part.chunk.sizes[1:]
            return has_whole_rows and values.is_cpu and values.dtype == part.dtype

        if all(is_ready_to_write(*segment) for segment in found):
            for _, values in sorted(found, key=lambda segment: segment[0]):
                yield tensors.as_bytes(values)
            return
        whole = batches.view_in_buffer(self._buffers[2], 0, part.chunk, part.dtype)
        for chunk, values in found:
            chunk.cut(whole, part.chunk).copy_(values)
        yield self._buffers[2][: part.nbytes]

    def stop(self) -> None:
        """On rank 0, after a stream that may have ended early: let no rank wait for it."""
        self._wait_for_batch()
        waiting: set[int] = set()
        for batch in self._batches[self._asked :]:
            waiting.update(self._messages(batch))
        for rank in waiting:
            self._signal(False, rank)()

    def release(self) -> None:
        """Let go of the memory, which the traceback in a failed future would keep."""
        self._own, self._buffers = {}, []
