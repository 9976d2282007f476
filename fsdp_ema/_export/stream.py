"""`EMA.stream()`: handing the average to an inference engine as whole tensors.

The keys and the values are those of a folder export, with no disk in between.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import arguments
from .._base.arguments import Group
from .._base.messages import listing
from .._comm import collective
from .._comm.ranks import Ranks
from .._core.average.average import Average
from .._core.torch import dtensor
from ..errors import EMAError
from .all_gather import StreamTransfer, has_to_upload
from .averaged_state import AveragedState, ExportOptions, Shards, averaged_values
from .huggingface.conversion import Conversion, PlannedKey, ReplayValues
from .source import Spec

_DOING = "stream the average"


class TensorSpec(NamedTuple):
    """The name, shape and dtype of one tensor that a stream will give.

    Args:
        name: The key, as in a folder export.
        shape: The shape of the whole tensor.
        dtype: The tensor's dtype.
    """

    name: str
    shape: torch.Size
    dtype: torch.dtype


class WeightStream:
    """The averaged model as `(name, whole tensor)` pairs. `EMA.stream()` makes one.

    Iterating is collective, and gives the average as it is at that moment. Each tensor is the
    caller's to keep. A rank may leave its loop early. Other ranks that are still receiving then get
    an `EMAError`. With `with ema.stream() as pairs:`, they get that error as soon as this rank
    leaves the block.

    Attributes:
        specs: The name, shape and dtype of each pair, in their order, on every rank.
    """

    def __init__(
        self, average: Average, options: ExportOptions, rank0_only: bool, group: Group
    ) -> None:
        self._average = average
        self._options = options
        self._group = group
        self._entered_pass: Generator[Any, None, None] | None = None  # set by `__enter__`

        def read_arguments() -> dict[str, object]:
            return {
                "rank0_only": arguments.choice("rank0_only", rank0_only, False, True),
                **options.checked(),
            }

        # Work out the names, shapes and dtypes now. The values are read anew in each pass.
        with collective.call("EMA.stream", group) as ranks:
            self._rank0_only, *_ = ranks.agree_on(read_arguments)
            state = AveragedState(ranks, averaged_values(ranks, average, _DOING), options, _DOING)
            folder = ranks.broadcast(state.describe_folder())
            self._wanted_keys = folder.sources()
            state.select(self._wanted_keys)
            self._source_specs = state.specs()
        # A stream may be made before training and read later, so do not warn before any update.
        if average.counters.num_updates:
            average.warn_if_mostly_the_start()
        self._conversion = Conversion(folder.conversion, self._source_specs)
        self.specs: tuple[TensorSpec, ...] = tuple(self._tensor_specs())

    def _tensor_specs(self) -> Iterator[TensorSpec]:
        """Yield the spec of each pair. Pairs that are made from the same sources come in a row."""
        for name in self._conversion.grouped_by_sources(list(self._conversion.specs)):
            _, shape, dtype = self._conversion.specs[name]
            if dtype is None:
                raise EMAError(f"{name} is not a tensor. Leave it out with a transform.")
            yield TensorSpec(name, torch.Size(shape), dtype)

    def __enter__(self) -> Iterator[tuple[str, Tensor]]:
        """Collective. Begin one pass over the pairs, which ends with the block."""
        self._entered_pass = self._run_pass()
        next(self._entered_pass)  # run up to the first None
        return self._entered_pass

    def __exit__(self, *_: object) -> None:
        if self._entered_pass:
            self._entered_pass.close()

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        with closing(self._run_pass()) as pairs:
            next(pairs)  # run up to the first None
            yield from pairs

    def _run_pass(self) -> Generator[Any, None, None]:
        """Collective. Yield None once all ranks have begun the pass, and then yield the pairs.

        The None lets the caller stop inside `transfer.rounds`. From there on, closing the generator
        tells the other ranks that this rank has left, even if it has taken no pair.
        """
        plan = list(self._conversion.reading_plan([spec.name for spec in self.specs]))
        source_keys: list[str] = []
        for planned in plan:
            source_keys += planned.to_read

        with collective.call("WeightStream.__iter__", self._group) as ranks:
            transfer = self._prepare_transfer(ranks, source_keys)
        with transfer.rounds:
            yield None
            if transfer.receives:
                yield from self._convert(plan, transfer.whole_tensors(), transfer.device)
            else:
                transfer.send_without_receiving()

    def _prepare_transfer(self, ranks: Ranks, source_keys: Sequence[str]) -> StreamTransfer:
        """Collective. Check the average as it is now, and plan the exchange of its shards."""
        model = averaged_values(ranks, self._average, _DOING)
        state = AveragedState(ranks, model, self._options, _DOING)
        self._average.warn_if_changed_without_updates(state.scan)
        state.select(self._wanted_keys)
        shards = state.assign_shards()
        self._require_unchanged(shards)

        # Every rank takes part in each exchange, so every rank has to know who sends what.
        shards = shards._replace(chunks_by_rank=ranks.broadcast(shards.chunks_by_rank))
        # Under DDP every rank has the whole parameters, and `assign_shards` has just compared them,
        # so they need no exchange. But they do if the ranks hold different keys, as stages do.
        ranks_hold_different_keys = len(ranks.distinct(list(shards.unsharded))) > 1
        if ranks_hold_different_keys:
            shards = shards._replace(unsharded={})

        device = dtensor.compute_device(entry.tensor for entry in state.scan.entries)
        reads_ahead = ranks.any(has_to_upload(shards, device))

        def make_transfer() -> StreamTransfer:
            return StreamTransfer(ranks, shards, source_keys, device, self._rank0_only, reads_ahead)

        return ranks.together(make_transfer, _DOING)

    def _require_unchanged(self, shards: Shards) -> None:
        """Raise if a key, shape or dtype is no longer what it was when the stream was made."""
        differences = _shapes_and_dtypes(shards.specs) ^ _shapes_and_dtypes(self._source_specs)
        changed = sorted({key for key, _, _ in differences})
        if changed:
            raise EMAError(
                f"{listing(changed)} has changed since stream() listed its specs. Call stream() "
                "again."
            )

    def _convert(
        self, plan: Sequence[PlannedKey], sources: Iterator[Tensor], device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the pairs, made from the whole tensors in `sources`. See [Note: conversions]."""
        revision = self._average.revision
        known: ReplayValues = {}
        for name, to_read in plan:
            if self._average.revision != revision:
                raise EMAError(
                    "The average was updated, reset or loaded in the middle of a stream, whose "
                    "tensors would be of two averages. Finish the loop first."
                )
            if to_read:
                known.clear()  # free the earlier sources before the next ones arrive
            if self._conversion.unchanged_from(name):
                yield name, next(sources)
                continue
            for key in to_read:
                known[key] = next(sources)
            converted = self._conversion.compute(name, known, str(device))
            # Hand out a copy, because a view of a source would keep all of that source alive.
            yield name, converted.clone(memory_format=torch.contiguous_format)


def _shapes_and_dtypes(specs: Mapping[str, Spec]) -> set[tuple[str, object, object]]:
    """Return each key with its shape and dtype, as a set to compare with another."""
    return {(key, spec.shape, spec.dtype) for key, spec in specs.items()}
