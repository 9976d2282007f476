"""Updating an average when a trainer ends a batch, in place of `attach()`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..average.average import Engine
from .optimizers import _with_proxies


class TrainerSteps:
    """Ties an average to a trainer, which says when to step and may change its optimizers."""

    def __init__(self, engine: Engine, optimizers: Sequence[Any]) -> None:
        self._engine = engine
        self.follow(optimizers)

    def follow(self, optimizers: Sequence[Any]) -> None:
        self._engine.optimizers = [self, *_with_proxies(optimizers)]

    def end_batch(self, otherwise: Callable[[], bool]) -> None:
        """Step if tracked weights were stepped. If no optimizer of torch's has, ask `otherwise`."""
        steps = self._engine.optimizer_steps
        if steps.total() if steps else otherwise():
            self._engine.advance(None, None)
        steps.clear()

    def remove(self) -> None:
        self._engine.optimizers = []
        self._engine.optimizer_steps.clear()
