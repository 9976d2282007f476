"""Making averages from a directory of snapshots alone, with no model, for the command."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from .._base.dtypes import dtype_named
from .._base.locations import Location
from .._core.average.step_rule import Position
from .._export.source import LazyValue, Values
from .._weights import checkpoint_weights
from ..checkpoint._format.reader import Reader
from .fitting import Mixture
from .history import History
from .mixing import Opener, mix
from .snapshot import Snapshot


class _SharedMix:
    """Mixes a tensor for all recipes when the first asks for it, and keeps it for the others."""

    def __init__(self, mixtures: Sequence[Mixture], open_average: Opener) -> None:
        self._mixtures, self._open_average = mixtures, open_average
        self._waiting: dict[tuple[int, str], Tensor] = {}

    def take(self, number: int, name: str, dtype: torch.dtype) -> Tensor:
        if (number, name) not in self._waiting:
            for each, mixed in enumerate(mix(self._mixtures, [name], self._open_average)):
                self._waiting[each, name] = mixed[name].to(dtype)
        return self._waiting.pop((number, name))


def from_directory(
    directory: Location, sigma_rels: Sequence[float], step: int | None, tracked_only: bool
) -> tuple[list[Values], Reader, Position]:
    """What `synthesize(...).export(...)` gives for the latest run.

    Returns the values for each width, the last snapshot, and the position of the averages.
    """
    points = History.last_saved(directory).points()
    step = points[-1].step if step is None else step
    mixtures = [Mixture.fit(points, sigma_rel, step) for sigma_rel in sigma_rels]
    for mixture in mixtures:
        mixture.warn_if_poor()
    opened = cache(Snapshot)
    last_point = mixtures[0].points[-1]
    last, last_label = opened(last_point.folder), list(last_point.gammas)[-1]
    shared = _SharedMix(mixtures, lambda at, label: partial(opened(at.folder).value, label=label))
    described = checkpoint_weights.average(last.reader, last_label).described
    sources = checkpoint_weights.refuse_computed(last.reader.models.sources["model"])

    def values_for(number: int) -> Values:
        values = {}
        for key, name in sources.items():
            lazy = checkpoint_weights.stored_value(*last.find(name, last_label), name)
            if item := described.get(name):
                # The run's own average is at least float32, whatever its snapshots are.
                dtype = torch.promote_types(lazy.spec.dtype or torch.float32, torch.float32)
                spec = lazy.spec._replace(dtype=dtype_named(item.dtype) if item.dtype else dtype)
                read = partial(shared.take, number, name, dtype)
                values[key] = LazyValue(spec, read, is_average=True, is_buffer=item.buffer)
            elif not tracked_only:
                values[key] = lazy
        if not tracked_only:
            for slot, inner in last.reader.children("extra").items():
                values[str(slot)] = checkpoint_weights.stored_value(last.reader, inner, str(slot))
        return values

    position = Position(mixtures[0].step, last_point.origin)
    return list(map(values_for, range(len(mixtures)))), last.reader, position
