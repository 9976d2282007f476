"""Fitting the profiles of stored power averages to another one (Karras et al. 2024).

See [Note: post-hoc averages] for the words.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import warn
from ..schedules import Power
from .snapshot import Point, Profile

# A fit is poor if its error, as `Mixture.error` defines it, is above this.
POOR_FIT = 0.01
# The time of a fit grows with the cube of its points. So a long run's fit takes only this many of
# the latest points, which narrow averages need, and up to as many again spread over the rest.
_RECENT = 128


class _Fit(NamedTuple):
    """The result of the least-squares fit. The fields are those of `Mixture`."""

    shares: list[float]
    error: float


def _inner_products(profiles: Sequence[Profile]) -> Tensor:
    """Return the matrix with the integral of the product of each pair of profiles.

    Each profile is scaled to an integral of 1. If profile `b` ends no earlier than `a`, the entry
    is `(gamma_a + 1) (gamma_b + 1) (end_a / end_b)^gamma_b / ((gamma_a + gamma_b + 1) end_b)`.
    """
    end, gamma = torch.tensor(profiles, dtype=torch.float64, device="cpu").unbind(1)
    # These are columns, so that they broadcast against `end` and `gamma` to all pairs.
    row_end = end[:, None]
    row_gamma = gamma[:, None]
    earlier_end = torch.minimum(row_end, end)
    later_end = torch.maximum(row_end, end)
    later_gamma = torch.where(row_end > end, row_gamma, gamma)
    overlap = (earlier_end / later_end) ** later_gamma
    return (row_gamma + 1) * (gamma + 1) * overlap / ((row_gamma + gamma + 1) * later_end)


def _fit_profiles(stored: Sequence[Profile], wanted: Profile) -> _Fit:
    """Find the shares of the `stored` profiles whose sum is closest to `wanted`."""
    products = _inner_products([*stored, wanted])  # the last row and column are for `wanted`
    # Scale each profile to a norm of 1, so that the solver weighs early and late profiles alike.
    norms = products.diagonal().sqrt()
    cosines = products / norms / norms[:, None]
    among_stored = cosines[:-1, :-1]
    with_wanted = cosines[:-1, -1:]
    solution = torch.linalg.lstsq(among_stored, with_wanted, driver="gelsd").solution
    shares = solution[:, 0] / norms[:-1]
    shares /= shares.sum()

    # These coefficients stand for the profile `mixture - wanted`, whose norm is the error.
    residual = torch.cat([shares, -shares.new_ones(1)])
    squared_distance = (residual @ products @ residual).clamp(min=0)
    error = squared_distance.sqrt() / norms[-1]
    return _Fit(shares.tolist(), float(error))


def _points_to_fit(points: Sequence[Point]) -> list[Point]:
    """Choose the points that a fit uses. `points` are in order, up to the last one needed."""
    origin = points[-1].origin
    by_end: dict[int, Point] = {}
    for point in points:
        # A point with another origin is from before a reset, so it belongs to another average.
        if point.origin != origin:
            continue
        # With `update_every`, several points can hold the same averages. Keep the last of them.
        end = point.averaged_steps(point.step)
        if end:
            by_end[end] = point
    chosen = list(by_end.values())
    if len(chosen) <= 2 * _RECENT:
        return chosen
    older = chosen[:-_RECENT]
    recent = chosen[-_RECENT:]
    stride = math.ceil(len(older) / _RECENT)
    return older[::stride] + recent


def _profiles_of(points: Sequence[Point]) -> list[Profile]:
    return [profile for point in points for profile in point.profiles()]


class Mixture(NamedTuple):
    """The share of each stored average in a wanted average.

    Attributes:
        sigma_rel: The width of the wanted average.
        step: The training step of the wanted average.
        points: The points whose averages are mixed, in the order of their steps.
        shares: One number for each average of each point, in that order. Their sum is 1.
        wanted: The profile of the wanted average.
        error: The distance of the mixed profile from `wanted`, divided by the norm of `wanted`.
    """

    sigma_rel: float
    step: int
    points: list[Point]
    shares: list[float]
    wanted: Profile
    error: float

    @classmethod
    def fit(cls, points: Sequence[Point], sigma_rel: float, step: int) -> "Mixture":
        """Fit the `Power(sigma_rel)` average at `step` to a run's `points`, which are in order."""
        # The first point at or after `step` is the last one that the fit needs.
        last_index = next((index for index, point in enumerate(points) if point.step >= step), None)
        if last_index is None:
            raise ValueError(
                f"step={step} is past the run's last known step, {points[-1].step}. "
                "Ask for that step or an earlier one."
            )
        last = points[last_index]
        end = last.averaged_steps(step)
        if not end:
            raise ValueError(
                f"Nothing was averaged by step {step}: averaging starts after step "
                f"{last.origin}. Ask for a later step."
            )
        chosen = _points_to_fit(points[: last_index + 1])
        wanted = Profile(end, gamma=Power(sigma_rel).exponent - 1)
        fit = _fit_profiles(_profiles_of(chosen), wanted)
        return cls(sigma_rel, step, chosen, fit.shares, wanted, fit.error)

    def warn_if_poor(self) -> None:
        """Warn if the error is above `POOR_FIT`, and say what the fit had to work with."""
        if self.error <= POOR_FIT:
            return
        stored = _profiles_of(self.points)
        widths = sorted({round(Power(gamma=profile.gamma).sigma_rel or 0, 6) for profile in stored})
        times = {profile.end for profile in stored}
        wanted_width = Power(gamma=self.wanted.gamma).sigma_rel
        warn(
            f"The fit for sigma_rel={wanted_width:.4g} is poor: its profile "
            f"error is {self.error:.3g}, where {POOR_FIT} or less is good. It has "
            f"{len(times)} snapshot times of sigma_rels {widths}. Ask for a "
            "sigma_rel nearer to those and for the step of a snapshot, or train with a smaller "
            "snapshot_every."
        )
