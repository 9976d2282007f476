"""`Start`: the hooks and the plan that an average needs only while tensors follow the model."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from torch import nn

from ..model.load_hooks import LoadHooks
from ..model.scan import Entry, SlotId
from ..shadow.repeated_copy import RepeatedCopy


class Start:
    """Notices loads into the model, and the beginning of each training step.

    A `Tracker` has a `Start` for as long as any tensor is in the phase FOLLOWING. At those two
    moments the tracker copies the live weights, so that averaging starts from the latest ones. See
    [Note: the life cycle].

    A *training step* is one step of each optimizer that trains the model. The next training step
    begins when an optimizer steps that has stepped in the present one already.

    Args:
        entries: The model's tensors whose loads matter.
        on_load: Called after a `load_state_dict`, with each module and the slots that were loaded.

    Attributes:
        last_copy: The plan of the copy that was made before the last training step, to be run
            again before the next. None until there has been such a copy, and with a teacher.
    """

    def __init__(
        self, entries: Sequence[Entry], on_load: Callable[[nn.Module, list[SlotId]], None]
    ) -> None:
        self.entries = entries
        self.last_copy: RepeatedCopy | None = None
        self._entry_by_slot: dict[SlotId, Entry] = {}
        modules: list[nn.Module] = []
        for entry in entries:
            self._entry_by_slot.update(dict.fromkeys(entry.slot_ids, entry))
            modules += entry.owners
        # The keys of the optimizers that have stepped in the present training step.
        self._stepped_optimizers: set[Hashable] = set()
        self._load_hooks = LoadHooks(modules, on_load)

    def entries_at(self, slot_ids: Iterable[SlotId]) -> set[Entry]:
        """Return the entries that are kept in these slots. Unknown slots are left out."""
        entry_by_slot = self._entry_by_slot
        return {entry_by_slot[slot_id] for slot_id in slot_ids if slot_id in entry_by_slot}

    def continues_training_step(self, optimizer_key: Hashable) -> bool:
        """Return whether this optimizer joins a training step that another optimizer has begun."""
        if not self._stepped_optimizers:
            return False
        return optimizer_key not in self._stepped_optimizers

    def note_optimizer_step(self, optimizer_key: Hashable) -> None:
        """Add this optimizer to the present training step, or let it begin the next."""
        if not self.continues_training_step(optimizer_key):
            self._stepped_optimizers.clear()
        self._stepped_optimizers.add(optimizer_key)

    def end_training_step(self) -> None:
        """Let the next optimizer begin a new training step, whichever optimizer that is."""
        self._stepped_optimizers.clear()

    def remove_hooks(self) -> None:
        self._load_hooks.remove()
