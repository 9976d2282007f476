"""A copy from the model into the shadow that can be made again with no new scan of the model."""

from collections.abc import Sequence

import torch

from ..model.scan import Entry, Scan
from ..torch import dtensor, overwriting
from .shadow import Shadow


class RepeatedCopy:
    """Copies the live tensors of `entries` into the shadow, for as long as neither has changed."""

    def __init__(self, shadow: Shadow, scan: Scan, entries: Sequence[Entry]) -> None:
        self._shadow, self._shadow_tensors = shadow, shadow.tensors
        self._watch = shadow.watch(scan, entries)
        self._positions = [self._watch.index[entry.name] for entry in entries]
        self._destinations = [dtensor.local(shadow.tensors[entry.name]) for entry in entries]
        self._crosses_devices = any(
            destination.device != dtensor.local(entry.tensor).device
            for destination, entry in zip(self._destinations, entries, strict=True)
        )

    @torch.no_grad()
    def try_to_run(self) -> bool:
        """Make the copy. Return False, with nothing copied, if the model needs a new scan."""
        shards = self._watch.shards()
        if shards is None or self._shadow.tensors is not self._shadow_tensors:
            return False
        sources = [shards[position] for position in self._positions]
        overwriting.copy_planned(self._destinations, sources, self._crosses_devices)
        return True
