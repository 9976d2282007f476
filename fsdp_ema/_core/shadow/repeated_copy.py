"""`RepeatedCopy`: a copy from the model into the shadow that can run again with no new scan."""

from collections.abc import Sequence

import torch

from ..model.scan import Entry, Scan
from ..torch import dtensor, overwriting
from .shadow import Shadow


class RepeatedCopy:
    """A planned copy of the live tensors of `entries` into their shadow tensors.

    Tensors that follow the model are copied before every optimizer step. The plan spares each of
    those steps a scan. It holds for as long as the model and the shadow keep their tensors.
    """

    def __init__(self, shadow: Shadow, scan: Scan, entries: Sequence[Entry]) -> None:
        self._shadow = shadow
        # The shadow replaces this dict whenever it gains, loses or moves a tensor.
        self._planned_tensors = shadow.tensors
        self._watch = shadow.watch(scan, entries)
        # The position of each entry's shard in the list that the watch returns.
        self._positions = [self._watch.index[entry.name] for entry in entries]
        self._destinations = [dtensor.local(shadow.tensors[entry.name]) for entry in entries]
        self._crosses_devices = any(
            destination.device != dtensor.local(entry.tensor).device
            for destination, entry in zip(self._destinations, entries, strict=True)
        )

    @torch.no_grad()
    def try_to_run(self) -> bool:
        """Make the copy. Return False, with nothing copied, if the plan no longer holds."""
        live_shards = self._watch.shards()
        if live_shards is None:  # the model needs a new scan
            return False
        if self._shadow.tensors is not self._planned_tensors:
            return False
        sources = [live_shards[position] for position in self._positions]
        overwriting.copy_planned(self._destinations, sources, self._crosses_devices)
        return True
