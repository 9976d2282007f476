"""Making an average of any length from snapshots."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.arguments import dtype_named
from .._base.storage.interface import Location
from .._export.weights import Lazy, Term, Values, WeightedMeans
from ..checkpoint import weights as stored
from ..checkpoint.reader import Reader
from ..errors import warn
from ..schedules import Power
from .snapshots import History, Point, Profile, Snapshot

# Fitting the profiles of stored power averages to another one (Karras et al. 2024).
#
# A profile is the share that each training step has in an average.


POOR_FIT = 0.01


def _inner_products(profiles: Sequence[Profile]) -> Tensor:
    end, gamma = torch.tensor(profiles, dtype=torch.float64, device="cpu").unbind(1)
    later = torch.maximum(end[:, None], end)
    later_gamma = torch.where(end[:, None] > end, gamma[:, None], gamma)
    overlap = (torch.minimum(end[:, None], end) / later) ** later_gamma
    return (gamma[:, None] + 1) * (gamma + 1) * overlap / ((gamma[:, None] + gamma + 1) * later)


def _fit_profiles(stored: Sequence[Profile], wanted: Profile) -> tuple[list[float], float]:
    """Weights that sum to 1, and the distance of their mix from `wanted` as a share of its norm."""
    products = _inner_products([*stored, wanted])
    # At unit norm the solver weighs early and late profiles alike.
    norms = products.diagonal().sqrt()
    cosines = products / norms / norms[:, None]
    solution = torch.linalg.lstsq(cosines[:-1, :-1], cosines[:-1, -1:], driver="gelsd").solution
    weights = solution[:, 0] / norms[:-1]
    weights /= weights.sum()
    residual = torch.cat([weights, -weights.new_ones(1)])
    error = (residual @ products @ residual).clamp(min=0).sqrt() / norms[-1]
    return weights.tolist(), float(error)


def _warn_if_poor(stored: Sequence[Profile], wanted: Profile, error: float) -> None:
    if error <= POOR_FIT:
        return
    widths = sorted({round(Power(gamma=each.gamma).sigma_rel or 0, 6) for each in stored})
    warn(
        f"The fit for sigma_rel={Power(gamma=wanted.gamma).sigma_rel:.4g} is poor: its profile "
        f"error is {error:.2g}, where {POOR_FIT} or less is good. It has "
        f"{len({each.end for each in stored})} snapshot times of sigma_rels {widths}. Ask for a "
        "sigma_rel nearer to those and for the step of a snapshot, or train with a smaller "
        "snapshot_every."
    )


# An average of any length from snapshots: one fit and one mix, for the run and for the command.


# For a point and the label of one of its averages: the call that reads a tensor of that, by name.
Opener = Callable[[Point, str], Callable[[str], Tensor]]
# The time of a fit grows with the cube of its snapshots. So it takes this many of the latest, which
# narrow averages need, and as many spread over the rest.
_RECENT = 128


class Recipe(NamedTuple):
    """The share of each stored average in the wanted one."""

    sigma_rel: float
    step: int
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
                "Ask for that step or an earlier one."
            )
        if not points[last].end(step):
            raise ValueError(
                f"Nothing was averaged by step {step}: averaging starts after step "
                f"{points[last].origin}. Ask for a later step."
            )
        by_length: dict[int, Point] = {}
        for point in points[: last + 1]:
            # Before a reset, time was counted from another origin.
            if point.origin == points[last].origin and point.end(point.step):
                by_length[point.end(point.step)] = point  # the last of those with equal averages
        chosen = list(by_length.values())
        if len(chosen) > 2 * _RECENT:
            older, recent = chosen[:-_RECENT], chosen[-_RECENT:]
            chosen = older[:: math.ceil(len(older) / _RECENT)] + recent
        wanted = Profile(points[last].end(step), Power(sigma_rel).exponent - 1)
        shares, error = _fit_profiles([p for point in chosen for p in point.profiles()], wanted)
        return cls(sigma_rel, step, chosen, shares, wanted, error)

    def warn_if_poor(self) -> None:
        known = [profile for point in self.points for profile in point.profiles()]
        _warn_if_poor(known, self.wanted, self.error)


def mix(
    recipes: Sequence[Recipe], names: Iterable[str], open_average: Opener
) -> list[dict[str, Tensor]]:
    """These tensors of each wanted average, in float64. The recipes must be for one step.

    It goes through the snapshots once, from the last, whose values are the anchor of the sums.
    """
    # For each stored average, from the last: its share in each of the wanted ones.
    shares_from_last = zip(*(reversed(recipe.shares) for recipe in recipes), strict=True)
    means: dict[str, WeightedMeans] = {}
    for point in reversed(recipes[0].points):
        labels = reversed(point.gammas)
        averages = [(open_average(point, label), next(shares_from_last)) for label in labels]
        for name in names:
            terms = [Term(read(name), shares) for read, shares in averages]
            if name not in means:
                means[name] = WeightedMeans(terms.pop(0).tensor, len(recipes))
            means[name].add(terms)
    results = {name: mean.results() for name, mean in means.items()}
    return [{name: each[n] for name, each in results.items()} for n in range(len(recipes))]


class _SharedMix:
    """Mixes a tensor for all recipes when the first asks for it, and keeps it for the others."""

    def __init__(self, recipes: Sequence[Recipe], open_average: Opener) -> None:
        self._recipes, self._open_average = recipes, open_average
        self._waiting: dict[tuple[int, str], Tensor] = {}

    def take(self, number: int, name: str, dtype: torch.dtype) -> Tensor:
        if (number, name) not in self._waiting:
            for each, mixed in enumerate(mix(self._recipes, [name], self._open_average)):
                self._waiting[each, name] = mixed[name].to(dtype)
        return self._waiting.pop((number, name))


def from_directory(
    directory: Location, sigma_rels: Sequence[float], step: int | None, tracked_only: bool
) -> tuple[list[Values], Reader]:
    """What `synthesize(...).export(...)` gives for the latest run, and its last snapshot."""
    points = History.last_saved(directory).points()
    step = points[-1].step if step is None else step
    recipes = [Recipe.fit(points, sigma_rel, step) for sigma_rel in sigma_rels]
    for recipe in recipes:
        recipe.warn_if_poor()
    opened = cache(Snapshot)
    last_point = recipes[0].points[-1]
    last, last_label = opened(last_point.folder), list(last_point.gammas)[-1]
    shared = _SharedMix(recipes, lambda at, label: partial(opened(at.folder).value, label=label))
    described = stored.average(last.reader, last_label).described
    sources = stored.refuse_computed(last.reader.models.sources["model"])

    def values_for(number: int) -> Values:
        values = {}
        for key, name in sources.items():
            lazy = stored.stored_value(*last.find(name, last_label), name)
            if item := described.get(name):
                # The run's own average is at least float32, whatever its snapshots are.
                dtype = torch.promote_types(lazy.spec.dtype or torch.float32, torch.float32)
                spec = lazy.spec._replace(dtype=dtype_named(item.dtype) if item.dtype else dtype)
                read = partial(shared.take, number, name, dtype)
                values[key] = Lazy(spec, read, is_average=True, is_buffer=item.buffer)
            elif not tracked_only:
                values[key] = lazy
        if not tracked_only:
            for slot, inner in last.reader.children("extra").items():
                values[str(slot)] = stored.stored_value(last.reader, inner, str(slot))
        return values

    return list(map(values_for, range(len(recipes)))), last.reader
