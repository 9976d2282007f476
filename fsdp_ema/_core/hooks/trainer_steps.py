"""Updating an average when a trainer ends a batch, in place of `attach()`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..average.attachment import Attachment
from ..average.average import Average
from .optimizers import with_proxies


class TrainerSteps:
    """Ties an average to a trainer, which says when to step and may change its optimizers."""

    def __init__(self, average: Average, optimizers: Sequence[Any]) -> None:
        self._average = average
        self._attachment = Attachment(with_proxies(optimizers), is_by_trainer=True)
        average.attach(self._attachment)

    def follow(self, optimizers: Sequence[Any]) -> None:
        self._attachment.set_optimizers(with_proxies(optimizers))

    def end_batch(self, otherwise: Callable[[], bool]) -> None:
        """Step if tracked weights were stepped. If no optimizer of torch's has, ask `otherwise`."""
        log = self._average.optimizer_log
        steps = log.total_steps()
        has_stepped = otherwise() if steps is None else steps > 0
        if has_stepped:
            self._average.advance(None, None)
        log.forget_steps()

    def remove(self) -> None:
        self._attachment.end()
