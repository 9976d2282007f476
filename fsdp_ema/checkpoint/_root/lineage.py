"""Which step of a root a run goes on from. A manifest records it as `after`.

A run that loads an earlier checkpoint gives up the later ones, and `merge --steps` must not take
those. But a checkpoint may also be loaded into another model, only to look at it. So a load counts
only if the next save stores memory that the load has filled. A resume always counts.
"""

from collections import defaultdict
from collections.abc import Iterable

from torch.multiprocessing.reductions import StorageWeakRef

from ..._base.locations import Location
from ..._core.torch import aliasing


def _storages(values: Iterable[object]) -> set[StorageWeakRef]:
    return {view.storage for view in map(aliasing.view_of, values) if view}


class Lineage:
    """What this process has last saved or loaded in one root."""

    def __init__(self) -> None:
        self._step_of_the_run: int | None = None
        self._loaded_since: dict[StorageWeakRef, int] = {}

    def step_before(self, values: Iterable[object]) -> int | None:
        """Return the step that a save of `values` goes on from."""
        filled = _storages(values) & self._loaded_since.keys() if self._loaded_since else ()
        return min((self._loaded_since[each] for each in filled), default=self._step_of_the_run)

    def note_load(self, values: Iterable[object], step: int) -> None:
        self._loaded_since |= dict.fromkeys(_storages(values), step)

    def note_save_or_resume(self, step: int) -> None:
        self._step_of_the_run, self._loaded_since = step, {}


of_root: dict[Location, Lineage] = defaultdict(Lineage)
