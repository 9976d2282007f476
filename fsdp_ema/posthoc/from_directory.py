"""Making averages from a directory of snapshots alone, with no model, for the command."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.dtypes import dtype_named
from .._base.locations import Location
from .._core.average.step_rule import Position
from .._export.source import LazyValue, LazyValues
from .._weights import checkpoint_weights
from ..checkpoint._format.reader import Reader
from .fitting import Mixture
from .history import History
from .mixing import Opener, TensorReader, mix
from .snapshot import Point, Snapshot


class Synthesized(NamedTuple):
    """Post-hoc averages that are ready to export. Each tensor is mixed when it is read.

    Attributes:
        values: The model's state with the average in it, for each width.
        reader: The reader of the last snapshot that is mixed in. It describes the model.
        position: The step and the origin of the averages.
    """

    values: list[LazyValues]
    reader: Reader
    position: Position


class _SharedMix:
    """A mix for several widths that reads each stored tensor only once.

    When a tensor is first asked for, it is mixed for all widths. The other results wait until they
    are taken.
    """

    def __init__(self, mixtures: Sequence[Mixture], open_average: Opener) -> None:
        self._mixtures = mixtures
        self._open_average = open_average
        self._waiting: dict[tuple[int, str], Tensor] = {}  # by the mixture's index and the name

    def take(self, index: int, name: str, dtype: torch.dtype) -> Tensor:
        """Return the tensor `name` of the average `mixtures[index]`, and forget it here."""
        if (index, name) not in self._waiting:
            for each_index, mixed in enumerate(mix(self._mixtures, [name], self._open_average)):
                self._waiting[each_index, name] = mixed[name].to(dtype)
        return self._waiting.pop((index, name))


def from_directory(
    directory: Location, sigma_rels: Sequence[float], step: int | None, tracked_only: bool
) -> Synthesized:
    """Return what `synthesize(...).export(...)` would write, for the run that wrote last.

    A `step` of None means that of the last snapshot.
    """
    points = History.last_saved(directory).points()
    if step is None:
        step = points[-1].step
    mixtures = [Mixture.fit(points, sigma_rel, step) for sigma_rel in sigma_rels]
    for mixture in mixtures:
        mixture.warn_if_poor()

    open_snapshot = cache(Snapshot)

    def open_average(point: Point, label: str) -> TensorReader:
        return partial(open_snapshot(point.folder).read, label=label)

    shared_mix = _SharedMix(mixtures, open_average)

    # The last snapshot that is mixed in is the first one at or after `step`. It says which tensors
    # the model has, and supplies those that are not averaged.
    last_point = mixtures[0].points[-1]
    last = open_snapshot(last_point.folder)
    last_label = list(last_point.gammas)[-1]
    averaged = checkpoint_weights.stored_average(last.reader, last_label).tensor_infos
    names_by_key = checkpoint_weights.refuse_computed(last.reader.models.sources["model"])

    def values_for(index: int) -> LazyValues:
        """Return the values of the export for `mixtures[index]`, by their state dict keys."""
        values = {}
        for key, name in names_by_key.items():
            stored = checkpoint_weights.stored_value(*last.find(name, last_label), name)
            description = averaged.get(name)
            if description:
                # The run's own average is at least float32, whatever its snapshots are.
                mixed_dtype = torch.promote_types(stored.spec.dtype or torch.float32, torch.float32)
                model_dtype = dtype_named(description.dtype) if description.dtype else mixed_dtype
                spec = stored.spec._replace(dtype=model_dtype)  # the export's default dtype
                read = partial(shared_mix.take, index, name, mixed_dtype)
                values[key] = LazyValue(spec, read, is_average=True, is_buffer=description.buffer)
            elif not tracked_only:
                values[key] = stored
        if not tracked_only:  # add the modules' extra state
            for slot, flat_key in last.reader.children("extra").items():
                key = str(slot)
                values[key] = checkpoint_weights.stored_value(last.reader, flat_key, key)
        return values

    position = Position(mixtures[0].step, last_point.origin)
    return Synthesized([values_for(index) for index in range(len(mixtures))], last.reader, position)
