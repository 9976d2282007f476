"""Handing the average to an inference engine as whole tensors, with no disk in between.

The keys and the values are those of a folder export. Only the destination differs:
each rank's message goes to all ranks, on the model's device, in one collective for each batch.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._average.engine import Engine
from .._base import arguments, collective, sharding, tensors
from .._base.collective import Ranks
from .._base.sharding import Chunk
from ..errors import EMAError, listing
from . import averaged_state
from .averaged_state import AveragedState, Batch, Message, Options, Pieces, Shards
from .conversion import Conversion

_DOING = "stream the average"
# A host's caches want small batches, and a device's collectives large ones. A tensor is cut only
# past the second size. The memory beyond the results is at most 1.5 times that.
HOST_BATCH_BYTES = 16 << 20
DEVICE_BATCH_BYTES = 256 << 20
# gloo's all-gather copies everything twice more, and takes twice as long as its all-to-all.
ALL_TO_ALL_DEVICES = ("cpu",)


class TensorSpec(NamedTuple):
    """What a stream will give under one name.

    Args:
        name: The key, as in a folder export.
        shape: That of the whole tensor.
        dtype: The tensor's dtype.
    """

    name: str
    shape: torch.Size
    dtype: torch.dtype


class WeightStream:
    """The averaged model as `(name, whole tensor)` pairs. `EMA.stream()` makes one.

    Iterating is collective, and gives the average of that moment. Each tensor is the caller's to
    keep. A loop may be left early; if others still receive, they get an `EMAError`. With
    `with ema.stream() as pairs:`, they get it as soon as this rank leaves the block.

    Attributes:
        specs: The name, shape and dtype of each pair, in their order, on every rank.
    """

    def __init__(
        self, engine: Engine, options: Options, rank0_only: bool, group: collective.Group
    ) -> None:
        self._engine, self._options, self._group = engine, options, group
        self._entered: Generator[Any, None, None] | None = None

        def read() -> dict[str, object]:
            only_first = arguments.choice("rank0_only", rank0_only, False, True)
            return {"rank0_only": only_first, **options.checked()}

        with collective.call("EMA.stream", group) as ranks:
            self._rank0_only, *_ = ranks.agree_on(read)
            state = AveragedState(ranks, engine, options, _DOING)
            folder = ranks.broadcast(state.describe_folder())
            self._wanted = folder.sources()
            state.select(self._wanted)
            self._sources = state.specs()
        if engine.rule.num_updates:  # a stream may be made before training, and read later
            engine.warn_if_mostly_the_start()
        self._conversion = Conversion(folder.conversion, self._sources)
        self.specs: tuple[TensorSpec, ...] = tuple(self._specs())

    def _specs(self) -> Iterator[TensorSpec]:
        for name in self._conversion.grouped_by_sources(list(self._conversion.specs)):
            _, shape, dtype = self._conversion.specs[name]
            if dtype is None:
                raise EMAError(f"{name} is not a tensor. Leave it out with a transform.")
            yield TensorSpec(name, torch.Size(shape), dtype)

    def __enter__(self) -> Iterator[tuple[str, Tensor]]:
        """Collective. Begin one pass, which ends with the block."""
        self._entered = self._pass()
        next(self._entered)
        return self._entered

    def __exit__(self, *_: object) -> None:
        if self._entered:
            self._entered.close()

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        with closing(self._pass()) as pairs:
            next(pairs)
            yield from pairs

    def _pass(self) -> Generator[Any, None, None]:
        """It gives None once the ranks have begun, and then the pairs."""
        steps = list(self._conversion.reading_plan([spec.name for spec in self.specs]))
        keys = [source for _, sources in steps for source in sources]
        with collective.call("WeightStream.__iter__", self._group) as ranks:
            state = AveragedState(ranks, self._engine, self._options, _DOING)
            self._engine.warn_if_left_behind(state.scan)
            state.select(self._wanted)
            shards = state.share_out()
            self._require_unchanged(shards)
            shards = shards._replace(by_rank=ranks.broadcast(shards.by_rank))
            # Under DDP every rank has the parameters, and they have just been compared.
            _, *other_stages = ranks.distinct(list(shards.whole))
            shards = shards._replace(whole={} if other_stages else shards.whole)
            device = sharding.home_device(entry.tensor for entry in state.scan.entries)
            transfer = ranks.together(
                lambda: _Transfer(ranks, shards, keys, device, self._rank0_only), _DOING
            )
        with transfer.rounds:
            yield None
            if transfer.receives:
                yield from self._converted(steps, transfer.whole_tensors(), device)
            else:
                transfer.only_send()

    def _require_unchanged(self, shards: Shards) -> None:
        now, before = (
            {key: (spec.shape, spec.dtype) for key, spec in specs.items()}
            for specs in (shards.specs, self._sources)
        )
        if changed := sorted({key for key, _ in now.items() ^ before.items()}):
            raise EMAError(
                f"{listing(changed)} has changed since stream() listed its specs. Call stream() "
                "again."
            )

    def _converted(
        self,
        steps: Sequence[tuple[str, tuple[str, ...]]],
        sources: Iterator[Tensor],
        device: torch.device,
    ) -> Iterator[tuple[str, Tensor]]:
        changes = self._engine.changes
        known: dict[str | int, Tensor] = {}
        for name, to_read in steps:
            if self._engine.changes != changes:
                raise EMAError(
                    "The average was updated, reset or loaded in the middle of a stream, whose "
                    "tensors would be of two averages. Finish the loop first."
                )
            if to_read:
                known.clear()
            if self._conversion.unchanged_from(name):
                yield name, next(sources)
                continue
            known.update((key, next(sources)) for key in to_read)
            # A copy, since a part of a source would keep all of that source alive.
            part = self._conversion.compute(name, known, str(device))
            yield name, part.clone(memory_format=torch.contiguous_format)


class _Transfer:
    """One pass over the batches. Making one takes all the memory but that of the results."""

    def __init__(
        self,
        ranks: Ranks,
        shards: Shards,
        keys: Sequence[str],
        device: torch.device,
        rank0_only: bool,
    ) -> None:
        self.receives = ranks.rank == 0 or not rank0_only
        self.rounds = collective.Rounds(ranks)
        self._ranks, self._shards, self._keys, self._device = ranks, shards, keys, device
        for key in set(keys):
            chunks = (chunk for held in shards.by_rank for chunk in held.get(key, ()))
            averaged_state.require_complete(key, prod(shards.specs[key].shape), chunks)
        self._wire = ranks.device_to_send_from(device)
        limit = HOST_BATCH_BYTES if self._wire.type == "cpu" else DEVICE_BATCH_BYTES
        sent = [key for key in keys if key not in shards.whole]
        self._batches = averaged_state.cut_into_batches(
            shards.specs, sent, limit, DEVICE_BATCH_BYTES
        )
        size = averaged_state.buffer_size(self._batches, shards.by_rank) if ranks.size > 1 else 0
        self._buffer = torch.empty(size + size // 2, dtype=torch.uint8, device=self._wire)

    def _exchange(self, batch: Batch) -> Pieces:
        """Collective. The pieces are good until the next batch."""
        rank, own = self._ranks.rank, self._shards.own
        messages = [Message(batch, held) for held in self._shards.by_rank]
        pieces: Pieces = [[] for _ in batch]
        messages[rank].add_own(pieces, own)
        if len(messages) == 1:
            return pieces
        parts = self._send([each.size for each in messages], partial(messages[rank].pack, own))
        for sender, message in enumerate(messages if self.receives else ()):
            if sender != rank:
                message.add_received(pieces, parts[sender])
        return pieces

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
            dist.all_gather_into_tensor(everything, parts[rank], group)
        return parts

    def only_send(self) -> None:
        for batch in self._batches:
            if not self.rounds.all_go_on():
                return
            with self._ranks.in_step():
                self._exchange(batch)

    def _slices(self) -> Iterator[tuple[Chunk, list[tuple[Chunk, Tensor]]]]:
        for batch in self._batches:
            if not self.rounds.all_go_on():
                raise EMAError(
                    "The stream has ended before all of the average arrived: another rank left its "
                    "loop, or another collective call of fsdp_ema was made inside the loop."
                )
            with self._ranks.in_step():
                pieces = self._exchange(batch)
            for part, found in zip(batch, pieces, strict=True):
                yield part.chunk, found

    def whole_tensors(self) -> Iterator[Tensor]:
        slices = self._slices()
        for key in self._keys:
            yield self._assemble(key, slices)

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
            return whole.copy_(self._shards.whole[key][everything], non_blocking=not whole.is_cpu)
        while missing:
            filled, pieces = next(slices)
            for chunk, values in pieces:
                chunk.cut(whole, everything).copy_(values, non_blocking=True)
            tensors.wait_for_transfers([whole, *(values for _, values in pieces)])
            missing -= filled.numel
        return whole
