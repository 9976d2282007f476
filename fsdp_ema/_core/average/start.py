"""The rule of the start.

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
from ..model.scan import Entry, Place, Scan
from ..shadow.shadow import Shadow
from ..teacher.teacher import Target
from ..torch import dtensor, overwriting, step_internals
from ..torch.layouts import sharded_alike


class Start:
    """It lasts from the making, a reset or a load of an average until its next step."""

    def __init__(self, shadow: Shadow, target: Target | None, scan: Scan) -> None:
        self._shadow, self._target = shadow, target
        entries = scan.entries if target else shadow.tracked(scan)
        self._entries = {place: entry for entry in entries for place in entry.places}
        self._optimizers: set[Hashable] = set()  # those that have stepped since the last copy
        self.hooks = LoadHooks((each for entry in entries for each in entry.owners), self._on_load)

    def _on_load(self, module: nn.Module, places: list[Place]) -> None:
        if not swap.over([module]):  # or else the end of the swap will undo this load
            self._optimizers = set()
            self._follow({self._entries[place] for place in places if place in self._entries})

    def before_step(self, optimizer: Hashable) -> None:
        """Several optimizers may make one step together. It begins when one of them comes again."""
        if optimizer in self._optimizers or not self._optimizers:
            self._optimizers = set()
            if (
                step_internals.in_backward()
            ):  # where FSDP2 would not survive the resharding of a scan
                self._follow(set(self._entries.values()), into_target=False)
            else:
                if self._target:
                    self._target.prepare()
                scan = self._shadow.rescan()
                self._shadow.join(scan, follows_live=True)
                tracked = self._shadow.tensors  # other buffers reach a target with the updates
                self._follow([e for e in scan.entries if e.name in tracked or not e.is_buffer])
        self._optimizers.add(optimizer)

    def _follow(self, entries: Iterable[Entry], into_target: bool = True) -> None:
        if self._target and into_target:
            self._target.follow(entries)  # first, since it may find that the target was loaded
        copies = []
        for entry in entries:
            record, live = self._shadow.by_name.get(entry.name), entry.present
            is_ours = record and record.follows_live and not self._shadow.is_in_target(entry)
            if record and is_ours and live is not None and sharded_alike(record.average, live):
                copies.append((dtensor.local(record.average), dtensor.local(live)))
        overwriting.overwrite_all(copies)
