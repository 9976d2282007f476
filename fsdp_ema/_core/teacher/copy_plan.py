"""The plan of one refresh of a teacher: its tensors, sorted by where their values come from."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress, repeat

import torch
from torch import Tensor

from ..model.pairs import Pair
from ..model.scan import Scan, SlotId
from ..model.watch import Watch
from ..torch import aliasing, dtensor, overwriting, version_counters
from .pairing import Paired


@dataclass
class Copies:
    """A list of shards to copy into the teacher, each with its source."""

    pairs: list[Pair] = field(default_factory=list)
    destinations: list[Tensor] = field(default_factory=list)
    sources: list[Tensor] = field(default_factory=list)
    _crosses_devices: bool = False

    def add(self, pair: Pair, source: Tensor) -> None:
        self.pairs.append(pair)
        self.destinations.append(dtensor.local(pair.copy.tensor).data)
        self.sources.append(dtensor.local(source).detach())
        self._crosses_devices |= self.destinations[-1].device != self.sources[-1].device

    def run(self, but_for: Collection[str] = ()) -> None:
        """`but_for` are names in the model."""
        wanted = (
            [pair.original.name not in but_for for pair in self.pairs] if but_for else repeat(True)
        )
        destinations = list(compress(self.destinations, wanted))
        sources = list(compress(self.sources, wanted))
        overwriting.copy_planned(destinations, sources, self._crosses_devices)


class CopyPlan:
    """The copies that bring a teacher up to date. Make a new plan once `still_holds()` fails."""

    def __init__(self, model: Scan, paired: Paired, shadow_tensors: Mapping[str, Tensor]) -> None:
        self.model, self.scan, self.pairs = model, paired.scan, paired.pairs
        self.shadow_tensors = shadow_tensors
        self.from_shadow = Copies()
        self.tracked_from_live = Copies()  # in place of the above, before `start_step`
        self.from_live = Copies()  # buffers, and parameters that are trained but not averaged
        self.frozen: list[Pair] = []
        self.by_original: dict[SlotId, list[Pair]] = defaultdict(list)
        self.views = {pair.copy.slot_id: aliasing.view_of(pair.copy.tensor) for pair in self.pairs}
        self.is_new = True  # until an update has used it
        for pair in paired.pairs:
            copy, original = pair
            self.by_original[original.slot_id].append(pair)
            shadow_tensor = shadow_tensors.get(original.name)
            if shadow_tensor is not None:
                self.tracked_from_live.add(pair, original.tensor)
                if not aliasing.is_same(shadow_tensor, copy.tensor):
                    self.from_shadow.add(pair, shadow_tensor)
            elif _changes_seldom(pair, self.scan):
                self.frozen.append(pair)
            else:
                self.from_live.add(pair, original.tensor)

        plain = [pair for pair in paired.pairs if not dtensor.is_quantized(pair.copy.tensor)]
        frozen_originals = [pair.original for pair in self.frozen]
        self._watches = (
            Watch(paired.scan, [pair.copy for pair in plain]),
            Watch(model, [pair.original for pair in plain], frozen_originals + paired.shared),
        )
        self._frozen = [
            t
            for original in frozen_originals
            for t in version_counters.with_versions(original.tensor)
        ]
        self._frozen_versions = version_counters.versions(self._frozen)
        copies = (pair.copy.tensor for pair in paired.pairs)
        self.needing_care = list(filter(overwriting.needs_care_before_a_write, copies))

        # The version counters of all parameters are in one list, which an update compares at once.
        self.parameters = [pair for pair in self.pairs if not pair.copy.is_buffer]
        self._counted: list[Tensor] = []
        self._spans: dict[Pair, slice] = {}
        for pair in self.parameters:
            first = len(self._counted)
            self._counted += version_counters.with_versions(pair.copy.tensor)
            self._spans[pair] = slice(first, len(self._counted))
        self._versions = version_counters.versions(self._counted)
        moving = self.tracked_from_live.pairs + self.from_live.pairs
        self._moving = [
            t for pair in moving for t in version_counters.with_versions(pair.copy.tensor)[:1]
        ]
        self._written_spans = [self._spans[pair] for pair in moving if pair in self._spans]
        if self.scan.modes.may_rewrite(self.scan.modules):  # a change of mode may write any tensor
            self._written_spans = [slice(None)]

    def teacher_copies(self) -> dict[str, Tensor]:
        """For each average that has just one copy in the teacher, that copy."""
        copies = zip(self.from_shadow.pairs, self.from_shadow.destinations, strict=True)
        return {
            p.original.name: into
            for p, into in copies
            if len(self.by_original[p.original.slot_id]) == 1
        }

    def still_holds(self) -> bool:
        """Whether no tensor was replaced or unfrozen, and no frozen one was written."""
        if any(watch.shards() is None for watch in self._watches):
            return False
        return version_counters.versions(self._frozen) == self._frozen_versions

    def filled(self, among: Iterable[Pair] | None) -> list[Pair]:
        """The teacher's parameters that were written in place since their versions were noted."""
        if among is None and version_counters.versions(self._counted) == self._versions:
            return []
        spans = {pair: self._spans.get(pair, slice(0)) for pair in among or self.parameters}
        return [
            pair
            for pair, span in spans.items()
            if version_counters.versions(self._counted[span]) != self._versions[span]
        ]

    def note_versions(self, pairs: Iterable[Pair]) -> None:
        for pair in self._spans.keys() & pairs:
            span, now = self._spans[pair], version_counters.with_versions(pair.copy.tensor)
            if len(now) == len(self._counted[span]):
                self._counted[span] = now  # a load with assign=True replaces the tensor
            self._versions[span] = version_counters.versions(self._counted[span])

    def note_update(self) -> None:
        """Count our write, so that autograd refuses a backward pass that needs the old values."""
        torch.autograd.graph.increment_version(self._moving)
        for span in self._written_spans:
            self._versions[span] = version_counters.versions(self._counted[span])
        self.is_new = False


def _changes_seldom(pair: Pair, teacher: Scan) -> bool:
    tensor = pair.original.tensor
    if dtensor.is_quantized(tensor):
        return True
    if teacher.modes.may_rewrite(pair.copy.owners):
        return False  # or merging and unmerging would add a rounding error at each update
    # A tensor that was made in inference mode does not count its writes.
    return not (pair.original.is_buffer or pair.original.requires_grad or tensor.is_inference())
