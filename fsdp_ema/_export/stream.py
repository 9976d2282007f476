"""`EMA.stream()`: handing the average to an inference engine as whole tensors.

The keys and the values are those of a folder export, with no disk in between.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import arguments
from .._base.arguments import Group
from .._base.messages import listing
from .._comm import collective
from .._core.average.average import Average
from .._core.torch import dtensor
from ..errors import EMAError
from .all_gather import StreamTransfer, has_to_upload
from .averaged_state import AveragedState, ExportOptions, Shards, averaged_values
from .huggingface.conversion import Conversion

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
    keep. A loop may be left early; if others still receive, they get an `EMAError`. With
    `with ema.stream() as pairs:`, they get it as soon as this rank leaves the block.

    Attributes:
        specs: The name, shape and dtype of each pair, in their order, on every rank.
    """

    def __init__(
        self, average: Average, options: ExportOptions, rank0_only: bool, group: Group
    ) -> None:
        self._average, self._options, self._group = average, options, group
        self._entered: Generator[Any, None, None] | None = None

        def read() -> dict[str, object]:
            only_first = arguments.choice("rank0_only", rank0_only, False, True)
            return {"rank0_only": only_first, **options.checked()}

        with collective.call("EMA.stream", group) as ranks:
            self._rank0_only, *_ = ranks.agree_on(read)
            state = AveragedState(ranks, averaged_values(ranks, average, _DOING), options, _DOING)
            folder = ranks.broadcast(state.describe_folder())
            self._wanted = folder.sources()
            state.select(self._wanted)
            self._sources = state.specs()
        if average.counters.num_updates:  # a stream may be made before training, and read later
            average.warn_if_mostly_the_start()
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
            values = averaged_values(ranks, self._average, _DOING)
            state = AveragedState(ranks, values, self._options, _DOING)
            self._average.warn_if_left_behind(state.scan)
            state.select(self._wanted)
            shards = state.share_out()
            self._require_unchanged(shards)
            shards = shards._replace(by_rank=ranks.broadcast(shards.by_rank))
            # Under DDP every rank has the parameters, and they have just been compared.
            _, *other_stages = ranks.distinct(list(shards.whole))
            shards = shards._replace(whole={} if other_stages else shards.whole)
            device = dtensor.home_device(entry.tensor for entry in state.scan.entries)
            reads_ahead = ranks.any(has_to_upload(shards, device))
            transfer = ranks.together(
                lambda: StreamTransfer(ranks, shards, keys, device, self._rank0_only, reads_ahead),
                _DOING,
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
        revision = self._average.revision
        known: dict[str | int, Tensor] = {}
        for name, to_read in steps:
            if self._average.revision != revision:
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
