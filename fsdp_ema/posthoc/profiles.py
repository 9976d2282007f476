"""Fitting the profiles of stored power averages to another one (Karras et al. 2024).

A profile is the share that each training step has in an average.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import warn
from ..schedules import Power

POOR_FIT = 0.01


class Profile(NamedTuple):
    """Proportional to `t ** gamma` for `t` from 0 to `end`."""

    end: int
    gamma: float


def _inner_products(profiles: Sequence[Profile]) -> Tensor:
    end, gamma = torch.tensor(profiles, dtype=torch.float64, device="cpu").unbind(1)
    later = torch.maximum(end[:, None], end)
    later_gamma = torch.where(end[:, None] > end, gamma[:, None], gamma)
    overlap = (torch.minimum(end[:, None], end) / later) ** later_gamma
    return (gamma[:, None] + 1) * (gamma + 1) * overlap / ((gamma[:, None] + gamma + 1) * later)


def fit(stored: Sequence[Profile], wanted: Profile) -> tuple[list[float], float]:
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


def warn_if_poor(stored: Sequence[Profile], wanted: Profile, error: float) -> None:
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
