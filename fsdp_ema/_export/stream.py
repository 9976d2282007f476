"""Handing the average to an inference engine as whole tensors, with no disk in between.

The keys, the values and the batches are those of a folder export. Only the destination differs:
each rank's message goes to all receivers, on the model's device.
"""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from .._average.engine import Engine
from .._base import arguments, collective, sharding, tensors
from .._base.collective import Ranks
from .._base.sharding import Chunk
from ..errors import EMAError, listing
from . import batches
from .averaged_state import AveragedState, Options, Shards
from .batches import Batch, Message, Pieces
from .conversion import Conversion

_DOING = "stream the average"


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
    keep. A loop may be left early; if others still receive, they get an `EMAError`.

    Attributes:
        specs: The name, shape and dtype of each pair, in their order, on every rank.
    """

    def __init__(
        self, engine: Engine, options: Options, rank0_only: bool, group: collective.Group
    ) -> None:
        self._engine, self._options, self._group = engine, options, group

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

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        steps = list(self._conversion.reading_plan([spec.name for spec in self.specs]))
        keys = [source for _, sources in steps for source in sources]
        with collective.call("WeightStream.__iter__", self._group) as ranks:
            state = AveragedState(ranks, self._engine, self._options, _DOING)
            self._engine.warn_if_left_behind(state.scan)
            state.select(self._wanted)
            shards = state.share_out()
            self._require_unchanged(shards)
            shards = shards._replace(by_rank=ranks.broadcast(shards.by_rank))
            device = sharding.home_device(entry.tensor for entry in state.scan.entries)
            transfer = ranks.together(
                lambda: _Transfer(ranks, shards, keys, device, self._rank0_only), _DOING
            )
        with transfer.rounds:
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
        self._shards, self._keys, self._device, self._rank0_only = shards, keys, device, rank0_only
        self._wire, wire_device = ranks.for_tensors_on(device)
        for key in set(keys):
            chunks = (chunk for held in shards.by_rank for chunk in held.get(key, ()))
            batches.require_complete(key, prod(shards.specs[key].shape), chunks)
        self._batches = batches.cut(shards.specs, keys)
        size = batches.buffer_size(self._batches, shards.by_rank)
        self._buffer = torch.empty(size, dtype=torch.uint8, device=wire_device)

    def _exchange(self, batch: Batch) -> Pieces:
        """Collective. The pieces are good until the next batch."""
        wire, own = self._wire, self._shards.own
        pieces: Pieces = [[] for _ in batch]
        waits: list[Callable[[], None]] = []
        free = self._buffer
        for rank, held in enumerate(self._shards.by_rank):
            message = Message(batch, held)
            is_mine = rank == wire.rank
            if not message.size or not (is_mine or self.receives):
                continue
            room, free = free[: message.size], free[message.size :]
            if is_mine:
                message.add_own(pieces, own)
                if wire.size == 1 or (self._rank0_only and rank == 0):
                    continue
                message.pack(own, room)
            else:
                message.add_received(pieces, room)
            if not self._rank0_only:
                waits.append(wire.spread(room, rank))
            else:
                waits.append(wire.send(room, 0) if is_mine else wire.receive(room, rank))
        for wait in waits:
            wait()
        return pieces

    def only_send(self) -> None:
        for batch in self._batches:
            if not self.rounds.all_go_on():
                return
            with self._wire.in_step():
                self._exchange(batch)

    def _slices(self) -> Iterator[tuple[Chunk, list[tuple[Chunk, Tensor]]]]:
        for batch in self._batches:
            if not self.rounds.all_go_on():
                raise EMAError(
                    "The stream has ended before all of the average arrived: another rank left its "
                    "loop, or another collective call of fsdp_ema was made inside the loop."
                )
            with self._wire.in_step():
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
        while missing:
            filled, pieces = next(slices)
            for chunk, values in pieces:
                chunk.cut(whole, everything).copy_(values)
            missing -= filled.numel
        return whole
