"""One pass of a stream: the ranks exchange their shards, with one collective for each batch."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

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
from .batches import Batch, BatchChunks, Message

# A host's caches want small batches, and a device's collectives large ones. A tensor is cut only
# past the second size. The memory beyond the results is at most 1.5 times that, and one
# more batch of results if they are read ahead.
HOST_BATCH_BYTES = 16 << 20
DEVICE_BATCH_BYTES = 256 << 20
# gloo's all-gather copies everything twice more, and takes twice as long as its all-to-all.
ALL_TO_ALL_DEVICES = ("cpu",)


def has_to_upload(shards: Shards, device: torch.device) -> bool:
    """Whether results on an accelerator get values from this rank's host, as under offload."""
    held = (*shards.own.values(), *shards.whole.values())
    return device.type != "cpu" and any(each.is_cpu for own in held for each in own.values())


class StreamTransfer:
    """One pass over the batches. Making one takes all the memory but that of the results.

    With `reads_ahead`, it puts a batch of results together before it hands out the first of them,
    so that the host waits once for all their uploads. That changes at which results the
    collectives come, so it must be the same on all ranks.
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
        self._ranks, self._shards, self._keys, self._device = ranks, shards, keys, device
        # Results are held back until they have this size. With 0, each is handed out at once.
        self._ahead_bytes = DEVICE_BATCH_BYTES if reads_ahead else 0
        self._copying: list[Tensor] = []  # both sides of the copies that may still be running
        for key in set(keys):
            chunks = (chunk for held in shards.by_rank for chunk in held.get(key, ()))
            batches.require_complete(key, prod(shards.specs[key].shape), chunks)
        self._wire = ranks.device_to_send_from(device)
        limit = HOST_BATCH_BYTES if self._wire.type == "cpu" else DEVICE_BATCH_BYTES
        sent = [key for key in keys if key not in shards.whole]
        self._batches = batches.cut_into_batches(shards.specs, sent, limit, DEVICE_BATCH_BYTES)
        size = batches.buffer_size(self._batches, shards.by_rank) if ranks.size > 1 else 0
        self._buffer = torch.empty(size + size // 2, dtype=torch.uint8, device=self._wire)

    def _exchange(self, batch: Batch) -> BatchChunks:
        """Collective. The segments are good until the next batch."""
        rank, own = self._ranks.rank, self._shards.own
        messages = [Message(batch, held) for held in self._shards.by_rank]
        segments: BatchChunks = [[] for _ in batch]
        messages[rank].add_own(segments, own)
        if len(messages) == 1:
            return segments
        parts = self._send([each.size for each in messages], partial(messages[rank].pack, own))
        for sender, message in enumerate(messages if self.receives else ()):
            if sender != rank:
                message.add_received(segments, parts[sender])
        return segments

    def _send(self, sizes: list[int], pack: Callable[[Tensor], None]) -> Sequence[Tensor]:
        """One collective. `pack` writes this rank's message. Returns that of each other rank."""
        rank, count, group = self._ranks.rank, len(sizes), self._ranks.training
        if max(sizes) * count > len(self._buffer):
            # A few ranks have most of the batch, as in a pipeline, and padding would not fit. The
            # messages stand side by side, and the ranks add up their buffers.
            parts = (everything := self._buffer[: sum(sizes)].zero_()).split(sizes)
            pack(parts[rank])
            dist.all_reduce(everything.view(torch.int32), group=group)
        elif self._wire.type in ALL_TO_ALL_DEVICES:
            incoming, outgoing = list(sizes), [sizes[rank]] * count
            incoming[rank] = outgoing[rank] = 0
            received, message = self._buffer[: sum(sizes)].split([sum(incoming), sizes[rank]])
            pack(message)
            copies = message.expand(count - 1, -1).reshape(-1)
            dist.all_to_all_single(received, copies, incoming, outgoing, group)
            parts = received.split(incoming)
        else:
            parts = (everything := self._buffer[: max(sizes) * count]).chunk(count)
            pack(parts[rank])
            torch_internals.all_gather_single(everything, parts[rank], group)
        return parts

    def only_send(self) -> None:
        for batch in self._batches:
            if not self.rounds.all_go_on():
                return
            with self._ranks.disconnecting_on_error():
                self._exchange(batch)

    def _slices(self) -> Iterator[tuple[Chunk, list[tuple[Chunk, Tensor]]]]:
        for batch in self._batches:
            if not self.rounds.all_go_on():
                raise EMAError(
                    "The stream has ended before all of the average arrived: another rank left its "
                    "loop, or another collective call of fsdp_ema was made inside the loop."
                )
            self._wait_for_copies()  # they may read the buffer that this batch goes into
            with self._ranks.disconnecting_on_error():
                segments = self._exchange(batch)
            for part, found in zip(batch, segments, strict=True):
                yield part.chunk, found

    def whole_tensors(self) -> Iterator[Tensor]:
        slices = self._slices()
        ready: deque[Tensor] = deque()
        size = 0
        for number, key in enumerate(self._keys, 1):
            ready.append(self._assemble(key, slices))
            size += ready[-1].nbytes
            if size >= self._ahead_bytes or number == len(self._keys):
                self._wait_for_copies()  # the caller may change the sources, or read the results
                size = 0
                while ready:
                    yield ready.popleft()

    def _copy(self, into: Tensor, values: Tensor) -> None:
        tensors.bounded_copy(into, values, non_blocking=True)
        if into.device != values.device:
            self._copying += into, values

    def _wait_for_copies(self) -> None:
        overwriting.wait_for_transfers(self._copying)
        self._copying = []

    def _assemble(
        self, key: str, slices: Iterator[tuple[Chunk, list[tuple[Chunk, Tensor]]]]
    ) -> Tensor:
        _, shape, dtype = self._shards.specs[key]
        assert dtype
        if self._device.type == "cpu":
            whole = tensors.host_buffer(shape, dtype)
        else:
            whole = torch.empty(shape, dtype=dtype, device=self._device)
        everything, missing = Chunk.whole(shape), whole.numel()
        if key in self._shards.whole:
            self._copy(whole, self._shards.whole[key][everything])
            return whole
        while missing:
            filled, segments = next(slices)
            for chunk, values in segments:
                self._copy(chunk.cut(whole, everything), values)
            missing -= filled.numel
        return whole
