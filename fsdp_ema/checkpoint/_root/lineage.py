"""Tracking the step of a root that a run goes on from. A manifest records that step as `after`.

A run that loads an earlier checkpoint gives up the later checkpoints, and `merge --steps` must not
take those. But a checkpoint may also be loaded into another model, only to look at it. So a load
counts only if the next save stores memory that the load has filled. A resume always counts.
"""

from collections import defaultdict
from collections.abc import Iterable

from torch.multiprocessing.reductions import StorageWeakRef

from ..._base.locations import Location
from ..._core.torch import aliasing


def _storages(values: Iterable[object]) -> set[StorageWeakRef]:
    """Return weak references to the local storages of the `values` that have plain memory."""
    views = map(aliasing.view_of, values)
    return {view.storage for view in views if view}


class Lineage:
    """The steps that this process has last saved, resumed or loaded in one root."""

    def __init__(self) -> None:
        self._last_saved_or_resumed: int | None = None
        # Each storage that a load has filled since then, with the step that was loaded into it.
        self._loaded_step_by_storage: dict[StorageWeakRef, int] = {}

    def step_before(self, values: Iterable[object]) -> int | None:
        """Return the step that a save of `values` goes on from, or None if there is no such step.

        If loads have filled some of the values, the result is the earliest of the loaded steps.
        """
        if self._loaded_step_by_storage:
            filled = _storages(values) & self._loaded_step_by_storage.keys()
            if filled:
                return min(self._loaded_step_by_storage[storage] for storage in filled)
        return self._last_saved_or_resumed

    def note_load(self, values: Iterable[object], step: int) -> None:
        """Record that a load of `step` has filled the memory of `values`."""
        self._loaded_step_by_storage |= dict.fromkeys(_storages(values), step)

    def note_save_or_resume(self, step: int) -> None:
        """Record that the run is now at `step`, and forget the earlier loads."""
        self._last_saved_or_resumed = step
        self._loaded_step_by_storage = {}


# This process's lineage in each root, by the root's absolute location.
by_root: dict[Location, Lineage] = defaultdict(Lineage)
