"""`target=`: keeping a second module, the teacher, equal to the average.

If weights are loaded into the teacher, the average takes them over. See [Note: the teacher].

In each `Pair`, `copy` is the teacher's entry and `original` is the model's. An argument that is
named `originals` also holds entries of the model.

A *frozen* tensor here is an untracked tensor of the model that seldom changes, or the teacher's
copy of one. `CopyPlan.frozen_pairs` lists them. The teacher's own `requires_grad` plays no part.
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
from .pairing import PairedTensors, Pairing
from .store_in_target import can_store


class TeacherSettings(NamedTuple):
    """The arguments of `EMA` that concern the teacher.

    Attributes:
        pairing: The teacher, and the rule that pairs its tensors with the model's.
        stores_average: `store_in_target`, which says whether the teacher's tensors serve as the
            shadow tensors. None means those that have the dtype and memory of a shadow tensor.
        starts_from_target: Whether the average starts from the teacher's weights, and not from the
            model's.
    """

    pairing: Pairing
    stores_average: bool | None
    starts_from_target: bool


class Teacher:
    """Reads and writes the module that was given as `target=`.

    `Tracker` decides when each method is called. The constructor checks the module and writes
    nothing, and the first `replan` makes the teacher usable. All names in arguments and results are
    the model's names.
    """

    def __init__(self, settings: TeacherSettings, shadow: Shadow, model: Scan) -> None:
        self._pairing = settings.pairing
        self._stores_average = settings.stores_average
        self._shadow = shadow
        self._plan: CopyPlan  # set by the first `replan`
        # The plan's pairs, by each of their slots in the teacher. Empty once it is given up.
        self._pairs_by_slot: dict[SlotId, Pair] = {}
        self._load_detector = LoadDetector()
        # The teacher's slots that were loaded since `forget_recent_loads`.
        self._recent_loads: set[SlotId] = set()
        # By slot in the teacher: the `_source_state` at the time when the teacher's tensor was last
        # brought in line with the model's. It shows whether a frozen tensor needs a new copy. The
        # value is None for a tensor that was only loaded, and missing for one that is new.
        self._source_states: dict[SlotId, object] = {}
        # If a newer average has taken over the teacher: the name of one tensor that it took.
        self._name_taken_over: str | None = None

        # A pipeline stage may lack the names that `target_names` is meant for.
        if not shadow.is_pipeline:
            self._pairing.require_matches(model)
        for pair in self._pair_with(model).pairs:
            _require_same_shape(pair)
        self.find_storage(model)  # Called only to raise now if `store_in_target` cannot be met.

    @property
    def pairs(self) -> Sequence[Pair]:
        """The teacher's tensors that the last `replan` paired, each with the model's tensor.

        Tensors that the teacher shares with the model are left out, as are buffers that it keeps
        for itself. The pairs stay after `give_up`, although we then no longer write them.
        """
        return self._plan.pairs

    @property
    def slot_ids(self) -> KeysView[SlotId]:
        """The slots of the teacher that we write. There are none after `give_up`."""
        return self._pairs_by_slot.keys()

    def pairs_at(self, slot_ids: Iterable[SlotId]) -> list[Pair]:
        """Return the pairs of these slots of the teacher. A slot that has no pair is skipped."""
        pairs_by_slot = self._pairs_by_slot
        return [pairs_by_slot[slot_id] for slot_id in slot_ids if slot_id in pairs_by_slot]

    def frozen_names(self) -> list[str]:
        """Return the names of the frozen tensors, which are copied only when they change."""
        return [pair.original.name for pair in self._plan.frozen_pairs]

    def give_up(self, slot_ids: Collection[SlotId]) -> None:
        """Stop writing the whole teacher, because a newer average writes these slots of it."""
        taken = [pair for slot_id, pair in self._pairs_by_slot.items() if slot_id in slot_ids]
        self._name_taken_over = taken[0].copy.name
        self._pairs_by_slot = {}

    @property
    def is_given_up(self) -> bool:
        """True once a newer average has taken over the teacher."""
        return self._name_taken_over is not None

    # Planning

    def _pair_with(self, model: Scan) -> PairedTensors:
        """Pair the teacher with `model`, and keep the teacher's tensors from being averaged."""
        paired = self._pairing.find(model, self._shadow.wants)
        self._shadow.selection.reserve(paired.reserved)
        return paired

    def find_storage(self, model: Scan) -> dict[Entry, Tensor]:
        """Return the teacher's tensors that can serve as shadow tensors, by the model's entries."""
        if self._stores_average is False or self.is_given_up:
            return {}
        shadow = self._shadow
        paired = self._pair_with(model)
        storage: dict[Entry, Tensor] = {}
        for pair in paired.pairs:
            teacher_entry, model_entry = pair
            may_be_tracked = shadow.wants(model_entry) or shadow.selection.allows(model_entry)
            # A forward pass of the teacher writes its buffers, so they cannot hold an average.
            if not may_be_tracked or teacher_entry.is_buffer:
                continue
            if can_store(pair, paired.teacher_scan, shadow, self._stores_average):
                _refuse_if_swapped([teacher_entry])
                storage.setdefault(model_entry, teacher_entry.tensor)
        return storage

    def shadow_has_changed(self) -> bool:
        """Return whether the shadow has gained, lost or moved a tensor since the last `replan`."""
        return self._plan.shadow_tensors is not self._shadow.tensors

    def plan_holds(self) -> bool:
        """Return whether the model and the teacher are still as the last `replan` found them."""
        return self._plan.still_holds()

    def replan(self, model: Scan) -> None:
        """Pair the teacher with a new scan of the model, and plan the copies.

        This also writes. The teacher's buffers take the shapes of the model's, and its tensors in
        newly paired slots stop requiring grad. An averaged parameter that has new memory in the
        teacher is copied into the shadow.
        """
        paired = self._pair_with(model)
        for pair in paired.pairs:
            _follow_resized_buffer(pair)

        has_earlier_plan = bool(self._pairs_by_slot)
        earlier_views = self._plan.teacher_views if has_earlier_plan else {}
        plan = CopyPlan(model, paired, self._shadow.tensors)
        self._plan = plan
        self._pairs_by_slot = {
            slot_id: pair for pair in plan.pairs for slot_id in pair.copy.slot_ids
        }

        # Leave the slots of earlier plans alone: peft may have set `requires_grad` on purpose.
        for pair in plan.pairs:
            if pair.copy.slot_id not in earlier_views:
                for tensor in pair.copy.tensors:
                    tensor.requires_grad_(False)

        # A parameter of the teacher that has new memory may have other values, as after a load.
        for pair in plan.tracked_from_shadow.pairs:
            slot_id = pair.copy.slot_id
            if pair.copy.is_buffer or slot_id not in earlier_views:
                continue
            if earlier_views[slot_id] != plan.teacher_views[slot_id]:
                self._copy_into_shadow(pair)

    def copies_of_averages(self) -> dict[str, Tensor]:
        """Return the teacher's shards that a fused update may write along with the averages."""
        return self._plan.teacher_copies()

    def modules_to_watch(self) -> list[nn.Module]:
        """Return the modules whose loads matter: the teacher's, and the model's frozen ones."""
        teacher_entries = [pair.copy for pair in self.pairs]
        frozen_in_model = [pair.original for pair in self._plan.frozen_pairs]
        return [owner for entry in teacher_entries + frozen_in_model for owner in entry.owners]

    def prepare(self) -> None:
        """Raise if we may not write the teacher now, and reshard the model that it copies."""
        if self._name_taken_over:
            raise EMAError(
                f"A newer EMA has taken over {self._name_taken_over} of this EMA's target, and one "
                "tensor holds one average. Give each its own target, or detach() this EMA and "
                "drop it."
            )
        _refuse_if_swapped(pair.copy for pair in self.pairs)
        self._plan.model_scan.fsdp.reshard()

    # Loads into the teacher

    def find_loads(
        self, by_fingerprint: bool = True, among: Sequence[Pair] | None = None
    ) -> list[Pair]:
        """Return the pairs whose teacher tensors were filled in place.

        The arguments are those of `LoadDetector.find_loaded`. Nothing is found while the teacher is
        swapped, or once it is given up.
        """
        plan = self._plan
        if self.is_given_up or swap.holds_any(pair.copy for pair in plan.parameter_pairs):
            return []
        plan.teacher_scan.fsdp.reshard()
        return self._load_detector.find_loaded(plan, by_fingerprint, among)

    def find_loads_before_writing(self, originals: Iterable[Entry]) -> list[Pair]:
        """Return the pairs that were filled in place, just before a `copy_live(originals)`.

        Unlike `find_loads`, this does not check the whole teacher for each module of one load.
        """
        pairs = self._writable_pairs(originals)
        if not pairs:
            return []
        pairs_to_check = self._load_detector.scope_before_writing(self._plan, pairs)
        return self.find_loads(among=pairs_to_check)

    def take_loaded(self, pairs: Sequence[Pair], shadow_is_stale: Callable[[str], bool]) -> None:
        """Make the values that were loaded into these tensors of the teacher the average.

        `shadow_is_stale` returns whether the shadow tensor of a name is not the average now. Such a
        tensor has no extra precision that is worth keeping.
        """
        self._shadow.finish()
        self._plan.note_versions(pairs)
        for pair in pairs:
            teacher_entry, model_entry = pair
            self._recent_loads.add(teacher_entry.slot_id)
            # Mark the tensor as no longer new, so that `_refresh_frozen` can keep what was loaded.
            self._source_states.setdefault(teacher_entry.slot_id, None)
            self._load_detector.forget(teacher_entry)
            if model_entry.name in self._shadow.tensors:
                self._copy_into_shadow(pair, exactly=shadow_is_stale(model_entry.name))

    def _copy_into_shadow(self, pair: Pair, exactly: bool = False) -> None:
        """Copy a tensor of the teacher into the shadow.

        Unless `exactly`, a value of the shadow that rounds to the teacher's value keeps its extra
        precision. A resume depends on that, because it may load the teacher after the average.
        """
        shadow_tensor = self._shadow.tensors[pair.original.name]
        teacher_tensor = pair.copy.tensor_or_none
        if teacher_tensor is None or aliasing.is_same(shadow_tensor, teacher_tensor):
            return
        if not sharded_alike(shadow_tensor, teacher_tensor):
            return

        shadow_shard = dtensor.local(shadow_tensor)
        teacher_shard = dtensor.local(teacher_tensor).detach()
        for shadow_segment, teacher_segment in tensors.zip_segments(shadow_shard, teacher_shard):
            teacher_segment = teacher_segment.to(shadow_segment.device)
            if exactly:
                shadow_segment.copy_(teacher_segment)
            else:
                _copy_where_different(shadow_segment, teacher_segment)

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
        """Hash the teacher's new copies of `originals`, to find a later write through `.data`."""
        self._load_detector.remember(pair.copy for pair in self._writable_pairs(originals))

    def end_start(self) -> None:
        """Take any write through `.data` into the shadow, and stop looking for such writes.

        This is called when no tensor follows the model any more. Comparing fingerprints would make
        the host wait. So every tensor that has a fingerprint is copied, whether it changed or not.
        """
        self._shadow.finish()
        for pair in self._plan.tracked_from_shadow.pairs:
            if self._load_detector.remembers(pair.copy) and not self.is_given_up:
                self._copy_into_shadow(pair)
        self._load_detector.forget_all()

    # Writing the teacher between updates

    def rewriting(self) -> AbstractContextManager[None]:
        """Reshard the teacher, and return the context for a write to it outside an update."""
        teacher_scan = self._plan.teacher_scan
        teacher_scan.fsdp.reshard()
        return teacher_scan.rewriting(self._plan.tensors_to_prepare)

    def _writable_pairs(self, originals: Iterable[Entry]) -> list[Pair]:
        """Return the pairs of `originals`, or none if one is swapped or the teacher is given up."""
        pairs: list[Pair] = []
        for entry in originals:
            pairs.extend(self._plan.pairs_by_model_slot.get(entry.slot_id, ()))
        if self.is_given_up or swap.holds_any(pair.copy for pair in pairs):
            return []
        return pairs

    def copy_live(self, originals: Iterable[Entry]) -> None:
        """Copy these tensors of the model into the teacher."""
        pairs = self._writable_pairs(originals)
        if pairs:
            self._write({pair: pair.original.tensor_or_none for pair in pairs})

    def write_all(self, following: Sequence[Entry]) -> None:
        """Write the teacher anew, as after a reset or a load of the average.

        The model's entries in `following` are copied from the model. All other tracked tensors are
        copied from the shadow.
        """
        averages = self._shadow.tensors
        sources: dict[Pair, Tensor | None] = {}
        for pair in self._plan.tracked_from_live.pairs:
            sources[pair] = averages[pair.original.name]
        for pair in self._writable_pairs(following):
            sources[pair] = pair.original.tensor_or_none
        self._write(sources)
        self._load_detector.forget_all()
        self.remember_values(following)

    def _write(self, sources: Mapping[Pair, Tensor | None]) -> None:
        """Copy each pair's source into the teacher.

        In the middle of a load, a tensor may be gone or unsharded. Its pair is then skipped.
        """
        copies = []
        with self.rewriting():
            for pair, source in sources.items():
                destination = pair.copy.tensor_or_none
                if source is None or destination is None:
                    continue
                if sharded_alike(destination, source):
                    copies.append((dtensor.local(destination), dtensor.local(source)))
                    self._source_states[pair.copy.slot_id] = _source_state(pair)
            overwriting.overwrite_all(copies)

    def lagging(self) -> dict[str, Tensor]:
        """Return the teacher's tensors that are not averaged, but are copied at each update.

        If not every step is an update, these tensors lag behind the model. A resume then cannot
        take them from the model, so they are saved with the average.
        """
        lagging = {}
        for teacher_entry, model_entry in self._pairs_by_slot.values():
            is_tracked = model_entry.name in self._shadow.tensors
            if is_tracked or not teacher_entry.persistent or model_entry.tensor_or_none is None:
                continue
            if model_entry.is_buffer or model_entry.requires_grad:
                lagging[model_entry.name] = teacher_entry.tensor
        return lagging

    def write_lagging(self, saved: Mapping[str, Tensor]) -> list[str]:
        """Write a saved result of `lagging()` into the teacher. Return the names written."""
        untracked = self._plan.untracked_from_live.pairs
        pairs = [pair for pair in untracked if pair.original.name in saved]
        if pairs:
            self._write({pair: saved[pair.original.name] for pair in pairs})
        return [pair.original.name for pair in pairs]

    # Writing the teacher at an update

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Surround an update of the shadow and the refresh of the teacher that follows it.

        The update belongs inside, because it writes the teacher's tensors that are shadow tensors.
        """
        # The teacher needs no resharding here, because `find_loads` has just resharded it.
        with self._plan.teacher_scan.rewriting(self._plan.tensors_to_prepare):
            yield
        self._plan.note_update()

    def refresh_from_shadow(
        self, already_copied: Collection[str], kept_frozen: Collection[str]
    ) -> None:
        """Copy the averages, and the model's untracked tensors, into the teacher.

        Args:
            already_copied: The names of averages to skip, because a fused kernel has copied them.
            kept_frozen: The names of frozen tensors that were loaded into the teacher. Each keeps
                its loaded values until the model's tensor changes after this update.
        """
        self._shadow.finish()
        self._plan.tracked_from_shadow.run(skipped_names=already_copied)
        self._plan.untracked_from_live.run()
        self._refresh_frozen(kept_frozen)

    def refresh_from_live(self, kept_frozen: Collection[str]) -> None:
        """Copy the model into the teacher. Before `start_step`, the model is the average.

        `kept_frozen` is that of `refresh_from_shadow`.
        """
        self._shadow.finish()
        self._plan.tracked_from_live.run()
        self._plan.untracked_from_live.run()
        self._refresh_frozen(kept_frozen)

    def _refresh_frozen(self, kept_frozen: Collection[str]) -> None:
        """Copy the model's frozen tensors that have changed, except for those in `kept_frozen`."""
        if not self._plan.is_new and not kept_frozen:
            return  # Nothing has changed: a change of a frozen tensor calls for a new plan.

        for pair in self._plan.frozen_pairs:
            teacher_entry, model_entry = pair
            slot_id = teacher_entry.slot_id
            state = _source_state(pair)
            # A tensor that is new in the teacher has no loaded values to keep.
            is_new_in_teacher = slot_id not in self._source_states
            keeps_loaded_values = model_entry.name in kept_frozen and not is_new_in_teacher
            source_has_changed = self._source_states.get(slot_id) != state
            if source_has_changed and not keeps_loaded_values:
                overwriting.overwrite(
                    dtensor.local(teacher_entry.tensor), dtensor.local(model_entry.tensor)
                )
            self._source_states[slot_id] = state


def _source_state(pair: Pair) -> object:
    """Return a value that changes when the model's tensor of `pair` is replaced or written."""
    tensor = pair.original.tensor
    memory = aliasing.key_of(tensor)
    versions = version_counters.versions(version_counters.counting_tensors(tensor))
    return memory, versions


def _copy_where_different(shadow_values: Tensor, teacher_values: Tensor) -> None:
    """Copy the teacher's values into the shadow's, except where the shadow's round to the same."""
    rounds_to_teacher = shadow_values.to(teacher_values) == teacher_values
    shadow_values.copy_(torch.where(rounds_to_teacher, shadow_values, teacher_values))


def _require_same_shape(pair: Pair) -> None:
    """Raise if the two shapes differ. Only after `EMA(...)` may a buffer change its size."""
    teacher_shape = tuple(pair.copy.tensor.shape)
    model_shape = tuple(pair.original.tensor.shape)
    if teacher_shape != model_shape:
        raise EMAError(
            f"The target has {pair.copy.name} with shape {teacher_shape}, but the "
            f"model's has {model_shape}. Give both the same sizes."
        )


def _refuse_if_swapped(teacher_entries: Iterable[Entry]) -> None:
    """Raise if an open swap has backed up any parameter among these entries of the teacher."""
    if swap.holds_any(entry for entry in teacher_entries if not entry.is_buffer):
        raise EMAError(
            "Cannot use the target while another average is applied to it. Leave that "
            "apply_to_model(), or call restore(), first."
        )


def _follow_resized_buffer(pair: Pair) -> None:
    """Replace a buffer of the teacher by a copy of the model's, if their shapes now differ.

    The new buffer has the dtype and the device of the old buffer.
    """
    teacher_entry, model_entry = pair
    if not teacher_entry.is_buffer:
        return
    old_buffer = teacher_entry.tensor
    if old_buffer.shape != model_entry.tensor.shape:
        resized = dtensor.clone(model_entry.tensor, old_buffer.dtype, old_buffer.device)
        for table, key in teacher_entry.slots:
            table[key] = resized
