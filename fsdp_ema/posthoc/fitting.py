"""Fitting the profiles of stored power averages to another one (Karras et al. 2024).

A profile is the share that each training step has in an average.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import warn
from ..schedules import Power
from .snapshot import Point, Profile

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


# The time of a fit grows with the cube of its snapshots. So it takes this many of the latest, which
# narrow averages need, and as many spread over the rest.
_RECENT = 128


class Mixture(NamedTuple):
    """The share of each stored average in the wanted one."""

    sigma_rel: float
    step: int
    points: list[Point]
    shares: list[float]
    wanted: Profile
    error: float

    @classmethod
    def fit(cls, points: Sequence[Point], sigma_rel: float, step: int) -> "Mixture":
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
