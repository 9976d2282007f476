"""Updating an average when a trainer ends a batch, in place of `attach()`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..average.average import Average
from .optimizers import with_proxies


class TrainerSteps:
    """Ties an average to a trainer, which says when to step and may change its optimizers."""

    def __init__(self, average: Average, optimizers: Sequence[Any]) -> None:
        self._average = average
        self.follow(optimizers)

    def follow(self, optimizers: Sequence[Any]) -> None:
        self._average.attached_optimizers = [self, *with_proxies(optimizers)]

    def end_batch(self, otherwise: Callable[[], bool]) -> None:
        """Step if tracked weights were stepped. If no optimizer of torch's has, ask `otherwise`."""
        steps = self._average.optimizer_steps
        if steps.total() if steps else otherwise():
            self._average.advance(None, None)
        steps.clear()

    def remove(self) -> None:
        self._average.attached_optimizers = []
        self._average.optimizer_steps.clear()
