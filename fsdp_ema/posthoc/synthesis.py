"""An average of any length from snapshots: one fit and one mix, for the run and for the command."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.arguments import dtype_named
from .._base.url import Location
from .._export.weighted_mean import WeightedMean
from .._export.weights import Lazy, Values
from ..checkpoint import weights as stored
from ..checkpoint.reader import Reader
from ..schedules import Power
from . import profiles
from .profiles import Profile
from .snapshots import History, Point, Snapshot

# For a point and the label of one of its averages: the call that reads a tensor of that, by name.
Opener = Callable[[Point, str], Callable[[str], Tensor]]


class Recipe(NamedTuple):
    """The share of each stored average in the wanted one."""

    points: list[Point]
    shares: list[float]
    wanted: Profile
    error: float

    @classmethod
    def fit(cls, points: Sequence[Point], sigma_rel: float, step: int) -> "Recipe":
        last = next((index for index, each in enumerate(points) if each.step >= step), None)
        if last is None:
            raise ValueError(
                f"step={step} is past the run's last known step, {points[-1].step}. "
                "Ask for that one or an earlier one."
            )
        if not points[last].end(step):
            raise ValueError(
                f"Nothing was averaged by step {step}: averaging starts after step "
                f"{points[last].origin}. Ask for a later step."
            )
        # Before a reset, time was counted from another origin.
        alike = (p for p in points[: last + 1] if p.origin == points[last].origin and p.end(p.step))
        chosen = list({point.end(point.step): point for point in alike}.values())
        wanted = Profile(points[last].end(step), Power(sigma_rel).exponent - 1)
        shares, error = profiles.fit([p for point in chosen for p in point.profiles()], wanted)
        return cls(chosen, shares, wanted, error)

    def warn_if_poor(self) -> None:
        known = [profile for point in self.points for profile in point.profiles()]
        profiles.warn_if_poor(known, self.wanted, self.error)

    def _terms(self) -> Iterator[tuple[Point, str, float]]:
        averages = [(point, label) for point in self.points for label in point.gammas]
        for (point, label), share in reversed([*zip(averages, self.shares, strict=True)]):
            yield point, label, share

    def mix(self, names: Iterable[str], open_average: Opener) -> dict[str, Tensor]:
        """These tensors of the wanted average. It goes through the points once, the last first."""
        means: dict[str, WeightedMean] = {}
        for point, label, share in self._terms():
            read = open_average(point, label)
            for name in names:
                if name in means:
                    means[name].add(read(name), share)
                else:
                    means[name] = WeightedMean(read(name))
        return {name: mean.result() for name, mean in means.items()}


def from_directory(
    directory: Location, sigma_rel: float, step: int | None, tracked_only: bool
) -> tuple[Values, Reader]:
    """What `synthesize(...).export(...)` gives for the latest run, and its last snapshot."""
    points = History.last_saved(directory).points()
    recipe = Recipe.fit(points, sigma_rel, points[-1].step if step is None else step)
    recipe.warn_if_poor()
    opened = cache(Snapshot)
    last, last_label = opened(recipe.points[-1].folder), [*recipe.points[-1].gammas][-1]
    described = stored.average(last.reader, last_label).described

    def mix(name: str, dtype: torch.dtype | None) -> Tensor:
        mixed = recipe.mix([name], lambda at, label: partial(opened(at.folder).value, label=label))
        return mixed[name].to(dtype=dtype)

    sources = last.reader.record["sources"]["model"]
    stored.refuse_computed(sources)
    values = {}
    for key, name in sources.items():
        lazy = stored.stored_value(*last.find(name, last_label), name)
        if item := described.get(name):
            spec = lazy.spec._replace(dtype=dtype_named(item["dtype"]))
            values[key] = Lazy(spec, partial(mix, name, lazy.spec.dtype), True, item["buffer"])
        elif not tracked_only:
            values[key] = lazy
    for key, inner in () if tracked_only else last.reader.children("extra").items():
        values[key] = stored.stored_value(last.reader, inner, key)
    return values, last.reader
