"""The plan of one refresh of a target: its tensors, sorted by where their values come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from .._base import internals, memory, sharding
from .._model.copying import Pair
from .._model.scan import Scan
from .._model.watch import Watch
from .pairing import Paired


@dataclass
class Copies:
    """Shards to copy, with one multi-tensor call."""

    pairs: list[Pair] = field(default_factory=list)
    destinations: list[Tensor] = field(default_factory=list)
    sources: list[Tensor] = field(default_factory=list)

    def add(self, pair: Pair, source: Tensor) -> None:
        self.pairs.append(pair)
        self.destinations.append(sharding.local(pair.copy.tensor).detach())
        self.sources.append(sharding.local(source).detach())

    def run(self) -> None:
        internals.foreach_copy(self.destinations, self.sources)


class TargetPlan:
    """It is good for as long as `still_holds()`."""

    def __init__(self, model: Scan, paired: Paired, averages: Mapping[str, Tensor]) -> None:
        self.model, self.scan, self.pairs = model, paired.scan, paired.pairs
        self.averages = averages
        self.from_shadow = Copies()
        self.tracked_from_live = Copies()  # in place of the above, before `start_step`
        self.from_live = Copies()  # buffers, and parameters that are trained but not averaged
        self.frozen: list[Pair] = []
        self.stored: set[Pair] = set()
        for pair in paired.pairs:
            copy, origin = pair
            average = averages.get(origin.name)
            if average is not None:
                self.tracked_from_live.add(pair, origin.tensor)
                if memory.is_same(average, copy.tensor):
                    self.stored.add(pair)
                else:
                    self.from_shadow.add(pair, average)
            elif _changes_seldom(pair):
                self.frozen.append(pair)
            else:
                self.from_live.add(pair, origin.tensor)

        plain = [pair for pair in paired.pairs if not sharding.is_encoded(pair.copy.tensor)]
        frozen_origins = [pair.origin for pair in self.frozen]
        self._watches = (
            Watch(paired.scan, [pair.copy for pair in plain]),
            Watch(model, [pair.origin for pair in plain], frozen_origins + paired.shared),
        )
        # A write through a DTensor counts on the DTensor, and one through its shard on the shard.
        self._versioned: list[Tensor] = []
        for origin in frozen_origins:
            self._versioned += origin.tensor, sharding.local(origin.tensor)
        self._versions = internals.versions(self._versioned)
        copies = (pair.copy.tensor for pair in paired.pairs)
        self._needing_care = list(filter(sharding.needs_care_before_a_write, copies))

    def still_holds(self) -> bool:
        """Whether no tensor was replaced or unfrozen, and no frozen one was written."""
        if any(watch.shards() is None for watch in self._watches):
            return False
        return internals.versions(self._versioned) == self._versions

    def prepare_to_write(self) -> None:
        self.scan.prepare_to_overwrite(self._needing_care)


def _changes_seldom(pair: Pair) -> bool:
    tensor = pair.origin.tensor
    if sharding.is_encoded(tensor):
        return True
    # A tensor that was made in inference mode does not count its writes.
    return not (pair.origin.is_buffer or pair.origin.requires_grad or tensor.is_inference())
