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

# The widths that a search tries first, unless the user gives others.
COARSE_WIDTHS = (0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)


class Search(NamedTuple):
    """The result of `PostHocEMA.search`.

    Args:
        ema: The best average, to swap in or export.
        sigma_rel: The width of that average.
        losses: The mean loss of each width that was tried, from the narrowest up.
    """

    ema: EMA
    sigma_rel: float
    losses: dict[float, float]


def checked_search_arguments(
    loss: object, sigma_rels: Sequence[float] | None, at_once: int
) -> dict[str, object]:
    """Check the arguments of a search, and return those that must be equal on all ranks."""
    if not callable(loss):
        raise ValueError(f"loss must be a function that takes no argument, not {loss!r}.")
    widths = None
    if sigma_rels is not None:
        if np.ndim(sigma_rels) != 1 or not len(sigma_rels):
            raise ValueError(f"sigma_rels must be None or some numbers, not {sigma_rels!r}.")
        widths = sorted({arguments.positive("sigma_rel", each) for each in sigma_rels})
        Power(widths[-1])  # raises if the widest is too wide
    return {"sigma_rels": widths, "at_once": arguments.integer("at_once", at_once, 1)}


def well_fitted(mixtures: Sequence[Mixture], kept: Container[float] = ()) -> list[Mixture]:
    """Return the mixtures whose fit is good, and those whose width is in `kept` in any case."""
    return [each for each in mixtures if each.error <= POOR_FIT or each.sigma_rel in kept]


@contextmanager
def _leaving_no_trace(parts: Sequence[nn.Module]) -> Iterator[None]:
    """Turn gradients off. On exit, restore the random states and each module's `training` flag."""
    modes = [(module, module.training) for part in parts for module in part.modules()]
    device = dtensor.compute_device(parameter for part in parts for parameter in part.parameters())
    try:
        with same_random_state(device), torch.no_grad():
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


class Candidate(NamedTuple):
    """An average whose loss has been measured.

    Attributes:
        mixture: The fit that the average was mixed by.
        shards: This rank's shards of the average.
        refitted: The tensors that `loss` has changed in the model, such as batch norm statistics.
    """

    mixture: Mixture
    shards: dict[str, Tensor]
    refitted: dict[str, Tensor]


def _refitted(scan: Scan, applied: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return copies of the model's tensors that no longer have the `applied` values."""
    changed = {}
    for name, value in applied.items():
        in_model = scan.by_name[name].tensor
        if in_model is value:
            continue
        can_compare = sharded_alike(in_model, value) and not dtensor.is_quantized(in_model)
        if can_compare and not comparing.has_values(dtensor.local(in_model), dtensor.local(value)):
            changed[name] = dtensor.clone(in_model)
    return changed


class Trials:
    """The state of a search: the loss of each width so far, and the best candidate.

    Attributes:
        losses: The mean loss over the ranks, by width.
    """

    def __init__(self, loss: Callable[[], float], parts: Sequence[nn.Module], group: Group) -> None:
        self.losses: dict[float, float] = {}
        self._loss = loss
        self._parts = parts
        self._group = group
        self._best: Candidate | None = None

    def measure(self, mixture: Mixture, shards: dict[str, Tensor], ema: EMA) -> None:
        """Collective. Record the loss of the model with `ema` applied, which holds `shards`."""
        # The user's function may make a collective call of ours, so it must run outside of one. Its
        # error is kept, and raised inside the call below, where all ranks learn of it.
        outcome: float | Exception
        refitted = {}
        try:
            with _leaving_no_trace(self._parts), ema.apply_to_model():
                outcome = float(self._loss())
                average = average_of(ema)
                scan = average.scan()
                refitted = _refitted(scan, {**swap.live_tensors_by_name(scan), **average.tensors})
        except Exception as error:
            outcome = error

        def loss_or_raise() -> float:
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        with collective.call("PostHocEMA.search", self._group) as ranks:
            local_loss = ranks.together(loss_or_raise, "get a number from loss()")
            mean = ranks.reduce([local_loss], dist.ReduceOp.SUM)[0] / ranks.size
        lowest = self.losses[self._best.mixture.sigma_rel] if self._best else math.inf
        self.losses[mixture.sigma_rel] = mean
        if math.isfinite(mean) and mean < lowest:
            self._best = Candidate(mixture, shards, refitted)

    def best(self) -> Candidate:
        """Return the candidate with the lowest loss. Raise if no loss was finite."""
        if self._best is None:
            raise EMAError(f"The loss is not finite for any width: {self.losses}. Check loss().")
        return self._best

    def widths_around_best(self) -> list[float]:
        """Return two more widths to try between the best width and each of its neighbours."""
        tried = sorted(self.losses)
        best = self.best().mixture.sigma_rel
        position = tried.index(best)
        closer = set()
        for other in tried[max(position - 1, 0) : position + 2]:
            for thirds in (1, 2):
                closer.add(round(best + (other - best) * thirds / 3, 4))
        return sorted(closer - set(tried))
