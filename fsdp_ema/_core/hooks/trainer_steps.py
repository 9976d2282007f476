"""`TrainerSteps`: updating an average when a trainer ends a batch, in place of `attach()`."""

from collections.abc import Callable, Sequence

from ..average.attachment import Attachment
from ..average.average import Average
from .optimizers import with_proxies


class TrainerSteps:
    """Attaches an average to a trainer, which reports each batch and may change its optimizers.

    The optimizers get no hooks of their own. The hook on all optimizers counts their steps, and
    `end_batch` reads that count. See [Note: the global hook].
    """

    def __init__(self, average: Average, optimizers: Sequence[object]) -> None:
        self._average = average
        self._attachment = Attachment(with_proxies(optimizers), is_by_trainer=True)
        average.attach(self._attachment)

    def set_optimizers(self, optimizers: Sequence[object]) -> None:
        """Replace the attached optimizers with those that the trainer has now."""
        self._attachment.set_optimizers(with_proxies(optimizers))

    def end_batch(self, otherwise: Callable[[], bool]) -> None:
        """Step the average once, if an optimizer has stepped tracked weights in this batch.

        Args:
            otherwise: Returns whether the batch had a step. It is asked only if no torch optimizer
                has even tried to step tracked weights, as when the trainer steps master copies.
        """
        log = self._average.optimizer_log
        optimizer_steps = log.total_steps()
        has_stepped = otherwise() if optimizer_steps is None else optimizer_steps > 0
        if has_stepped:
            self._average.advance(step=None, decay=None)
        log.forget_steps()

    def remove(self) -> None:
        """Detach the average from the trainer."""
        self._attachment.end()
