"""`Attachment`: the tie between averages and the optimizers whose steps they follow."""

from collections.abc import Iterable, Sequence
from itertools import count

from torch.utils.hooks import RemovableHandle

from ..torch import overwriting

_numbers = count()


class Attachment:
    """Ties one or several averages to optimizers, from `attach()` or a trainer's start to `end()`.

    Attributes:
        number: Higher for a later attachment.
        is_by_trainer: Whether a trainer's batches step the averages, in place of optimizer hooks.
        was_reported_standing: Whether the user was warned that a newer average has replaced these.
    """

    def __init__(
        self,
        optimizers: Iterable[object],
        hooks: Sequence[RemovableHandle] = (),
        is_by_trainer: bool = False,
    ) -> None:
        self.number = next(_numbers)
        self.is_by_trainer = is_by_trainer
        self.was_reported_standing = False
        self._hooks = hooks
        self._has_ended = False
        self._optimizers: dict[int, object] = {}
        self.set_optimizers(optimizers)

    @property
    def has_ended(self) -> bool:
        return self._has_ended

    @property
    def optimizers(self) -> list[object]:
        """The optimizers, with each container or proxy through which the user may reach them."""
        return list(self._optimizers.values())

    def set_optimizers(self, optimizers: Iterable[object]) -> None:
        self._optimizers = {id(optimizer): optimizer for optimizer in optimizers}

    def lists(self, optimizer: object) -> bool:
        return id(optimizer) in self._optimizers

    def end(self) -> None:
        """Remove the hooks and let go of the optimizers. Calling it again does nothing."""
        for hook in self._hooks:
            hook.remove()
        # With the hooks gone, nothing else would make a step wait for an overlapped update.
        overwriting.wait_for_readers()
        self._has_ended, self._hooks, self._optimizers = True, (), {}
