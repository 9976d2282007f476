"""One pass of a stream: the ranks exchange their shards, with one collective for each batch.

See [Note: batches] for the words batch, slice and message. A *result* is a whole tensor that has
been put together for the caller.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from math import prod
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._comm import torch_internals
from .._comm.ranks import Ranks
from .._comm.rounds import Rounds
from .._core.torch import overwriting, tensors
from .._core.torch.chunking import Chunk
from ..errors import EMAError
from . import batches
from .averaged_state import Shards
from .batches import Batch, BatchFragments, Fragment, Message

# Batches are small on the host, to suit its caches, and large on a device, to suit its collectives.
# On either, a tensor is cut only if it is larger than DEVICE_BATCH_BYTES. Beyond the results, a
# pass needs a buffer of 1.5 times that size at most, plus one batch of results if it reads ahead.
# An all-to-all among three ranks or more also makes a copy of this rank's message for each peer.
HOST_BATCH_BYTES = 16 << 20
DEVICE_BATCH_BYTES = 256 << 20
# The device types that exchange with an all-to-all. gloo's all-gather copies everything twice more,
# and takes twice as long as its all-to-all.
ALL_TO_ALL_DEVICES = ("cpu",)

# A function that writes this rank's message into the buffer that it is given.
_Pack = Callable[[Tensor], None]


class _ReceivedSlice(NamedTuple):
    """A slice's place in its whole tensor, and the fragments that fill that place."""

    chunk: Chunk
    fragments: list[Fragment]


def has_to_upload(shards: Shards, device: torch.device) -> bool:
    """Return whether results on an accelerator get values from this rank's host, as in offload."""
    if device.type == "cpu":
        return False
    for chunks in chain(shards.to_send.values(), shards.unsharded.values()):
        if any(values.is_cpu for values in chunks.values()):
            return True
    return False


class StreamTransfer:
    """One pass over the batches of a stream.

    The constructor allocates the buffer for the exchanges. Then a rank that `receives` iterates
    over `whole_tensors()`, and any other rank calls `send_without_receiving()`.

    Args:
        keys: The keys of the results, in order. A key may come more than once.
        device: Where the results go.
        rank0_only: Only rank 0 puts results together. The messages still travel to all ranks.
        reads_ahead: Put a batch of results together before handing out the first of them, so that
            the host waits once for all their uploads. This changes between which results the
            collectives run, so it must be the same on all ranks.
    """

    def __init__(
        self,
        ranks: Ranks,
        shards: Shards,
        keys: Sequence[str],
        device: torch.device,
        rank0_only: bool,
        reads_ahead: bool,
    ) -> None:
        self.receives = ranks.rank == 0 or not rank0_only
        self.rounds = Rounds(ranks)
        self.device = device
        self._ranks = ranks
        self._shards = shards
        self._keys = keys
        # Results are held back until together they have this size. With 0, none is held back.
        self._read_ahead_bytes = DEVICE_BATCH_BYTES if reads_ahead else 0
        # The tensors at both ends of each copy between devices that may still be running.
        self._tensors_in_transit: list[Tensor] = []

        for key in set(keys):
            self._require_complete(key)

        self._send_device = ranks.device_to_send_from(device)
        batch_bytes = HOST_BATCH_BYTES if self._send_device.type == "cpu" else DEVICE_BATCH_BYTES
        keys_to_exchange = [key for key in keys if key not in shards.unsharded]
        self._batches = batches.cut_into_batches(
            shards.specs, keys_to_exchange, limit=batch_bytes, longest_slice=DEVICE_BATCH_BYTES
        )
        size = 0
        if ranks.size > 1:
            size = batches.buffer_size(self._batches, shards.chunks_by_rank)
        # The extra half is room for an all-gather, which pads every message to the longest.
        self._buffer = torch.empty(size + size // 2, dtype=torch.uint8, device=self._send_device)

    def _require_complete(self, key: str) -> None:
        """Raise unless the chunks of all ranks add up to the whole tensor of `key`."""
        chunks: list[Chunk] = []
        for rank_chunks in self._shards.chunks_by_rank:
            chunks += rank_chunks.get(key, ())
        batches.require_complete(key, prod(self._shards.specs[key].shape), chunks)

    def whole_tensors(self) -> Iterator[Tensor]:
        """Collective. Yield the result for each key, in order."""
        slices = self._receive_slices()
        # No local name holds a result, so that it is freed as soon as the caller drops it.
        ready: deque[Tensor] = deque()
        ready_bytes = 0
        for count, key in enumerate(self._keys, 1):
            ready.append(self._assemble(key, slices))
            ready_bytes += ready[-1].nbytes
            is_last = count == len(self._keys)
            if ready_bytes >= self._read_ahead_bytes or is_last:
                self._wait_for_copies()  # the caller may change the shards, or read the results
                ready_bytes = 0
                while ready:
                    yield ready.popleft()

    def send_without_receiving(self) -> None:
        """Collective. Take part in each batch's exchange, until the last or until a rank leaves."""
        for batch in self._batches:
            if not self.rounds.all_go_on():
                return
            with self._ranks.disconnecting_on_error():
                self._exchange(batch)

    def _assemble(self, key: str, slices: Iterator[_ReceivedSlice]) -> Tensor:
        """Return the result for `key`, taking as many of `slices` as fill it.

        The copies into the result may still be running.
        """
        _, shape, dtype = self._shards.specs[key]
        assert dtype
        if self.device.type == "cpu":
            result = tensors.host_buffer(shape, dtype)
        else:
            result = torch.empty(shape, dtype=dtype, device=self.device)
        whole_chunk = Chunk.whole(shape)

        if key in self._shards.unsharded:
            self._start_copy(result, self._shards.unsharded[key][whole_chunk])
            return result

        missing_values = result.numel()
        while missing_values:
            received = next(slices)
            for chunk, values in received.fragments:
                self._start_copy(chunk.view_in(result, whole_chunk), values)
            missing_values -= received.chunk.numel
        return result

    def _start_copy(self, into: Tensor, values: Tensor) -> None:
        tensors.bounded_copy(into, values, non_blocking=True)
        if into.device != values.device:
            self._tensors_in_transit += [into, values]

    def _wait_for_copies(self) -> None:
        overwriting.wait_for_transfers(self._tensors_in_transit)
        self._tensors_in_transit = []

    def _receive_slices(self) -> Iterator[_ReceivedSlice]:
        """Collective. Yield every slice, and exchange a batch when its first slice is wanted."""
        for batch in self._batches:
            if not self.rounds.all_go_on():
                raise EMAError(
                    "The stream has ended before all of the average arrived: another rank left its "
                    "loop, or another collective call of fsdp_ema was made inside the loop."
                )
            self._wait_for_copies()  # they may still read the buffer that this batch goes into
            with self._ranks.disconnecting_on_error():
                fragments = self._exchange(batch)
            for tensor_slice, slice_fragments in zip(batch, fragments, strict=True):
                yield _ReceivedSlice(tensor_slice.chunk, slice_fragments)

    def _exchange(self, batch: Batch) -> BatchFragments:
        """Collective. Exchange one batch, and return its fragments, which last until the next."""
        rank = self._ranks.rank
        to_send = self._shards.to_send
        messages = [Message(batch, chunks) for chunks in self._shards.chunks_by_rank]
        fragments: BatchFragments = [[] for _ in batch]
        messages[rank].add_local_fragments(fragments, to_send)
        if len(messages) == 1:  # there is no other rank
            return fragments

        sizes = [message.nbytes for message in messages]
        buffers = self._exchange_messages(sizes, partial(messages[rank].pack, to_send))
        if self.receives:
            for sender, message in enumerate(messages):
                if sender != rank:
                    message.add_packed_fragments(fragments, buffers[sender])
        return fragments

    def _exchange_messages(self, sizes: list[int], pack: _Pack) -> Sequence[Tensor]:
        """Collective. Send this rank's message to all ranks, with a single collective.

        `sizes` has the bytes of each rank's message. Returns a buffer for each rank, by rank. The
        buffer of every other rank holds that rank's message.
        """
        padded_messages_fit = max(sizes) * len(sizes) <= len(self._buffer)
        if not padded_messages_fit:
            # A few ranks hold most of the batch, as in a pipeline.
            return self._exchange_by_all_reduce(sizes, pack)
        if self._send_device.type in ALL_TO_ALL_DEVICES:
            return self._exchange_by_all_to_all(sizes, pack)
        return self._exchange_by_all_gather(sizes, pack)

    def _exchange_by_all_reduce(self, sizes: list[int], pack: _Pack) -> Sequence[Tensor]:
        """Lay the messages side by side with no padding, and add up the ranks' buffers.

        Each rank's buffer is zero outside its own message, so the integer sum has every message.
        """
        all_messages = self._buffer[: sum(sizes)].zero_()
        buffers = all_messages.split(sizes)
        pack(buffers[self._ranks.rank])
        dist.all_reduce(all_messages.view(torch.int32), group=self._ranks.training)
        return buffers

    def _exchange_by_all_to_all(self, sizes: list[int], pack: _Pack) -> Sequence[Tensor]:
        """Send a copy of this rank's message to each other rank, and nothing to this rank."""
        rank = self._ranks.rank
        receive_sizes = list(sizes)
        receive_sizes[rank] = 0
        send_sizes = [sizes[rank]] * len(sizes)
        send_sizes[rank] = 0

        received, message = self._buffer[: sum(sizes)].split([sum(receive_sizes), sizes[rank]])
        pack(message)
        copies = message.expand(len(sizes) - 1, -1).reshape(-1)
        dist.all_to_all_single(received, copies, receive_sizes, send_sizes, self._ranks.training)
        return received.split(receive_sizes)

    def _exchange_by_all_gather(self, sizes: list[int], pack: _Pack) -> Sequence[Tensor]:
        """Pad every message to the longest, and all-gather them in place."""
        rank = self._ranks.rank
        all_messages = self._buffer[: max(sizes) * len(sizes)]
        buffers = all_messages.chunk(len(sizes))
        pack(buffers[rank])
        torch_internals.all_gather_single(all_messages, buffers[rank], self._ranks.training)
        return buffers
