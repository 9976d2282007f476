"""`Start`: the hooks and the plan that an average needs only while tensors follow the model."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from torch import nn

from ..model.load_hooks import LoadHooks
from ..model.scan import Entry, SlotId
from ..shadow.repeated_copy import RepeatedCopy


class Start:
    """Notices loads into the model, and the beginning of each training step.

    An average has one for as long as a tensor is in the phase FOLLOWING.

    Attributes:
        last_copy: The copy that was made before the last optimizer step, to be made again.
    """

    def __init__(
        self, entries: Sequence[Entry], on_load: Callable[[nn.Module, list[SlotId]], None]
    ) -> None:
        self.entries = entries
        self.last_copy: RepeatedCopy | None = None
        self._by_slot = {slot_id: entry for entry in entries for slot_id in entry.slot_ids}
        self._stepped: set[Hashable] = set()  # the optimizers of the present training step
        self._hooks = LoadHooks((owner for entry in entries for owner in entry.owners), on_load)

    def entries_at(self, slot_ids: Iterable[SlotId]) -> set[Entry]:
        return {self._by_slot[slot_id] for slot_id in slot_ids if slot_id in self._by_slot}

    def continues_step(self, optimizer: Hashable) -> bool:
        """Tell whether `optimizer` joins a training step that another optimizer has begun.

        Several optimizers may make one step together. The next begins when one of them comes again.
        """
        return bool(self._stepped) and optimizer not in self._stepped

    def note_step(self, optimizer: Hashable) -> None:
        if not self.continues_step(optimizer):
            self._stepped.clear()
        self._stepped.add(optimizer)

    def forget_step(self) -> None:
        """Let the next optimizer begin a new training step, whichever it is."""
        self._stepped.clear()

    def remove_hooks(self) -> None:
        self._hooks.remove()
