"""`Tracker`: carrying out each event of the life cycle on the shadow and the teacher.

The shadow and the teacher know nothing of phases, and neither starts any work of the other's. The
tracker asks the life cycle what an event means for each tensor, and tells both what to do. See
[Note: the life cycle], and [Note: the teacher] for weights that are loaded into the teacher.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from torch import Tensor, nn

from ..model import filters, swap
from ..model.load_hooks import LoadHooks
from ..model.pairs import Pair
from ..model.scan import Entry, Scan, SlotId
from ..shadow.repeated_copy import RepeatedCopy
from ..shadow.shadow import Shadow
from ..teacher.teacher import Teacher, TeacherSettings
from ..torch import step_internals
from ..update.interface import Update
from .life_cycle import Event, LifeCycle, Phase
from .start import Start


class LoadedTensors(NamedTuple):
    """The meaning of one load of an average for each tensor. All names are the model's.

    Attributes:
        newly_tracked: The shadow tensors of the entries that were saved, but are not tracked yet.
        joining: The names that the saved run was going to track from its next update on. Their
            shadow tensors are dropped, so that they join at the next update in this run too.
        lacking: The tracked names for which the load has nothing.
        is_whole_state: Whether the load is of the stored form, as opposed to bare weights.
        is_before_averaging: Whether averaging has yet to begin after this load. The average is then
            the live model, and not the saved values.
        lagging: The saved values of the teacher's *lagging* tensors. Those are untracked, and are
            copied from the model at each update, so they fall behind while steps are skipped.
        kept_in_teacher: The names whose teacher tensors keep their values, because the same call,
            such as `dcp.load` or `checkpoint.load`, has just loaded them.
    """

    newly_tracked: Mapping[Entry, Tensor]
    joining: Collection[str]
    lacking: Collection[str]
    is_whole_state: bool
    is_before_averaging: bool
    lagging: Mapping[str, Tensor]
    kept_in_teacher: Collection[str]


class Tracker:
    """Keeps the shadow and the teacher in line with the model and with the life cycle.

    Attributes:
        shadow: Holds the averaged tensors.
        teacher: Writes the module that was given as `target=`. None if there is no such module.
        life_cycle: The phase of each tensor. Only this class reports events to it.
    """

    def __init__(
        self,
        shadow: Shadow,
        teacher_settings: TeacherSettings | None,
        other_trackers: Iterable["Tracker"],
    ) -> None:
        """Check the model and the teacher, make the shadow tensors, and write the teacher.

        If one of `other_trackers` writes the same teacher, this tracker takes the teacher over.
        """
        self.shadow = shadow
        self.life_cycle = LifeCycle()
        self.teacher: Teacher | None = None
        self._start: Start | None = None  # set while any tensor follows the model
        self._teacher_load_hooks: LoadHooks | None = None

        swap.refuse_if_applied(shadow.parts, "create an EMA")
        scan = self.rescan()
        # A teacher may reserve tensors of the model, which the filters then cannot pick. So the
        # teacher is made before the filters are checked.
        if teacher_settings:
            self.teacher = Teacher(teacher_settings, shadow, scan)
        # A glob may be meant for another stage of a pipeline. The first collective call checks the
        # filters of a pipeline, with the names of all stages.
        if not shadow.is_pipeline:
            tracks_any = any(shadow.selection.picks(entry) for entry in scan.entries)
            filters.require_matches(shadow.selection.matches(scan), scan.by_name, tracks_any)
        if self.teacher:
            scan = self.rescan()  # this tells the shadow which averages the teacher will store
        shadow.join(scan)

        if self.teacher and teacher_settings:
            self._replan_teacher(self.teacher)
            for other in other_trackers:
                other.give_up_teacher(self.teacher.slot_ids)
            if teacher_settings.starts_from_target:
                self._take_from_teacher(self.teacher.pairs)
            self._write_whole_teacher(self.teacher)
        self._open_start(scan)

    def holds_given_weights(self) -> bool:
        """Return whether the average of any tracked tensor is loaded weights, not yet updated."""
        life_cycle = self.life_cycle
        if not life_cycle.has_phase(Phase.GIVEN):
            return False
        return any(life_cycle.phase_of(name) is Phase.GIVEN for name in self.shadow.tensors)

    # Following a model that changes

    def rescan(self, allow_lost: bool = False) -> Scan:
        """Reshard and scan the model, and have the shadow and the phases follow its changes.

        No update is under way afterwards, so the shadow tensors are safe to read and write. Unless
        `allow_lost`, an average whose tensor has left the model or was resized is refused.
        """
        scan = self.shadow.scan()
        matching = self.shadow.match(scan, allow_lost)
        stored_in_teacher = self.teacher.find_storage(scan) if self.teacher else {}
        self.shadow.apply_matching(scan, matching, stored_in_teacher)
        self.life_cycle.rename(matching.earlier_names())
        return scan

    def drop_lost(self) -> list[str]:
        """Give up the averages that no longer fit the model. Return their names."""
        self.rescan(allow_lost=True)
        return self.shadow.drop_lost()

    def rescan_and_join(self) -> Scan:
        """Rescan the model, and start to track each further tensor that the filters pick now.

        The average of such a tensor starts as a copy of the live tensor.
        """
        scan = self.rescan()
        joined = self.shadow.join(scan)
        # A new shadow tensor is made as a copy, unless it is stored in the teacher.
        not_yet_copied = [entry for entry in joined if self.shadow.is_stored_in_teacher(entry)]
        self.shadow.copy_live(not_yet_copied)
        return scan

    def prepare_teacher(self) -> None:
        """Refuse a teacher that no longer fits, and follow its changes. Call this before a write.

        It finds the loads into the teacher that show in version counters, with no wait on the host.
        """
        teacher = self.teacher
        if teacher is None:
            return
        teacher.prepare()
        self._take_from_teacher(teacher.find_loads(by_fingerprint=False))
        if teacher.shadow_has_changed() or not teacher.plan_holds():
            self._replan_teacher(teacher)

    def _replan_teacher(self, teacher: Teacher) -> None:
        """Pair the teacher with a new scan of the model, and hook the loads of its modules anew."""
        teacher.replan(self.rescan())
        self.shadow.set_teacher_copies(teacher.copies_of_averages())
        if self._teacher_load_hooks:
            self._teacher_load_hooks.remove()
        self._teacher_load_hooks = LoadHooks(teacher.modules_to_watch(), self._on_teacher_load)

    def give_up_teacher(self, slot_ids: Collection[SlotId]) -> None:
        """Stop writing the teacher, if a newer average is going to write any of its tensors.

        `slot_ids` are the slots of the newer average's teacher. This average keeps its values.
        """
        if self.teacher is None or self.teacher.slot_ids.isdisjoint(slot_ids):
            return
        self.notice_teacher_loads()
        self.teacher.give_up(slot_ids)
        self.shadow.move_out_of_teacher()

    # Weights are loaded into the teacher

    def _on_teacher_load(self, module: nn.Module, slot_ids: list[SlotId]) -> None:
        """Make the weights that `load_state_dict` has written into the teacher the average."""
        # A load inside a swap is ignored, because the end of the swap undoes it.
        if self.teacher and not swap.open_swaps_on([module]):
            self._take_from_teacher(self.teacher.pairs_at(slot_ids))

    def notice_teacher_loads(self) -> None:
        """Find weights that were filled into the teacher in place, and make them the average."""
        if self.teacher:
            self._take_from_teacher(self.teacher.find_loads())

    def _take_from_teacher(self, pairs: Sequence[Pair]) -> None:
        """Copy the teacher's tensors of these pairs into the shadow, and mark them as GIVEN.

        The shadow tensor of a name that is FOLLOWING or WAITING becomes an exact copy. Any other
        keeps each value that rounds to the teacher's, since a teacher may have a narrower dtype.
        """
        if self.teacher and pairs:
            self.teacher.take_loaded(pairs, shadow_is_stale=self.life_cycle.average_is_live)
            model_entries = [pair.original for pair in pairs]
            self.life_cycle.apply_to(Event.TEACHER_LOADED, _all_names(model_entries))

    # The start: the model is loaded, or an optimizer is about to step

    def _open_start(self, scan: Scan) -> None:
        """Drop any `Start`, and make a new one if some tensor follows the model."""
        self._drop_start()
        if self.life_cycle.has_phase(Phase.FOLLOWING):
            # A teacher also holds copies of the tensors that are not tracked.
            entries = scan.entries if self.teacher else self.shadow.tracked_entries(scan)
            self._start = Start(entries, self._on_model_load)

    def _drop_start(self) -> None:
        if self._start:
            self._start.remove_hooks()
        self._start = None

    def _report(self, event: Event) -> None:
        """Apply `event` to all tensors, and end the start if none follows the model afterwards."""
        self.life_cycle.apply_to_all(event)
        if self._start and not self.life_cycle.has_phase(Phase.FOLLOWING):
            self._drop_start()
            if self.teacher:
                self.teacher.end_start()

    def _due_for_copy(self, event: Event, entries: Iterable[Entry]) -> list[Entry]:
        """Return the `entries` whose live tensors `event` calls for a copy of."""
        return [entry for entry in entries if self.life_cycle.calls_for_copy(event, entry.name)]

    def _make_copies(self, event: Event, entries: Iterable[Entry]) -> list[Entry]:
        """Copy live tensors into the shadow and the teacher, where `event` calls for that.

        Returns:
            The `entries` that were due for a copy.
        """
        due = self._due_for_copy(event, entries)
        if self.teacher:
            # Weights that were loaded into the teacher must be found before they are overwritten.
            # Finding them makes those tensors GIVEN, so they are no longer due.
            self._take_from_teacher(self.teacher.find_loads_before_writing(due))
            due = self._due_for_copy(event, due)
            self.teacher.copy_live(due)
        self._copy_into_shadow(due)
        return due

    def _copy_into_shadow(self, entries: Iterable[Entry]) -> None:
        """Copy live tensors into the shadow tensors that are not stored in the teacher."""
        shadow = self.shadow
        shadow.copy_live(entry for entry in entries if not shadow.is_stored_in_teacher(entry))

    def _on_model_load(self, module: nn.Module, slot_ids: list[SlotId]) -> None:
        """Copy the tensors that `load_state_dict` has written, if they follow the model."""
        # A load inside a swap is ignored, because the end of the swap undoes it.
        if self._start is None or swap.open_swaps_on([module]):
            return
        self._start.end_training_step()
        copied = self._make_copies(Event.MODEL_LOADED, self._start.entries_at(slot_ids))
        if self.teacher:
            self.teacher.remember_values(copied)

    def before_optimizer_step(self, optimizer_key: Hashable, is_waiting: bool) -> None:
        """Copy the weights that averaging will start from, before an optimizer changes them.

        Args:
            optimizer_key: Tells the optimizer that is about to step from other optimizers.
            is_waiting: Whether `start_step` has yet to come, so that no copy is needed now.
        """
        start = self._start
        if start is None:
            return
        if is_waiting:
            # Looking for loads reshards the teacher, which must not happen in a backward pass.
            if not step_internals.in_backward():
                self.notice_teacher_loads()
            self._report(Event.OPTIMIZER_STEP_BEFORE_START_STEP)
            return

        event = Event.OPTIMIZER_STEP_WITH_TEACHER if self.teacher else Event.OPTIMIZER_STEP
        # Only the first optimizer of a training step finds all weights as they were before it.
        if not start.continues_training_step(optimizer_key):
            self._copy_before_training_step(event, start)
        start.note_optimizer_step(optimizer_key)
        self._report(event)

    def _copy_before_training_step(self, event: Event, start: Start) -> None:
        """Make the copies that `event` calls for, with no scan if the last copy's plan holds."""
        if start.last_copy and start.last_copy.try_to_run():
            return
        if step_internals.in_backward():
            # A scan and a write to the teacher both reshard, which FSDP2 would not survive in a
            # backward pass. So only the shadow is written, for the entries of an earlier scan.
            self._copy_into_shadow(self._due_for_copy(event, start.entries))
            return

        self.prepare_teacher()
        scan = self.rescan()
        # If the whole average is starting, a tensor that was unfrozen or added starts with it.
        # Otherwise that tensor joins at the next update.
        if self.life_cycle.usual_phase is Phase.FOLLOWING:
            joined = self.shadow.join(scan)
            self.life_cycle.apply_to(Event.JOINED_AT_START, _all_names(joined))

        if self.teacher:
            # Untracked buffers are left out here. They reach the teacher with the updates.
            tracked = self.shadow.tensors
            entries = [each for each in scan.entries if each.name in tracked or not each.is_buffer]
            self._make_copies(event, entries)
        else:
            copied = self._make_copies(event, self.shadow.tracked_entries(scan))
            start.last_copy = RepeatedCopy(self.shadow, scan, copied)

    # The average counts a step. Call `prepare_teacher` before any of these that may write.

    def _copy_and_report(self, event: Event) -> None:
        """Make the copies that `event` calls for, and then apply it to all tensors.

        The scan comes first, so a model that no longer fits is refused before any phase changes.
        """
        scan = self.rescan()
        self._make_copies(event, self.shadow.tracked_entries(scan))
        self._report(event)

    def jump_over_start_step(self) -> None:
        """Prepare a step that passes over `start_step` and keeps the weights that were given."""
        self._report(Event.JUMP_OVER_START_STEP)

    def skip_update(self) -> None:
        """Carry out a step that does not move the average. In mid-run, this needs no scan."""
        if not self.life_cycle.is_affected_by(Event.SKIPPED_UPDATE):
            return
        if self.life_cycle.calls_for_any_copy(Event.SKIPPED_UPDATE):
            self._copy_and_report(Event.SKIPPED_UPDATE)
        else:
            self._report(Event.SKIPPED_UPDATE)

    def update_before_start_step(self) -> None:
        """Carry out a step at which the average is the live model. Only a teacher needs a copy."""
        kept_frozen = self._given_frozen_names()  # read before the event ends the phase GIVEN
        self._report(Event.UPDATE_BEFORE_START_STEP)
        if self.teacher:
            with self.teacher.updating():
                self.teacher.refresh_from_live(kept_frozen)

    def update(self, update: Update) -> None:
        """Move the shadow towards the live weights, and copy the result into the teacher."""
        kept_frozen = self._given_frozen_names()  # read before the event ends the phase GIVEN
        if self.life_cycle.is_affected_by(Event.UPDATE):
            self._copy_and_report(Event.UPDATE)

        teacher = self.teacher
        if teacher is None:
            self._update_shadow(update)
            return
        with teacher.updating():
            already_copied = self._update_shadow(update)
            if teacher.shadow_has_changed():
                self._replan_teacher(teacher)
            teacher.refresh_from_shadow(already_copied, kept_frozen)

    def _update_shadow(self, update: Update) -> Collection[str]:
        """Move the shadow towards the live weights, with a new plan if the model has changed.

        Returns:
            The names whose averages a fused kernel has also written into the teacher.
        """
        if update.decay == 0:
            # Make a plain copy, since `lerp_` with weight 1 would keep a NaN that the shadow has.
            scan = self.rescan_and_join()
            self.shadow.copy_live(scan.entries)
            return ()
        live_shards = self.shadow.planned_live_shards()
        if live_shards is None:
            live_shards = self.shadow.plan_update(self.rescan_and_join())
        return self.shadow.update(live_shards, update)

    def _given_frozen_names(self) -> set[str]:
        """Return the names of the frozen tensors whose values were loaded into the teacher."""
        if self.teacher is None or not self.life_cycle.has_phase(Phase.GIVEN):
            return set()
        return self._given_among(self.teacher.frozen_names())

    def _given_among(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if self.life_cycle.phase_of(name) is Phase.GIVEN}

    # The average is reset or loaded

    def reset(self, kept_in_teacher: Collection[str]) -> None:
        """Start all averages from the live weights, but keep the teacher's values of some names."""
        scan = self.rescan()
        self.shadow.join(scan)
        self.life_cycle.apply_to_all(Event.MADE_OR_RESET)
        self.life_cycle.apply_to(Event.TEACHER_LOADED, kept_in_teacher)
        self._start_again()

    def restart(self, names: Collection[str]) -> None:
        """Make these tensors follow the model again, and leave all others as they are."""
        self.life_cycle.apply_to(Event.LEFT_OUT_OF_LOAD, names)
        self._start_again()

    def load(self, loaded: LoadedTensors, fill: Callable[[], object]) -> None:
        """Take a loaded average. `fill` writes its values into the shadow tensors."""
        given_earlier = self._given_names_that_outlast(loaded)
        # `fill` also writes the teacher, wherever the teacher stores an average.
        with self._rewriting_teacher():
            fill()
        self.shadow.add(loaded.newly_tracked)
        self.shadow.drop(loaded.joining)

        if loaded.is_before_averaging:
            # A state that was saved before averaging began is the state of a new average.
            self.life_cycle.apply_to_all(Event.MADE_OR_RESET)
        else:
            self.life_cycle.apply_to_all(Event.AVERAGE_LOADED)
        self.life_cycle.apply_to(Event.LEFT_OUT_OF_LOAD, loaded.lacking)
        if self.teacher:
            self._load_teacher(self.teacher, loaded, given_earlier)
        self._start_again()

    def _rewriting_teacher(self) -> AbstractContextManager[None]:
        """Return the context for a write to the teacher, or an empty context if there is none."""
        return self.teacher.rewriting() if self.teacher else nullcontext()

    def _given_names_that_outlast(self, loaded: LoadedTensors) -> set[str]:
        """Return the names that were loaded into the teacher earlier, and may stay after `loaded`.

        After bare weights, any of them may stay. After a whole state only the frozen ones may,
        because the saved run's last update had overwritten all others in its teacher.

        A tracked tensor never stays. `_load_teacher` sees to that, since the load may change which
        tensors are tracked.
        """
        if self.teacher is None:
            return set()
        if loaded.is_whole_state:
            return self._given_frozen_names()
        return self._given_among(pair.original.name for pair in self.teacher.pairs)

    def _load_teacher(
        self, teacher: Teacher, loaded: LoadedTensors, given_earlier: set[str]
    ) -> None:
        """Decide what each of the teacher's tensors holds after a load of the average.

        Each of the four rules below overrides the rules before it. Afterwards, `_start_again`
        writes the tensors that follow the model, and the other averages, into the teacher.

        Args:
            teacher: This tracker's teacher.
            loaded: The load. `LoadedTensors` explains "lagging" and `kept_in_teacher`.
            given_earlier: The result of `_given_names_that_outlast`, from before the load.
        """
        if teacher.shadow_has_changed():
            self._replan_teacher(teacher)
        kept = loaded.kept_in_teacher
        tracked = self.shadow.tensors

        # 1. An untracked tensor follows the model.
        untracked = [pair.original for pair in teacher.pairs if pair.original.name not in tracked]
        self.life_cycle.apply_to(Event.LEFT_OUT_OF_LOAD, _all_names(untracked))

        # 2. An untracked tensor that was loaded into the teacher earlier keeps those values.
        self.life_cycle.apply_to(Event.TEACHER_LOADED, given_earlier - tracked.keys())

        # 3. A lagging tensor gets its saved values.
        lagging = {name: saved for name, saved in loaded.lagging.items() if name not in kept}
        written_names = teacher.write_lagging(lagging)
        self.life_cycle.apply_to(Event.AVERAGE_LOADED, written_names)

        # 4. A tensor in `kept` keeps the teacher's values, and any average of it takes them over.
        # The tensor is marked as GIVEN first, so that the average just loaded is not overwritten
        # where it only has more precision than the teacher.
        self.life_cycle.apply_to(Event.TEACHER_LOADED, kept)
        self._take_from_teacher([pair for pair in teacher.pairs if pair.original.name in kept])

    def _start_again(self) -> None:
        """End a reset or a load: copy the tensors that follow the model, and write the teacher."""
        scan = self.rescan()
        self._copy_into_shadow(self._following_among(scan.entries))
        if self.teacher:
            self._write_whole_teacher(self.teacher)
        self._open_start(scan)

    def _write_whole_teacher(self, teacher: Teacher) -> None:
        """Give the teacher the live tensors that follow the model, and all other averages."""
        if teacher.shadow_has_changed():
            self._replan_teacher(teacher)
        # Several tensors of the teacher may stand for one entry of the model.
        distinct_entries = dict.fromkeys(pair.original for pair in teacher.pairs)
        teacher.write_all(self._following_among(distinct_entries))

    def _following_among(self, entries: Iterable[Entry]) -> list[Entry]:
        phase_of = self.life_cycle.phase_of
        return [entry for entry in entries if phase_of(entry.name) is Phase.FOLLOWING]


def _all_names(entries: Iterable[Entry]) -> list[str]:
    """Return every name of these entries, also the further names of tied tensors."""
    return [name for entry in entries for name in entry.names]
