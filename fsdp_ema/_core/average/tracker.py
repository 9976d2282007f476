"""`Tracker`: carrying out each event of the life cycle on the shadow and the teacher.

The shadow and the teacher know nothing of phases, and neither starts any work of the other's. This
class asks the life cycle what an event means for each tensor, and tells both what to do.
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
    """What a load of an average means for each tensor. All names are the model's."""

    new: Mapping[Entry, Tensor]  # the shadow tensors of entries that are not tracked yet
    dropped: Collection[str]  # these join at the next update, as they would have in the saved run
    lacking: Collection[str]  # tracked, but the load has nothing for them
    is_whole_state: bool  # the stored form, as opposed to bare weights
    is_live: bool  # the saved average was still the live model
    lagging: Mapping[str, Tensor]  # for the teacher; see `Teacher.lagging`
    kept_in_teacher: Collection[str]  # what was loaded into the teacher wins for these


class Tracker:
    """Keeps the shadow and the teacher in line with the model and with the life cycle.

    Attributes:
        shadow: Holds the averaged tensors.
        teacher: Writes the module that was given as `target=`.
        life: The phase of each tensor. Only this class reports events to it.
    """

    def __init__(
        self, shadow: Shadow, settings: TeacherSettings | None, others: Iterable["Tracker"]
    ) -> None:
        """Check the model and the teacher, and then take the teacher over from any `others`."""
        self.shadow = shadow
        self.life = LifeCycle()
        self.teacher: Teacher | None = None
        self._start: Start | None = None
        self._teacher_hooks: LoadHooks | None = None

        swap.refuse_if_applied(shadow.parts, "create an EMA")
        scan = self.rescan()
        # A teacher reserves tensors of the model, so it comes before the filters are checked.
        if settings:
            self.teacher = Teacher(settings, shadow, scan)
        # A pipeline stage may lack what a glob is for. The first collective call checks those.
        if not shadow.is_pipeline:
            tracks_any = any(map(shadow.selection.picks, scan.entries))
            filters.require_matches(shadow.selection.matches(scan), scan.by_name, tracks_any)
        if self.teacher:
            scan = self.rescan()  # now the shadow knows which tensors the teacher stores
        shadow.join(scan)
        if self.teacher and settings:
            self._replan_teacher(self.teacher)
            for other in others:
                other.give_up_teacher(self.teacher.slot_ids)
            if settings.starts_from_target:
                self._take_from_teacher(self.teacher.pairs)
            self._write_teacher(self.teacher)
        self._open_start(scan)

    def holds_given_weights(self) -> bool:
        """Tell whether any average is still the weights that were loaded into it."""
        if not self.life.has(Phase.GIVEN):
            return False
        return any(self.life.phase(name) is Phase.GIVEN for name in self.shadow.tensors)

    # Following a model that changes

    def rescan(self, allow_lost: bool = False) -> Scan:
        """Reshard and scan the model, and follow its changes. The shadow is then safe to touch."""
        scan = self.shadow.scan()
        matching = self.shadow.match(scan, allow_lost)
        stored_in_teacher = self.teacher.find_storage(scan) if self.teacher else {}
        self.shadow.follow(scan, matching, stored_in_teacher)
        self.life.rename(matching.earlier_names())
        return scan

    def drop_lost(self) -> list[str]:
        """Give up the averages that no longer fit the model. Return their names."""
        self.rescan(allow_lost=True)
        return self.shadow.drop_lost()

    def join(self) -> Scan:
        """Start to track what the filters pick now, each as a copy of its live tensor."""
        scan = self.rescan()
        joined = self.shadow.join(scan)
        # The other new shadow tensors were made as copies.
        self.shadow.copy_live(filter(self.shadow.is_stored_in_teacher, joined))
        return scan

    def prepare_teacher(self) -> None:
        """Refuse a teacher that no longer fits, and follow its changes. Call it before a write."""
        if teacher := self.teacher:
            teacher.prepare()
            self._take_from_teacher(teacher.find_loads(by_fingerprint=False))
            if teacher.shadow_has_changed() or not teacher.plan_holds():
                self._replan_teacher(teacher)

    def _replan_teacher(self, teacher: Teacher) -> None:
        teacher.replan(self.rescan())
        self.shadow.set_teacher_copies(teacher.copies_of_averages())
        if self._teacher_hooks:
            self._teacher_hooks.remove()
        self._teacher_hooks = LoadHooks(teacher.modules_to_watch(), self._on_teacher_load)

    def _rewriting_teacher(self) -> AbstractContextManager[None]:
        return self.teacher.rewriting() if self.teacher else nullcontext()

    def give_up_teacher(self, slot_ids: Collection[SlotId]) -> None:
        """If a newer average is going to write any tensor of our teacher, leave it to that one."""
        if self.teacher and not self.teacher.slot_ids.isdisjoint(slot_ids):
            self.notice_teacher_loads()
            self.teacher.give_up(slot_ids)
            self.shadow.move_out_of_teacher()

    # The target is loaded

    def _on_teacher_load(self, module: nn.Module, slot_ids: list[SlotId]) -> None:
        if self.teacher and not swap.over([module]):  # the end of a swap undoes a load inside it
            self._take_from_teacher(self.teacher.pairs_at(slot_ids))

    def notice_teacher_loads(self) -> None:
        """Make whatever was filled into the teacher in place the average."""
        if self.teacher:
            self._take_from_teacher(self.teacher.find_loads())

    def _take_from_teacher(self, pairs: Sequence[Pair]) -> None:
        if self.teacher and pairs:
            self.teacher.take_loaded(pairs, shadow_is_stale=self.life.is_live)
            self.life.apply(Event.TARGET_LOADED, _names(pair.original for pair in pairs))

    # The model is loaded, or an optimizer is about to step

    def _open_start(self, scan: Scan) -> None:
        """Watch the model's loads, if any tensor follows the model."""
        self._drop_start()
        if self.life.has(Phase.FOLLOWING):
            entries = scan.entries if self.teacher else self.shadow.tracked(scan)
            self._start = Start(entries, self._on_model_load)

    def _drop_start(self) -> None:
        if self._start:
            self._start.remove_hooks()
        self._start = None

    def _apply_to_all(self, event: Event) -> None:
        """Report `event`, and end the start if no tensor follows the model after it."""
        self.life.apply(event)
        if self._start and not self.life.has(Phase.FOLLOWING):
            self._drop_start()
            if self.teacher:
                self.teacher.end_start()

    def _due_for_copy(self, event: Event, entries: Iterable[Entry]) -> list[Entry]:
        return [entry for entry in entries if self.life.copies(event, entry.name)]

    def _make_copies(self, event: Event, entries: Iterable[Entry]) -> list[Entry]:
        """Make the copies of live tensors that `event` calls for. Return those entries."""
        due = self._due_for_copy(event, entries)
        if self.teacher:
            # Weights that were loaded into the teacher must be found before they are overwritten.
            self._take_from_teacher(self.teacher.find_loads_before_writing(due))
            due = self._due_for_copy(event, due)
            self.teacher.copy_live(due)
        self._copy_into_shadow(due)
        return due

    def _copy_into_shadow(self, entries: Iterable[Entry]) -> None:
        """Copy live tensors into the shadow tensors that are no part of the teacher."""
        self.shadow.copy_live(e for e in entries if not self.shadow.is_stored_in_teacher(e))

    def _on_model_load(self, module: nn.Module, slot_ids: list[SlotId]) -> None:
        if self._start and not swap.over([module]):  # the end of a swap undoes a load inside it
            self._start.forget_step()
            copied = self._make_copies(Event.MODEL_LOADED, self._start.entries_at(slot_ids))
            if self.teacher:
                self.teacher.remember_values(copied)

    def before_optimizer_step(self, optimizer: Hashable, is_before_start: bool) -> None:
        """Take the weights that averaging will start from, before `optimizer` changes them."""
        start = self._start
        if start is None:
            return
        if is_before_start:
            if not step_internals.in_backward():
                self.notice_teacher_loads()
            self._apply_to_all(Event.OPTIMIZER_STEP_BEFORE_START)
            return
        event = Event.OPTIMIZER_STEP_WITH_TARGET if self.teacher else Event.OPTIMIZER_STEP
        if not start.continues_step(optimizer):
            self._copy_before_step(event, start)
        start.note_step(optimizer)
        self._apply_to_all(event)

    def _copy_before_step(self, event: Event, start: Start) -> None:
        if start.last_copy and start.last_copy.try_to_run():
            return
        if step_internals.in_backward():
            # FSDP2 would not survive the resharding that a scan or a write to the teacher needs.
            self._copy_into_shadow(self._due_for_copy(event, start.entries))
            return
        self.prepare_teacher()
        scan = self.rescan()
        if self.life.usual_phase is Phase.FOLLOWING:
            self.life.apply(Event.JOINED_AT_START, _names(self.shadow.join(scan)))
        if self.teacher:
            # Buffers that are not averaged reach a teacher with the updates.
            tracked = self.shadow.tensors
            entries = [e for e in scan.entries if e.name in tracked or not e.is_buffer]
            self._make_copies(event, entries)
        else:
            copied = self._make_copies(event, self.shadow.tracked(scan))
            start.last_copy = RepeatedCopy(self.shadow, scan, copied)

    # The average counts a step. Each of these needs `prepare_teacher` first.

    def _copy_and_apply(self, event: Event) -> None:
        """Make the copies that `event` calls for, and report it.

        The scan comes first, so a model that no longer fits is refused before any phase changes.
        """
        self._make_copies(event, self.shadow.tracked(self.rescan()))
        self._apply_to_all(event)

    def pass_over_start(self) -> None:
        self._apply_to_all(Event.JUMP_OVER_START)

    def skip_update(self) -> None:
        """Count a step that leaves the shadow alone. In mid-run, it needs no scan."""
        if not self.life.is_affected_by(Event.SKIPPED_UPDATE):
            return
        if self.life.copies_any(Event.SKIPPED_UPDATE):
            self._copy_and_apply(Event.SKIPPED_UPDATE)
        else:
            self._apply_to_all(Event.SKIPPED_UPDATE)

    def update_before_start(self) -> None:
        """Count a step at which the average is the live model. Only a teacher needs a copy."""
        kept_frozen = self._given_frozen_names()
        self._apply_to_all(Event.UPDATE_BEFORE_START)
        if self.teacher:
            with self.teacher.updating():
                self.teacher.refresh_from_live(kept_frozen)

    def update(self, update: Update) -> None:
        """Move the shadow towards the live weights, and copy the result into the teacher."""
        kept_frozen = self._given_frozen_names()
        if self.life.is_affected_by(Event.UPDATE):
            self._copy_and_apply(Event.UPDATE)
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
        """Return the names whose averages a fused kernel has also written into the teacher."""
        if update.decay == 0:  # a plain copy, since `lerp_` with weight 1 would keep a NaN
            self.shadow.copy_live(self.join().entries)
            return ()
        live_shards = self.shadow.planned_live_shards()
        if live_shards is None:
            live_shards = self.shadow.plan_update(self.join())
        return self.shadow.update(live_shards, update)

    def _given_frozen_names(self) -> set[str]:
        """Return the names of the frozen tensors that were loaded into the teacher."""
        if not (self.teacher and self.life.has(Phase.GIVEN)):
            return set()
        return self._given_among(self.teacher.frozen_names())

    def _given_among(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if self.life.phase(name) is Phase.GIVEN}

    # The average is reset or loaded

    def reset(self, kept_in_teacher: Collection[str]) -> None:
        """Start from the live weights, but for the names whose teacher tensors are to stay."""
        self.shadow.join(self.rescan())
        self.life.apply(Event.MADE_OR_RESET)
        self.life.apply(Event.TARGET_LOADED, kept_in_teacher)
        self._start_again()

    def restart(self, names: Collection[str]) -> None:
        """Make these tensors follow the model again, and leave all others as they are."""
        self.life.apply(Event.LEFT_OUT_OF_LOAD, names)
        self._start_again()

    def load(self, loaded: LoadedTensors, fill: Callable[[], object]) -> None:
        """Take a loaded average. `fill` writes its values into the shadow tensors."""
        staying = self._given_names_that_outlast(loaded)
        with self._rewriting_teacher():
            fill()
        self.shadow.add(loaded.new)
        self.shadow.drop(loaded.dropped)
        # A state that was saved before averaging began is that of a new average.
        self.life.apply(Event.MADE_OR_RESET if loaded.is_live else Event.AVERAGE_LOADED)
        self.life.apply(Event.LEFT_OUT_OF_LOAD, loaded.lacking)
        if self.teacher:
            self._load_teacher(self.teacher, loaded, staying)
        self._start_again()

    def _given_names_that_outlast(self, loaded: LoadedTensors) -> set[str]:
        """Return the names of the earlier loads into the teacher that `loaded` does not replace.

        Bare weights replace only tracked tensors. A whole state spares only frozen ones: the
        teacher's others were copied from the model at the last update of the saved run.
        """
        if self.teacher is None or loaded.is_whole_state:
            return self._given_frozen_names()
        return self._given_among(pair.original.name for pair in self.teacher.pairs)

    def _load_teacher(self, teacher: Teacher, loaded: LoadedTensors, staying: set[str]) -> None:
        """Decide what each of the teacher's tensors holds after a load of the average."""
        if teacher.shadow_has_changed():
            self._replan_teacher(teacher)
        kept, tracked = loaded.kept_in_teacher, self.shadow.tensors
        # An untracked tensor follows the model, unless it was loaded into the teacher earlier, ...
        untracked = [pair.original for pair in teacher.pairs if pair.original.name not in tracked]
        self.life.apply(Event.LEFT_OUT_OF_LOAD, _names(untracked))
        self.life.apply(Event.TARGET_LOADED, staying - tracked.keys())
        # ... or the saved average has it, ...
        lagging = {name: saved for name, saved in loaded.lagging.items() if name not in kept}
        self.life.apply(Event.AVERAGE_LOADED, teacher.write_lagging(lagging))
        # ... or the same call has loaded the teacher. That may win for a tracked tensor too.
        # The phase comes first, so that the loaded shadow keeps its extra precision.
        self.life.apply(Event.TARGET_LOADED, kept)
        self._take_from_teacher([pair for pair in teacher.pairs if pair.original.name in kept])

    def _following(self, entries: Iterable[Entry]) -> list[Entry]:
        return [entry for entry in entries if self.life.phase(entry.name) is Phase.FOLLOWING]

    def _start_again(self) -> None:
        """Copy what follows the model after a reset or a load, and write the whole teacher."""
        scan = self.rescan()
        self._copy_into_shadow(self._following(scan.entries))
        if self.teacher:
            self._write_teacher(self.teacher)
        self._open_start(scan)

    def _write_teacher(self, teacher: Teacher) -> None:
        if teacher.shadow_has_changed():
            self._replan_teacher(teacher)
        following = self._following(dict.fromkeys(pair.original for pair in teacher.pairs))
        teacher.write_all(following)


def _names(entries: Iterable[Entry]) -> list[str]:
    return [name for entry in entries for name in entry.names]
