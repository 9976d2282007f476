"""The start of an average: which weights it begins from, if some are loaded after it is made.

[Note: the start]
Until its first step, an average that was given no weights is the live model. It starts from the
weights just before that optimizer step. The rule holds for each tensor by itself: one that a load
gave no average for is live too, which its record's `follows_live` says.

Readers take such a tensor from the model, so its shadow matters only at the first step. A `Start`
keeps the shadow ready for that: it copies the model after each load and before an optimizer step.
"""

from collections.abc import Hashable, Iterable

from torch import nn

from ..model import swap
from ..model.load_hooks import LoadHooks
from ..model.scan import Entry, Scan, SlotId
from ..shadow.shadow import Shadow
from ..teacher.teacher import Teacher
from ..torch import dtensor, overwriting, step_internals
from ..torch.layouts import sharded_alike


class Start:
    """Keeps the shadow equal to the model until the first optimizer step.

    So weights that are loaded after `EMA(...)` become the starting point. An average has a new
    `Start` after each reset or load.
    """

    def __init__(self, shadow: Shadow, teacher: Teacher | None, scan: Scan) -> None:
        self._shadow, self._teacher = shadow, teacher
        entries = scan.entries if teacher else shadow.tracked(scan)
        self._entries = {slot_id: entry for entry in entries for slot_id in entry.slot_ids}
        self._optimizers: set[Hashable] = set()  # those that have stepped since the last copy
        self.hooks = LoadHooks((each for entry in entries for each in entry.owners), self._on_load)

    def _on_load(self, module: nn.Module, slot_ids: list[SlotId]) -> None:
        if not swap.over([module]):  # or else the end of the swap will undo this load
            self._optimizers = set()
            self._follow(
                {self._entries[slot_id] for slot_id in slot_ids if slot_id in self._entries}
            )

    def before_step(self, optimizer: Hashable) -> None:
        """Several optimizers may make one step together. It begins when one of them comes again."""
        if optimizer in self._optimizers or not self._optimizers:
            self._optimizers = set()
            # During a backward pass, FSDP2 would not survive the resharding of a scan.
            if step_internals.in_backward():
                self._follow(set(self._entries.values()), into_teacher=False)
            else:
                if self._teacher:
                    self._teacher.prepare()
                scan = self._shadow.rescan()
                self._shadow.join(scan, follows_live=True)
                tracked = self._shadow.tensors  # other buffers reach a teacher with the updates
                self._follow([e for e in scan.entries if e.name in tracked or not e.is_buffer])
        self._optimizers.add(optimizer)

    def _follow(self, entries: Iterable[Entry], into_teacher: bool = True) -> None:
        if self._teacher and into_teacher:
            self._teacher.follow(entries)  # first, since it may find that the teacher was loaded
        copies = []
        for entry in entries:
            record, live = self._shadow.by_name.get(entry.name), entry.present
            is_ours = (
                record and record.follows_live and not self._shadow.is_stored_in_teacher(entry)
            )
            if (
                record
                and is_ours
                and live is not None
                and sharded_alike(record.shadow_tensor, live)
            ):
                copies.append((dtensor.local(record.shadow_tensor), dtensor.local(live)))
        overwriting.overwrite_all(copies)
