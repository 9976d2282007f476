"""Sending an export's shards to rank 0, in the order in which rank 0 writes them.

[Note: gathering on rank 0]
See [Note: batches] for the words batch, slice and message. A *request* is one byte from rank 0 to
another rank: 1 means "send your next message", and 0 means "stop".

Each shard travels once, from one of its replicas. A rank packs its message for a batch, and sends
the message only when the request arrives. Rank 0 requests one batch ahead of the batch that it
writes. So the transfer overlaps the write, and no rank holds more than a few batches. A rank that
has nothing of a batch gets no request for it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._comm.ranks import Ranks
from .._core.torch import tensors
from . import batches
from .averaged_state import Shards
from .batches import Batch, BatchFragments, Fragment, Message, Slice


class _Incoming(NamedTuple):
    """A message that rank 0 has requested, and the memory in which the message arrives."""

    message: Message
    buffer: Tensor


def _can_write_directly(fragment: Fragment, tensor_slice: Slice) -> bool:
    """Return whether a fragment is whole rows of its slice, on the host, in the dtype to write."""
    has_whole_rows = fragment.chunk.sizes[1:] == tensor_slice.chunk.sizes[1:]
    return has_whole_rows and fragment.values.is_cpu and fragment.values.dtype == tensor_slice.dtype


class GatheredWeights:
    """The `Weights` that rank 0 writes, fed by all ranks. See [Note: gathering on rank 0].

    Every rank calls `prepare`. Then rank 0 calls `stream` and `stop`, while the other ranks call
    `serve`. In the end every rank calls `release`.
    """

    def __init__(self, ranks: Ranks, shards: Shards) -> None:
        self.specs = shards.specs
        self._ranks = ranks
        self._to_send = shards.to_send
        self._chunks_by_rank = shards.chunks_by_rank
        self._non_tensors = shards.non_tensors
        self._batches: list[Batch] = []
        self._num_requested = 0  # how many of the batches rank 0 has requested
        self._waits: list[Callable[[], None]] = []  # one for each send or receive under way

        # Rank 0 receives batches into two buffers in turn, and puts slices together in a third.
        self._receive_buffers: list[Tensor] = []
        self._assembly_buffer: Tensor | None = None
        # Where this rank packs its message. Rank 0 packs only if it has shards on a device.
        self._pack_buffer: Tensor | None = None

    def non_tensor(self, key: str) -> object:
        return self._non_tensors[key]

    def prepare(self, keys: Sequence[str]) -> None:
        """Plan the batches for streaming `keys`, and allocate all buffers.

        The memory is taken before the transfer, while a failure can still be shared with all ranks.
        """
        self._batches = batches.cut_into_batches(
            self.specs, keys, limit=batches.BATCH_BYTES, longest_slice=batches.BATCH_BYTES
        )
        if self._ranks.rank == 0:
            size = batches.buffer_size(self._batches, self._chunks_by_rank)
            self._receive_buffers = [tensors.host_buffer([size], torch.uint8) for _ in range(2)]
            self._assembly_buffer = tensors.host_buffer([size], torch.uint8)
        else:
            size = batches.buffer_size(self._batches, [self._to_send])
            self._pack_buffer = tensors.host_buffer([size], torch.uint8)
        if self._has_shards_on_device():
            # Those shards reach the host batch by batch, through pinned memory.
            self._pack_buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _has_shards_on_device(self) -> bool:
        for chunks in self._to_send.values():
            if not all(values.is_cpu for values in chunks.values()):
                return True
        return False

    def serve(self) -> None:
        """Send this rank's messages as rank 0 requests them, until the last or a "stop"."""
        buffer = self._pack_buffer
        assert buffer is not None
        failure = None
        should_send = torch.zeros(1, dtype=torch.uint8, device="cpu")
        for batch in self._batches:
            message = Message(batch, self._to_send)
            if not message.nbytes:
                continue
            try:
                message.pack(self._to_send, buffer)
            except Exception as error:
                # Rank 0 is waiting, so send the buffer anyway and raise at the end. Rank 0 commits
                # nothing before it hears of the failure.
                failure = error
            wait_for_request = self._ranks.receive(should_send, 0)
            wait_for_request()
            if not should_send:
                break
            wait_until_sent = self._ranks.send(buffer[: message.nbytes], 0)
            wait_until_sent()
        if failure:
            raise failure

    def stream(self, keys: Sequence[str]) -> Iterator[Tensor]:
        """Yield the bytes of the tensors on rank 0. `keys` must be those given to `prepare`."""
        requested = self._request_next_batch()
        for batch in self._batches:
            self._wait_for_requested_batch()
            arrived = requested
            requested = self._request_next_batch()

            fragments: BatchFragments = [[] for _ in batch]
            self._add_rank_zero_fragments(fragments, batch)
            for message, buffer in arrived:
                message.add_packed_fragments(fragments, buffer)
            for tensor_slice, slice_fragments in zip(batch, fragments, strict=True):
                yield from self._slice_bytes(tensor_slice, slice_fragments)

    def _messages_by_sender(self, batch: Batch) -> dict[int, Message]:
        """Return the message of each rank, other than rank 0, that has a part of `batch`."""
        messages = {}
        for rank in range(1, len(self._chunks_by_rank)):
            message = Message(batch, self._chunks_by_rank[rank])
            if message.nbytes:
                messages[rank] = message
        return messages

    def _send_request(self, rank: int, should_send: bool) -> Callable[[], None]:
        """Start sending a request to `rank`, and return the call that waits until it is sent."""
        return self._ranks.send(torch.tensor([should_send], dtype=torch.uint8, device="cpu"), rank)

    def _request_next_batch(self) -> list[_Incoming]:
        """Start receiving the messages of the next batch, if there is one, and return them."""
        if self._num_requested == len(self._batches):
            return []
        batch = self._batches[self._num_requested]
        unused = self._receive_buffers[self._num_requested % 2]
        incoming = []
        for rank, message in self._messages_by_sender(batch).items():
            buffer = unused[: message.nbytes]
            unused = unused[message.nbytes :]
            incoming.append(_Incoming(message, buffer))
            self._waits += [
                self._send_request(rank, should_send=True),
                self._ranks.receive(buffer, rank),
            ]
        self._num_requested += 1
        return incoming

    def _wait_for_requested_batch(self) -> None:
        while self._waits:
            wait = self._waits.pop(0)
            wait()

    def _add_rank_zero_fragments(self, fragments: BatchFragments, batch: Batch) -> None:
        """Add rank 0's part of `batch`, after a copy to the host if it has shards on a device."""
        message = Message(batch, self._to_send)
        if self._pack_buffer is None:
            message.add_local_fragments(fragments, self._to_send)
        else:
            message.pack(self._to_send, self._pack_buffer)
            message.add_packed_fragments(fragments, self._pack_buffer)

    def _slice_bytes(self, tensor_slice: Slice, fragments: list[Fragment]) -> Iterator[Tensor]:
        """Yield the bytes of a slice in row-major order, in one segment or several."""
        chunks = [fragment.chunk for fragment in fragments]
        batches.require_complete(tensor_slice.key, tensor_slice.chunk.numel, chunks)

        if all(_can_write_directly(fragment, tensor_slice) for fragment in fragments):
            # Chunks sort by their offsets, which is the order of the rows.
            for _, values in sorted(fragments, key=lambda fragment: fragment.chunk):
                yield tensors.as_bytes(values)
            return

        assert self._assembly_buffer is not None
        assembled = batches.view_in_buffer(
            self._assembly_buffer, 0, tensor_slice.chunk, tensor_slice.dtype
        )
        for chunk, values in fragments:
            chunk.view_in(assembled, tensor_slice.chunk).copy_(values)
        yield self._assembly_buffer[: tensor_slice.nbytes]

    def stop(self) -> None:
        """Send "stop" to every rank that still waits for a request.

        Rank 0 calls this after `stream`, which may have ended early.
        """
        self._wait_for_requested_batch()
        waiting_ranks: set[int] = set()
        for batch in self._batches[self._num_requested :]:
            waiting_ranks.update(self._messages_by_sender(batch))
        for rank in waiting_ranks:
            wait_until_sent = self._send_request(rank, should_send=False)
            wait_until_sent()

    def release(self) -> None:
        """Drop the shards and buffers, which the traceback of a failed future would keep alive."""
        self._to_send = {}
        self._receive_buffers = []
        self._assembly_buffer = None
        self._pack_buffer = None
