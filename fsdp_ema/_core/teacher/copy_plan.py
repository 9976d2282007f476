"""The plan of one refresh of a teacher: its tensors, sorted by where their values come from.

A *refresh* is the copy into the teacher that each update makes. In each `Pair`, `copy` is the
teacher's entry and `original` is the model's. [Note: the teacher] defines *load* and *fill*.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

import torch
from torch import Tensor

from ..model.pairs import Pair
from ..model.scan import Entry, Scan, SlotId
from ..model.watch import Watch
from ..torch import aliasing, dtensor, overwriting, version_counters
from .pairing import PairedTensors


@dataclass
class CopyList:
    """A list of copies into the teacher's shards, which are made together.

    The three lists have one item for each copy.
    """

    pairs: list[Pair] = field(default_factory=list)
    destinations: list[Tensor] = field(default_factory=list)
    sources: list[Tensor] = field(default_factory=list)
    _crosses_devices: bool = False

    def add(self, pair: Pair, source: Tensor) -> None:
        """Add the copy of `source` into the teacher's tensor of `pair`."""
        destination_shard = dtensor.local(pair.copy.tensor).data
        source_shard = dtensor.local(source).detach()
        self.pairs.append(pair)
        self.destinations.append(destination_shard)
        self.sources.append(source_shard)
        self._crosses_devices |= destination_shard.device != source_shard.device

    def run(self, skipped_names: Collection[str] = ()) -> None:
        """Make the copies, except for the pairs whose name in the model is in `skipped_names`."""
        destinations = self.destinations
        sources = self.sources
        if skipped_names:
            is_wanted = [pair.original.name not in skipped_names for pair in self.pairs]
            destinations = list(compress(destinations, is_wanted))
            sources = list(compress(sources, is_wanted))
        overwriting.copy_planned(destinations, sources, self._crosses_devices)


class CopyPlan:
    """The copies that bring a teacher up to date, and the version counters that show its fills.

    A plan serves for many updates. Make a new plan once `still_holds()` returns False.

    Attributes:
        model_scan: The scan of the model that the plan was made from.
        teacher_scan: The scan of the teacher that the plan was made from.
        shadow_tensors: The shadow tensors that the plan was made for, by the model's names.
        pairs: Each tensor of the teacher that the plan covers, with the model's tensor.
        parameter_pairs: The pairs in which the teacher's tensor is a parameter.
        pairs_by_model_slot: The pairs of each entry of the model, by its `slot_id`. An entry has
            several pairs if it is tied in the model and not in the teacher.
        teacher_views: The memory that each tensor of the teacher had, by its `slot_id`.
        tracked_from_shadow: The copies of the averages. A teacher's tensor that is itself a shadow
            tensor needs no copy, and is left out.
        tracked_from_live: The copies of all tracked tensors from the model. Before `start_step`,
            these are made in place of `tracked_from_shadow`.
        untracked_from_live: The copies of the other tensors that change often: buffers, and
            parameters that are trained but not averaged.
        frozen_pairs: The remaining pairs, which are copied only when the model's tensor changes.
        tensors_to_prepare: The teacher's tensors that `prepare_to_overwrite` has to be given.
        is_new: True until an update has used the plan.
    """

    def __init__(
        self, model_scan: Scan, paired: PairedTensors, shadow_tensors: Mapping[str, Tensor]
    ) -> None:
        self.model_scan = model_scan
        self.teacher_scan = paired.teacher_scan
        self.shadow_tensors = shadow_tensors
        self.pairs = paired.pairs
        self.parameter_pairs = [pair for pair in self.pairs if not pair.copy.is_buffer]
        self.teacher_views = {
            pair.copy.slot_id: aliasing.view_of(pair.copy.tensor) for pair in self.pairs
        }
        self.is_new = True

        self.pairs_by_model_slot: dict[SlotId, list[Pair]] = defaultdict(list)
        self.tracked_from_shadow = CopyList()
        self.tracked_from_live = CopyList()
        self.untracked_from_live = CopyList()
        self.frozen_pairs: list[Pair] = []
        for pair in self.pairs:
            self.pairs_by_model_slot[pair.original.slot_id].append(pair)
            self._sort_by_source(pair)

        self._watch_for_changes(paired.shared)
        teacher_tensors = (pair.copy.tensor for pair in self.pairs)
        self.tensors_to_prepare = list(
            filter(overwriting.needs_care_before_a_write, teacher_tensors)
        )
        self._record_teacher_versions()
        self._list_refreshed_tensors()

    def _sort_by_source(self, pair: Pair) -> None:
        """Add `pair` to the copy lists that it belongs in, or to `frozen_pairs`."""
        teacher_entry, model_entry = pair
        shadow_tensor = self.shadow_tensors.get(model_entry.name)
        if shadow_tensor is not None:
            self.tracked_from_live.add(pair, model_entry.tensor)
            if not aliasing.is_same(shadow_tensor, teacher_entry.tensor):
                self.tracked_from_shadow.add(pair, shadow_tensor)
        elif _is_copied_only_on_change(pair, self.teacher_scan):
            self.frozen_pairs.append(pair)
        else:
            self.untracked_from_live.add(pair, model_entry.tensor)

    def _watch_for_changes(self, shared: list[Entry]) -> None:
        """Record what `still_holds` compares. `shared` is that of `PairedTensors`."""
        unquantized = [pair for pair in self.pairs if not dtensor.is_quantized(pair.copy.tensor)]
        frozen_in_model = [pair.original for pair in self.frozen_pairs]
        teacher_watch = Watch(self.teacher_scan, [pair.copy for pair in unquantized])
        model_watch = Watch(
            self.model_scan, [pair.original for pair in unquantized], frozen_in_model + shared
        )
        self._watches = (teacher_watch, model_watch)

        self._frozen_counters: list[Tensor] = []
        for entry in frozen_in_model:
            self._frozen_counters += version_counters.counting_tensors(entry.tensor)
        self._frozen_versions = version_counters.versions(self._frozen_counters)

    def _record_teacher_versions(self) -> None:
        """Record the versions of the teacher's parameters, which `filled_parameters` compares."""
        # The tensors that carry the version counters of all parameters are in one list, so that an
        # update can compare them at once. Each pair has a span of that list, and of `_versions`.
        self._counters: list[Tensor] = []
        self._spans: dict[Pair, slice] = {}
        for pair in self.parameter_pairs:
            start = len(self._counters)
            self._counters += version_counters.counting_tensors(pair.copy.tensor)
            self._spans[pair] = slice(start, len(self._counters))
        self._versions = version_counters.versions(self._counters)

    def _list_refreshed_tensors(self) -> None:
        """List the teacher's tensors that each update writes, for `note_update`."""
        refreshed_pairs = self.tracked_from_live.pairs + self.untracked_from_live.pairs
        self._refreshed_tensors: list[Tensor] = []
        for pair in refreshed_pairs:
            # The first item is the tensor itself. There is none if the tensor has no counter.
            self._refreshed_tensors += version_counters.counting_tensors(pair.copy.tensor)[:1]

        if self.teacher_scan.modes.may_rewrite(self.teacher_scan.modules):
            # The change of mode around an update may write any tensor.
            self._refreshed_spans = [slice(None)]
        else:
            self._refreshed_spans = [
                self._spans[pair] for pair in refreshed_pairs if pair in self._spans
            ]

    def teacher_copies(self) -> dict[str, Tensor]:
        """Return, by name, the destination of each average that has one tensor in the teacher."""
        copies = self.tracked_from_shadow
        single_copies = {}
        for pair, destination in zip(copies.pairs, copies.destinations, strict=True):
            if len(self.pairs_by_model_slot[pair.original.slot_id]) == 1:
                single_copies[pair.original.name] = destination
        return single_copies

    def still_holds(self) -> bool:
        """Return whether no tensor was replaced or unfrozen, and no frozen tensor was written."""
        if any(watch.shards() is None for watch in self._watches):
            return False
        return version_counters.versions(self._frozen_counters) == self._frozen_versions

    def filled_parameters(self, among: Sequence[Pair] | None) -> list[Pair]:
        """Return the pairs whose teacher parameter has a newer version than the recorded one.

        `among` has the pairs to check. None, or an empty list, means all pairs.
        """
        # Each update takes this path, which compares all counters at once.
        if among is None and version_counters.versions(self._counters) == self._versions:
            return []

        candidates = among if among else self.parameter_pairs
        filled = []
        for pair in dict.fromkeys(candidates):
            span = self._spans.get(pair)
            if span is None:
                continue  # The versions of buffers are not recorded.
            if version_counters.versions(self._counters[span]) != self._versions[span]:
                filled.append(pair)
        return filled

    def note_versions(self, pairs: Iterable[Pair]) -> None:
        """Record the versions of these teacher tensors, so that a load is found only once."""
        for pair in self._spans.keys() & pairs:
            span = self._spans[pair]
            # Look the counters up again, because a load with assign=True replaces the tensor.
            counters = version_counters.counting_tensors(pair.copy.tensor)
            if len(counters) == len(self._counters[span]):
                self._counters[span] = counters
            self._versions[span] = version_counters.versions(self._counters[span])

    def note_update(self) -> None:
        """Count an update's writes in the teacher's version counters, and record the new versions.

        The count makes autograd refuse a backward pass that needs the old values. The record keeps
        our own writes from being taken for a fill.
        """
        torch.autograd.graph.increment_version(self._refreshed_tensors)
        for span in self._refreshed_spans:
            self._versions[span] = version_counters.versions(self._counters[span])
        self.is_new = False


def _is_copied_only_on_change(pair: Pair, teacher_scan: Scan) -> bool:
    """Return whether an untracked pair is copied only when it changes, and not at each update."""
    teacher_entry, model_entry = pair
    model_tensor = model_entry.tensor
    if dtensor.is_quantized(model_tensor):
        return True
    if teacher_scan.modes.may_rewrite(teacher_entry.owners):
        # Each update unmerges and merges such a weight: see [Note: derived weights]. Without a
        # fresh copy, that would add a rounding error every time.
        return False
    if model_entry.is_buffer or model_entry.requires_grad:
        return False
    # A tensor that was made in inference mode has no version counter to show a change.
    return not model_tensor.is_inference()
