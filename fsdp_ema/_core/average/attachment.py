"""`Attachment`: the link between averages and the optimizers whose steps they follow."""

from collections.abc import Iterable, Sequence
from itertools import count

from torch.utils.hooks import RemovableHandle

from ..torch import overwriting

_attachment_numbers = count()


class Attachment:
    """Links one or several averages to optimizers, from `attach()` or a trainer's start to `end()`.

    Args:
        optimizers: The optimizers, with each container or proxy through which the user may reach
            them.
        hooks: The step hooks that `end()` removes.
        is_by_trainer: Whether a trainer's batches step the averages, in place of optimizer hooks.

    Attributes:
        number: The position among all attachments of the process. A later one has a higher number.
        has_warned_of_replacement: Whether the user was warned that these averages stand still
            because a newer average has replaced them. See [Note: the global hook].
    """

    def __init__(
        self,
        optimizers: Iterable[object],
        hooks: Sequence[RemovableHandle] = (),
        is_by_trainer: bool = False,
    ) -> None:
        self.number = next(_attachment_numbers)
        self.is_by_trainer = is_by_trainer
        self.has_warned_of_replacement = False
        self._hooks = hooks
        self._has_ended = False
        self._optimizer_by_id: dict[int, object] = {}
        self.set_optimizers(optimizers)

    @property
    def has_ended(self) -> bool:
        return self._has_ended

    @property
    def optimizers(self) -> list[object]:
        """The optimizers, with each container or proxy through which the user may reach them."""
        return list(self._optimizer_by_id.values())

    def set_optimizers(self, optimizers: Iterable[object]) -> None:
        self._optimizer_by_id = {id(optimizer): optimizer for optimizer in optimizers}

    def includes(self, optimizer: object) -> bool:
        return id(optimizer) in self._optimizer_by_id

    def end(self) -> None:
        """Remove the hooks and let go of the optimizers. Calling it again does nothing."""
        for hook in self._hooks:
            hook.remove()
        # An overlapped update may still be reading the weights. With the hooks gone, nothing else
        # would make the next optimizer step wait for that update.
        overwriting.wait_for_readers()
        self._has_ended = True
        self._hooks = ()
        self._optimizer_by_id = {}
