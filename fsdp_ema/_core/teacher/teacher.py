"""`target=`: keeping a second module equal to the average.

If weights are loaded into that module, the average takes them over. See [Note: the teacher].
"""

from collections.abc import Callable, Collection, Iterable, Iterator, KeysView, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...errors import EMAError
from ..model import swap
from ..model.pairs import Pair
from ..model.scan import Entry, Scan, SlotId
from ..shadow.shadow import Shadow
from ..torch import aliasing, dtensor, overwriting, tensors, version_counters
from ..torch.layouts import sharded_alike
from .copy_plan import CopyPlan
from .load_detection import LoadDetector, fingerprint_parameters
from .pairing import Paired, Pairing
from .store_in_target import can_store


class TeacherSettings(NamedTuple):
    pairing: Pairing
    stores_average: bool | None  # None is wherever that loses no precision
    starts_from_target: bool  # from the teacher's weights, and not from the model's


class Teacher:
    """Reads and writes the module that was given as `target=`.

    `Tracker` decides when. The constructor checks the module and changes nothing, and the first
    `replan` makes the teacher usable. All names in arguments and results are the model's.
    """

    def __init__(self, settings: TeacherSettings, shadow: Shadow, model: Scan) -> None:
        self._pairing, self._stores_average, _ = settings
        self._shadow = shadow
        self._plan: CopyPlan
        self._pairs: dict[SlotId, Pair] = {}  # by each slot in the teacher
        self._detector = LoadDetector()
        self._recent_loads: set[SlotId] = set()
        # For each frozen tensor: what the model's was when the teacher's was last brought in line.
        self._frozen_written: dict[SlotId, object] = {}
        self._taken_by_newer: str | None = None  # the name of a tensor that was taken

        if not shadow.is_pipeline:
            self._pairing.require_matches(model)
        for copy, original in self._pair(model).pairs:
            if copy.tensor.shape != original.tensor.shape:
                raise EMAError(
                    f"The target has {copy.name} with shape {tuple(copy.tensor.shape)}, but the "
                    f"model's has {tuple(original.tensor.shape)}. Give both the same sizes."
                )
        self.find_storage(model)  # only for its refusals

    @property
    def pairs(self) -> Sequence[Pair]:
        """Each tensor of the teacher that we write, with the model's that it stands for."""
        return self._plan.pairs

    @property
    def slot_ids(self) -> KeysView[SlotId]:
        return self._pairs.keys()

    def pairs_at(self, slot_ids: Iterable[SlotId]) -> list[Pair]:
        return [self._pairs[slot_id] for slot_id in slot_ids if slot_id in self._pairs]

    def frozen_names(self) -> list[str]:
        return [pair.original.name for pair in self._plan.frozen]

    def give_up(self, slot_ids: Collection[SlotId]) -> None:
        """Stop writing the teacher, since a newer average writes the tensors in these slots."""
        taken = [pair for slot_id, pair in self._pairs.items() if slot_id in slot_ids]
        self._taken_by_newer, self._pairs = taken[0].copy.name, {}

    @property
    def is_given_up(self) -> bool:
        return self._taken_by_newer is not None

    # Planning

    def _pair(self, model: Scan) -> Paired:
        paired = self._pairing.find(model, self._shadow.wants)
        self._shadow.selection.reserve(paired.reserved)
        return paired

    def find_storage(self, model: Scan) -> dict[Entry, Tensor]:
        """Return the teacher's tensors that can store an average, by the model's entries."""
        if self._stores_average is False or self.is_given_up:
            return {}
        paired = self._pair(model)
        storage: dict[Entry, Tensor] = {}
        for pair in paired.pairs:
            copy, original = pair
            may_be_tracked = self._shadow.wants(original) or self._shadow.selection.allows(original)
            if not may_be_tracked or copy.is_buffer:
                continue
            if can_store(pair, paired.scan, self._shadow, self._stores_average):
                _refuse_if_swapped([copy])
                storage.setdefault(original, copy.tensor)
        return storage

    def shadow_has_changed(self) -> bool:
        """Tell whether the shadow has gained, lost or moved a tensor since the last `replan`."""
        return self._plan.shadow_tensors is not self._shadow.tensors

    def plan_holds(self) -> bool:
        return self._plan.still_holds()

    def replan(self, model: Scan) -> None:
        """Pair the teacher with a new scan of the model, plan the copies, and freeze new pairs."""
        paired = self._pair(model)
        for pair in paired.pairs:
            _follow_resized_buffer(pair)
        earlier_views = self._plan.views if self._pairs else {}
        self._plan = plan = CopyPlan(model, paired, self._shadow.tensors)
        self._pairs = {slot_id: pair for pair in plan.pairs for slot_id in pair.copy.slot_ids}
        for pair in plan.pairs:
            if pair.copy.slot_id not in earlier_views:  # peft may unfreeze the others on purpose
                for tensor in pair.copy.tensors:
                    tensor.requires_grad_(False)
        for pair in plan.from_shadow.pairs:
            view = plan.views[pair.copy.slot_id]
            was_replaced = earlier_views.get(pair.copy.slot_id, view) != view
            if was_replaced and not pair.copy.is_buffer:
                self._adopt(pair)  # the new tensor may have other values

    def copies_of_averages(self) -> dict[str, Tensor]:
        return self._plan.teacher_copies()

    def modules_to_watch(self) -> list[nn.Module]:
        """Return the modules whose loads matter: the teacher's, and the model's frozen ones."""
        entries = [pair.copy for pair in self.pairs] + [pair.original for pair in self._plan.frozen]
        return [owner for entry in entries for owner in entry.owners]

    def prepare(self) -> None:
        """Refuse a teacher that we may not write now, and reshard the model that it copies."""
        if self._taken_by_newer:
            raise EMAError(
                f"A newer EMA has taken over {self._taken_by_newer} of this EMA's target, and one "
                "tensor holds one average. Give each its own target, or detach() this EMA and "
                "drop it."
            )
        _refuse_if_swapped(pair.copy for pair in self.pairs)
        self._plan.model.fsdp.reshard()

    # Loads into the teacher

    def find_loads(
        self, by_fingerprint: bool = True, among: Iterable[Pair] | None = None
    ) -> list[Pair]:
        """Return the pairs whose teacher tensors were filled in place."""
        plan = self._plan
        if self.is_given_up or swap.holds_any(pair.copy for pair in plan.parameters):
            return []
        plan.scan.fsdp.reshard()
        return self._detector.find_loaded(plan, by_fingerprint, among)

    def find_loads_before_writing(self, originals: Iterable[Entry]) -> list[Pair]:
        """As `find_loads`, for a caller who is about to call `copy_live(originals)`."""
        pairs = self._writable_pairs(originals)
        if not pairs:
            return []
        return self.find_loads(among=self._detector.scope_before_writing(self._plan, pairs))

    def take_loaded(self, pairs: Sequence[Pair], shadow_is_stale: Callable[[str], bool]) -> None:
        """Copy what was loaded into these tensors of the teacher into the shadow."""
        self._shadow.finish()
        self._plan.note_versions(pairs)
        for pair in pairs:
            copy, original = pair
            self._recent_loads.add(copy.slot_id)
            self._frozen_written.setdefault(copy.slot_id, None)  # it is no longer a new tensor
            self._detector.forget(copy)
            if original.name in self._shadow.tensors:
                self._adopt(pair, exactly=shadow_is_stale(original.name))

    def _adopt(self, pair: Pair, exactly: bool = False) -> None:
        """Copy a tensor of the teacher into the shadow.

        Unless `exactly`, a value of the shadow that rounds to the teacher's keeps its precision. A
        resume depends on that, since it may load the teacher after the average.
        """
        shadow_tensor, copy = self._shadow.tensors[pair.original.name], pair.copy.present
        if (
            copy is None
            or aliasing.is_same(shadow_tensor, copy)
            or not sharded_alike(shadow_tensor, copy)
        ):
            return
        for ours, theirs in tensors.zip_segments(
            dtensor.local(shadow_tensor), dtensor.local(copy).detach()
        ):
            theirs = theirs.to(ours.device)
            ours.copy_(theirs if exactly else torch.where(ours.to(theirs) == theirs, ours, theirs))

    def forget_recent_loads(self) -> None:
        """Mark the beginning of a load that may write both the teacher and the average."""
        self._recent_loads.clear()

    def recently_loaded_names(self) -> set[str]:
        """Return the names that were loaded into the teacher since `forget_recent_loads`."""
        return {pair.original.name for pair in self.pairs_at(self._recent_loads)}

    def fingerprints(self, names: Collection[str]) -> Mapping[SlotId, object]:
        """Hash the teacher's averaged parameters among `names`, to see if a write changes them."""
        tracked = self._plan.tracked_from_live.pairs
        return fingerprint_parameters(pair.copy for pair in tracked if pair.original.name in names)

    def remember_values(self, originals: Iterable[Entry]) -> None:
        """Hash what we have just copied, so that a write through `.data` can be found."""
        self._detector.remember(pair.copy for pair in self._writable_pairs(originals))

    def end_start(self) -> None:
        """Take in any write through `.data`, with no host wait, and stop looking for them."""
        self._shadow.finish()
        for pair in self._plan.from_shadow.pairs:
            if self._detector.remembers(pair.copy) and not self.is_given_up:
                self._adopt(pair)
        self._detector.forget_all()

    # Writing it between updates

    def rewriting(self) -> AbstractContextManager[None]:
        """Return the context for any write to the teacher that is no update."""
        self._plan.scan.fsdp.reshard()
        return self._plan.scan.rewriting(self._plan.needing_care)

    def _writable_pairs(self, originals: Iterable[Entry]) -> list[Pair]:
        by_original = self._plan.by_original
        pairs = [pair for entry in originals for pair in by_original.get(entry.slot_id, ())]
        if self.is_given_up or swap.holds_any(pair.copy for pair in pairs):
            return []
        return pairs

    def copy_live(self, originals: Iterable[Entry]) -> None:
        """Copy these tensors of the model into the teacher."""
        if pairs := self._writable_pairs(originals):
            self._write({pair: pair.original.present for pair in pairs})

    def write_all(self, following: Sequence[Entry]) -> None:
        """Copy the model's `following` tensors, and the averages of all other tracked ones."""
        averages = self._shadow.tensors
        sources: dict[Pair, Tensor | None] = {}
        for pair in self._plan.tracked_from_live.pairs:
            sources[pair] = averages[pair.original.name]
        for pair in self._writable_pairs(following):
            sources[pair] = pair.original.present
        self._write(sources)
        self._detector.forget_all()
        self.remember_values(following)

    def _write(self, sources: Mapping[Pair, Tensor | None]) -> None:
        """Write each pair's source into the teacher.

        In the middle of a load, a tensor may be gone or unsharded. It is left out.
        """
        copies = []
        with self.rewriting():
            for pair, source in sources.items():
                into = pair.copy.present
                if source is not None and into is not None and sharded_alike(into, source):
                    copies.append((dtensor.local(into), dtensor.local(source)))
                    self._frozen_written[pair.copy.slot_id] = _state_of(pair)
            overwriting.overwrite_all(copies)

    def lagging(self) -> dict[str, Tensor]:
        """Return the teacher's tensors that are not averaged, but copied at each update.

        If not every step is an update, they lag behind the model, and a resume needs them.
        """
        return {
            original.name: copy.tensor
            for copy, original in self._pairs.values()
            if original.name not in self._shadow.tensors and copy.persistent
            if original.present is not None and (original.is_buffer or original.requires_grad)
        }

    def write_lagging(self, saved: Mapping[str, Tensor]) -> list[str]:
        """Put back what `lagging()` gave. Return the names that were written."""
        pairs = [pair for pair in self._plan.from_live.pairs if pair.original.name in saved]
        if pairs:
            self._write({pair: saved[pair.original.name] for pair in pairs})
        return [pair.original.name for pair in pairs]

    # Writing it at an update

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Surround an update, which may write the teacher as the shadow's storage too."""
        with self._plan.scan.rewriting(self._plan.needing_care):  # `find_loads` has resharded it
            yield
        self._plan.note_update()

    def refresh_from_shadow(self, but_for: Collection[str], kept_frozen: Collection[str]) -> None:
        """Copy the averages, except those in `but_for`, and the model's other tensors."""
        self._shadow.finish()
        self._plan.from_shadow.run(but_for)
        self._refresh_untracked(kept_frozen)

    def refresh_from_live(self, kept_frozen: Collection[str]) -> None:
        """Copy the model, which is the average before `start_step`."""
        self._shadow.finish()
        self._plan.tracked_from_live.run()
        self._refresh_untracked(kept_frozen)

    def _refresh_untracked(self, kept_frozen: Collection[str]) -> None:
        """Copy buffers and trained parameters, and the frozen parameters that have changed.

        `kept_frozen` names frozen tensors that were loaded into the teacher. Each stays until the
        model's tensor changes after this update.
        """
        self._plan.from_live.run()
        if not (self._plan.is_new or kept_frozen):
            return  # a change of a frozen tensor would have called for a new plan
        for pair in self._plan.frozen:
            copy, original = pair
            state = _state_of(pair)
            is_new = copy.slot_id not in self._frozen_written
            is_kept = original.name in kept_frozen and not is_new
            if self._frozen_written.get(copy.slot_id) != state and not is_kept:
                overwriting.overwrite(dtensor.local(copy.tensor), dtensor.local(original.tensor))
            self._frozen_written[copy.slot_id] = state


def _state_of(pair: Pair) -> object:
    """It changes when the model's tensor is replaced or written."""
    tensor = pair.original.tensor
    return aliasing.key_of(tensor), version_counters.versions(
        version_counters.with_versions(tensor)
    )


def _refuse_if_swapped(copies: Iterable[Entry]) -> None:
    if swap.holds_any(copy for copy in copies if not copy.is_buffer):
        raise EMAError(
            "Cannot use the target while another average is applied to it. Leave that "
            "apply_to_model(), or call restore(), first."
        )


def _follow_resized_buffer(pair: Pair) -> None:
    if pair.copy.is_buffer and pair.copy.tensor.shape != pair.original.tensor.shape:
        old = pair.copy.tensor
        resized = dtensor.clone(pair.original.tensor, old.dtype, old.device)
        for table, key in pair.copy.slots:
            table[key] = resized
