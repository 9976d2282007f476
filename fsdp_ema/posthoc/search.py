"""Choosing the width of a post-hoc average by a loss: which to try, and how each is measured."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._base import arguments
from .._base.arguments import Group
from .._comm import collective
from .._core.average.holder import average_of
from .._core.model import swap
from .._core.model.scan import Scan
from .._core.torch import comparing, dtensor
from .._core.torch.layouts import sharded_alike
from .._process.random_state import same_random_state
from ..ema import EMA
from ..errors import EMAError
from ..schedules import Power
from .fitting import POOR_FIT, Mixture

COARSE = (0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)


class Search(NamedTuple):
    """What `PostHocEMA.search` found.

    Args:
        ema: The best average, to swap in or export.
        sigma_rel: Its width.
        losses: The mean loss of each width that was tried, from the narrowest up.
    """

    ema: EMA
    sigma_rel: float
    losses: dict[float, float]


def checked_search_arguments(
    loss: object, sigma_rels: Sequence[float] | None, at_once: int
) -> dict[str, object]:
    """The arguments that all ranks have to agree on."""
    if not callable(loss):
        raise ValueError(f"loss must be a function that takes no argument, not {loss!r}.")
    widths = None
    if sigma_rels is not None:
        if np.ndim(sigma_rels) != 1 or not len(sigma_rels):
            raise ValueError(f"sigma_rels must be None or some numbers, not {sigma_rels!r}.")
        widths = sorted({arguments.positive("sigma_rel", each) for each in sigma_rels})
        Power(widths[-1])  # refuses one that is too wide
    return {"sigma_rels": widths, "at_once": arguments.integer("at_once", at_once, 1)}


def well_fitted(mixtures: Sequence[Mixture], kept: Container[float] = ()) -> list[Mixture]:
    return [each for each in mixtures if each.error <= POOR_FIT or each.sigma_rel in kept]


@contextmanager
def _leaving_no_trace(parts: Sequence[nn.Module]) -> Iterator[None]:
    """Afterwards, the random states and each module's train or eval mode are what they were."""
    modes = [(module, module.training) for part in parts for module in part.modules()]
    device = dtensor.home_device(each for part in parts for each in part.parameters())
    try:
        with same_random_state(device), torch.no_grad():
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


class Candidate(NamedTuple):
    mixture: Mixture
    shards: dict[str, Tensor]
    refitted: dict[str, Tensor]  # what `loss` has written into the model, such as statistics


def _refitted(scan: Scan, applied: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of the model's tensors that no longer have the `applied` values."""
    changed = {}
    for name, value in applied.items():
        now = scan.by_name[name].tensor
        if now is value or not sharded_alike(now, value) or dtensor.is_quantized(now):
            continue
        if not comparing.has_values(dtensor.local(now), dtensor.local(value)):
            changed[name] = dtensor.clone(now)
    return changed


class Trials:
    """The loss of each candidate so far, and the shards of the best one."""

    def __init__(self, loss: Callable[[], float], parts: Sequence[nn.Module], group: Group) -> None:
        self.losses: dict[float, float] = {}
        self._loss, self._parts, self._group = loss, parts, group
        self._best: Candidate | None = None

    def measure(self, mixture: Mixture, shards: dict[str, Tensor], ema: EMA) -> None:
        """Collective. The user's function runs outside our call, since it may make one itself."""
        outcome: float | Exception
        refitted = {}
        try:
            with _leaving_no_trace(self._parts), ema.apply_to_model():
                outcome = float(self._loss())
                average = average_of(ema)
                scan = average.scan()
                refitted = _refitted(scan, {**swap.unswapped(scan), **average.tensors})
        except Exception as error:
            outcome = error

        def own_loss() -> float:
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        with collective.call("PostHocEMA.search", self._group) as ranks:
            own = ranks.together(own_loss, "get a number from loss()")
            mean = ranks.reduce([own], dist.ReduceOp.SUM)[0] / ranks.size
        lowest = self.losses[self._best.mixture.sigma_rel] if self._best else math.inf
        self.losses[mixture.sigma_rel] = mean
        if math.isfinite(mean) and mean < lowest:
            self._best = Candidate(mixture, shards, refitted)

    def best(self) -> Candidate:
        if self._best is None:
            raise EMAError(f"The loss is not finite for any width: {self.losses}. Check loss().")
        return self._best

    def around_best(self) -> list[float]:
        """Two more widths between the best and each of its neighbours."""
        tried, best = sorted(self.losses), self.best().mixture.sigma_rel
        position = tried.index(best)
        neighbours = tried[max(position - 1, 0) : position + 2]
        closer = {
            round(best + (other - best) * part / 3, 4) for other in neighbours for part in (1, 2)
        }
        return sorted(closer - set(tried))
