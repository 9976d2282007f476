"""`Average`: the object behind each `EMA`, which steps, resets and reads the average.

`Average.advance` is one step of the average, and the place to begin. [Note: counting steps] says
which steps are updates, and [Note: the life cycle] says where the average of each tensor is.
"""

import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from ..._base.messages import listing
from ...errors import EMAError, warn
from ...schedules import Schedule
from ..model import swap
from ..model.optimizer_modes import HeldModeSwitches
from ..model.scan import Entry, Model, Scan, parts_of
from ..model.swap import Swap
from ..shadow.shadow import Shadow
from ..teacher.teacher import TeacherSettings
from ..torch import comparing, dtensor, overwriting, tensors
from ..update.interface import Update
from . import stored_form, user_warnings
from .attachment import Attachment
from .life_cycle import Phase
from .optimizer_log import OptimizerLog
from .step_rule import Counters, Position, StepRule
from .stored_form import Settings
from .tracker import LoadedTensors, Tracker
from .user_warnings import RunSetup

# All averages of the process. Each average registers as a reader of weights, and nothing else does,
# so the two are one set. The hook on all optimizers goes through it, and so does a new teacher, to
# find an older average that writes the same module.
all_averages = cast("weakref.WeakSet[Average]", overwriting.weight_readers)


class Use(Enum):
    """The use that a caller will make of the averaged tensors.

    The use matters for a tensor whose average is still the live tensor, since its shadow tensor may
    be stale.

    Attributes:
        READ: The caller reads the tensors at once. So the live tensor itself can serve, and any
            copy is made on the host.
        KEEP: The caller keeps the tensors. It gets the shadow tensor if that has the live values,
            and otherwise a copy of the live tensor.
        FILL: The caller may fill the tensors in place, as `dcp.load` does. It always gets a copy,
            because a load of the model would overwrite the live tensor and the shadow tensor.
    """

    READ = auto()
    KEEP = auto()
    FILL = auto()


class RankSummary(NamedTuple):
    """The facts about its part of an average that one rank sends to the other ranks.

    Attributes:
        settings: The settings that decide the average's values.
        progress: The counters, each under the words by which an error message names it.
        is_tracked: For each name of this rank's model, whether it is tracked.
        matches: In a pipeline, whether each glob matches in this stage, by the filter's argument
            and the glob. Empty for a whole model, whose globs the constructor has checked.
    """

    settings: Settings
    progress: dict[str, object]
    is_tracked: dict[str, bool]
    matches: Mapping[tuple[str, str], int]


class Average:
    """One rank's part of an EMA: its counters, shadow tensors and optional teacher.

    No method runs a collective. The attributes are the parts that do the work, and only
    `_core/average` and `_core/hooks` touch them. All other code calls the methods and properties
    here, or plans a load with the functions of `loading`.

    Attributes:
        rule: Counts the steps, and turns each into a decay.
        shadow: Holds the averaged tensors.
        tracker: Carries out each event of the life cycle on the shadow and any teacher.
        optimizer_log: Counts the optimizers' steps since the average's own last step. See
            [Note: the global hook].
    """

    def __init__(self, rule: StepRule, shadow: Shadow, teacher: TeacherSettings | None) -> None:
        self.rule = rule
        self.shadow = shadow
        other_trackers = [other.tracker for other in all_averages]
        self.tracker: Tracker = Tracker(shadow, teacher, other_trackers)
        self.optimizer_log = OptimizerLog(shadow)
        self._attachment: Attachment | None = None
        self._remembered_optimizers: list[object] = []  # see `remember_optimizers`
        self._revision = 0
        # Whether `advance` has counted a step since the average was made, reset or loaded. The
        # steps of a saved run do not count here, as they do for `rule.was_never_stepped`.
        self._has_stepped = False
        self._step_listener: Callable[[int], None] | None = None
        # The untracked tensors that were given to `refit`. They last until the average changes.
        self._refitted: dict[str, Tensor] = {}
        # The tensor under "step" in the last state that was handed out to be filled. It identifies
        # that state when it comes back. See `loaded_into_teacher_along_with`.
        self._step_of_last_state: weakref.ref[Tensor] | None = None
        all_averages.add(self)

    # The present state

    @property
    def counters(self) -> Counters:
        return self.rule.counters

    @property
    def position(self) -> Position:
        return self.rule.position

    @property
    def schedule(self) -> Schedule:
        return self.rule.schedule

    @property
    def settings(self) -> Settings:
        return stored_form.settings(self.rule, self.shadow)

    @property
    def origin(self) -> int:
        """The step from which the schedule counts. See [Note: counting steps]."""
        return self.rule.origin

    @property
    def model_parts(self) -> Sequence[nn.Module]:
        """The bare model, or this rank's pipeline parts."""
        return self.shadow.parts

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The shadow tensor of each tracked name, as of the last scan.

        Until averaging begins, these tensors may be stale. `shards` gives the average's values.
        """
        return self.shadow.tensors

    @property
    def revision(self) -> int:
        """A number that rises whenever the average is stepped, reset or loaded."""
        return self._revision

    @property
    def has_teacher(self) -> bool:
        return self.tracker.teacher is not None

    @property
    def follows_the_model(self) -> bool:
        """True while any tensor has yet to take the weights that its average will start from."""
        return self.tracker.life_cycle.has_phase(Phase.FOLLOWING)

    @property
    def has_lost_its_teacher(self) -> bool:
        """True if a newer average has taken over the teacher."""
        teacher = self.tracker.teacher
        return teacher is not None and teacher.is_given_up

    @property
    def attachment(self) -> Attachment | None:
        """The link to the optimizers or the trainer that step the average, or None if detached."""
        attachment = self._attachment
        if attachment is None or attachment.has_ended:
            return None
        return attachment

    @property
    def is_attached(self) -> bool:
        return self.attachment is not None

    @property
    def is_applied(self) -> bool:
        """True if the innermost swap that is open on the model is a swap of this average."""
        return self.applied_average is self

    @property
    def applied_average(self) -> "Average | None":
        """The average of the innermost swap that is open on the model, which may be another."""
        return cast("Average | None", swap.applied_by(self._model_modules()))

    def _model_modules(self) -> Iterator[nn.Module]:
        for part in self.shadow.parts:
            yield from part.modules()

    def averaged_steps(self, step: int) -> int:
        """Return `step` minus the `origin`, rounded down to a multiple of `update_every`."""
        return self.rule.averaged_steps(step)

    def next_step(self, step: int | None) -> int:
        """Return the step that `advance(step)` would move to. Raise if that step goes back."""
        return self.rule.next_step(step)

    def summary(self, scan: Scan) -> RankSummary:
        """Return the facts that all ranks must agree on, for their shards to be one average."""
        rule = self.rule
        shadow = self.shadow
        return RankSummary(
            settings=self.settings,
            progress={
                "step": rule.step,
                "last reset": rule.reset_step,
                "update count": rule.num_updates,
                "last decay": rule.last_decay,
                "state": "started" if self._has_stepped else "not started",
            },
            is_tracked={name: name in shadow.tensors for name in scan.by_name},
            matches=shadow.selection.matches(scan) if shadow.is_pipeline else {},
        )

    # Changing the settings

    def set_decay(self, decay: float | Schedule) -> None:
        self.rule.choose_decay(decay)

    def set_counters(self, counters: Counters) -> None:
        """Replace the counters and keep the tensors, for a trainer that counts the steps itself."""
        self.rule.set_counters(counters)

    def ignore_teacher_of(self, other: "Average") -> None:
        """Never track the tensors of the model that `other` writes as its teacher."""
        self.shadow.selection.reserve(other.shadow.selection.reserved)

    def is_written_by_a_teacher(self, name: str) -> bool:
        """Return whether this tensor of the model is a part of a teacher that we know of."""
        return name in self.shadow.selection.reserved

    def attach(self, attachment: Attachment) -> None:
        """Record that `attachment` steps this average from now on. The caller sets up the hooks."""
        self._attachment = attachment
        self.optimizer_log.forget_steps()

    def remember_optimizers(self, optimizers: Sequence[object]) -> None:
        """Make swaps hold back these optimizers' `eval()` and `train()`, even when detached."""
        self._remembered_optimizers = list(optimizers)

    def detach(self) -> None:
        """End the attachment, if there is one. Raise if it is a trainer's."""
        attachment = self.attachment
        if attachment is None:
            return
        if attachment.is_by_trainer:
            raise EMAError(
                "A trainer is stepping this EMA, so it cannot be detached before training "
                "ends. To hold the average still, set ema.decay = 1."
            )
        attachment.end()

    def set_step_listener(self, listener: Callable[[int], None]) -> None:
        """Call `listener` after each reset or load, with the new step, which may be earlier."""
        self._step_listener = listener

    # Scanning the model

    def scan(self, allow_lost: bool = False) -> Scan:
        """Reshard and scan the model, and follow any changes of the model and the teacher.

        Every use of the average begins here, except an update. Unless `allow_lost`, an average
        whose tensor has left the model or was resized is refused.
        """
        scan = self.tracker.rescan(allow_lost)
        self.tracker.notice_teacher_loads()
        # A teacher that no longer fits must stop only the calls that write it, and no reader. Those
        # calls run `prepare_teacher` again, and get the error then.
        with suppress(EMAError):
            self.tracker.prepare_teacher()
        return scan

    def scan_live(self, action: str, allow_lost: bool = False) -> Scan:
        """Call `scan`, but first raise if a swap has replaced the model's live weights.

        `action` completes the words "Cannot ..." in the error.
        """
        swap.refuse_if_applied(self.shadow.parts, action)
        return self.scan(allow_lost)

    def scan_to_load(self) -> Scan:
        """Call `scan` before a load. Raise inside a swap, or if the teacher cannot be written."""
        scan = self.scan_live("load an average")
        self.tracker.prepare_teacher()
        return scan

    def entries_whose_average_is_live(self) -> list[Entry]:
        """Return the tracked entries whose average is still the live tensor.

        These are the entries in the phase FOLLOWING, and also those in the phase WAITING.
        """
        tracked = self.shadow.tracked_entries(self.scan())
        life_cycle = self.tracker.life_cycle
        return [entry for entry in tracked if life_cycle.average_is_live(entry.name)]

    def live_tensors_to_average(self) -> list[Tensor]:
        """Return the model's tensors that are averaged, or will be once they are unfrozen."""
        live_tensors = []
        for entry in self.shadow.scan().entries:
            if self.shadow.selection.allows(entry):
                live_tensors += entry.tensors
        return live_tensors

    # Refusals

    def is_for(self, model: Model) -> bool:
        """Return whether `model`, without its wrappers, is the model that this average is of."""
        given_ids = [id(part) for part in parts_of(model)]
        return given_ids == [id(part) for part in self.shadow.parts]

    def require_same_model(self, model: Model | None) -> None:
        """Raise if `model` is given, and is not the model that this average is of."""
        if model is not None and not self.is_for(model):
            raise ValueError(
                f"This {type(model).__name__} is not the model that the EMA was made for. Leave "
                "the argument out; to fill another module, use copy_to()."
            )

    def require_manual_update(self, model: Model | None) -> None:
        """Raise if a user's `update(model)` names another model, or the average is attached."""
        self.require_same_model(model)
        if self.is_attached:
            raise EMAError(
                "This EMA is attached to an optimizer, so update() would count the step twice. "
                "Drop the call, or call detach() first."
            )

    def require_ready(self, action: str) -> None:
        """Raise if no step can be counted now, because of an open swap or a CUDA graph capture.

        Both causes can be known before an optimizer steps, so the hooks refuse that step too.
        `action` completes the words "Cannot ..." in the error.
        """
        swap.refuse_if_applied(self.shadow.parts, action)
        for device_type in self.shadow.accelerators:
            device_module = torch.get_device_module(device_type)
            is_capturing = getattr(device_module, "is_current_stream_capturing", None)
            if is_capturing and is_capturing():
                raise EMAError(
                    f"Cannot {action} while a CUDA graph is being captured: a replay would repeat "
                    "this step's decay, and count no step. Leave the EMA unattached, and call "
                    "update() after each replay."
                )

    def is_ready(self) -> bool:
        """Return whether `require_ready` would pass."""
        try:
            self.require_ready("go on")
        except EMAError:
            return False
        return True

    # Stepping

    def release_weights(self) -> None:
        """Make later writes to the live weights wait until an overlapped update has read them."""
        self.shadow.release_weights()

    def before_optimizer_step(self, optimizer_key: Hashable) -> None:
        """Report that an optimizer is about to step, so that the starting weights can be copied.

        `optimizer_key` tells that optimizer from the others that train the model.
        """
        self.tracker.before_optimizer_step(optimizer_key, is_waiting=self.rule.is_waiting)

    def advance(self, step: int | None, decay: float | None, overlap: bool = False) -> None:
        """Count one step, and update the shadow and the teacher if that step calls for it.

        Args:
            step: The caller's own count, or None for the next step. The present step does nothing.
            decay: Takes the place of the schedule's decay. None uses the schedule.
            overlap: Whether an offloaded update may go on reading the weights after this returns.
        """
        self.require_ready("update the average")
        rule = self.rule
        step = rule.next_step(step)
        if step == rule.step:
            return

        decay = self._prepare_step(step, decay)
        if decay is not None:
            with record_function("fsdp_ema.update"):
                self.tracker.update(Update(decay, step, rule.num_updates + 1, overlap))
            self._refitted = {}
        elif step < rule.first_copy_step:
            self.tracker.update_before_start_step()
            self._refitted = {}
        else:
            self.tracker.skip_update()

        rule.advance_to(step, decay)
        self._has_stepped = True
        self._revision += 1
        self.optimizer_log.forget_steps()

    def _prepare_step(self, step: int, given_decay: float | None) -> float | None:
        """Find the decay of the move to `step`, and get the teacher and the phases ready for it.

        A bad schedule, or a teacher that no longer fits, is refused here, before the step counts.

        Returns:
            The decay of the step. That is None before `start_step`, between the steps that
            `update_every` picks, and between windows.
        """
        rule = self.rule
        tracker = self.tracker
        decay = rule.decay_for(step, given_decay)
        # Other steps with no decay go on below. A step during the wait writes the teacher, and the
        # first step of a new, reset or loaded average looks for given weights, to warn about them.
        is_skipped_in_mid_run = decay is None and self._has_stepped and not rule.is_waiting
        if is_skipped_in_mid_run:
            return None
        tracker.prepare_teacher()

        if rule.jumps_over_start_step(step):
            tracker.notice_teacher_loads()
            if tracker.holds_given_weights():
                # The given weights take the place of the copy at `start_step`.
                tracker.jump_over_start_step()
                return rule.decay_after_first_copy(step, given_decay)

        # Warn if the schedule will erase given weights, but only at the first step. Weights that
        # are loaded later in a run are that run's own average, which the schedule may well replace.
        if rule.was_never_stepped and tracker.holds_given_weights():
            coming_decay = rule.next_decay() if decay is None else decay
            if rule.erases_average(coming_decay):
                user_warnings.warn_of_replaced_weights(rule)
        return decay

    # Resetting and loading

    def reset(self, step: int, from_loaded_teacher: bool = False) -> None:
        """Become a new average of the live weights, whose count is `step`.

        With `from_loaded_teacher`, the tensors that the present load has written in the teacher
        start from those values, and not from the live weights.
        """
        self.scan_live("reset the average", allow_lost=True)
        self.tracker.drop_lost()
        self.tracker.prepare_teacher()
        kept_in_teacher = self.recently_loaded_into_teacher() if from_loaded_teacher else set()
        self.tracker.reset(kept_in_teacher)
        self.rule.reset(step)
        self._after_reset_or_load()

    def restart(self, names: Collection[str]) -> None:
        """Right after a load, let these tensors start from the model, as if it had lacked them."""
        self.scan_to_load()
        self.tracker.restart(names)
        self._revision += 1

    def reset_changed(self) -> list[str]:
        """Give up the lost averages, and start each new or resized tensor as a copy.

        Returns:
            The names of the averages that were given up.
        """
        self.scan_live("reset averages", allow_lost=True)
        dropped_names = self.tracker.drop_lost()
        self.tracker.rescan_and_join()
        self._revision += 1
        return dropped_names

    def begin_checkpoint_load(self) -> None:
        """Mark the beginning of a checkpoint's load. Raise if no load can be done now.

        Whatever is loaded into the teacher from here on counts as a part of this load.
        """
        self.scan_to_load()
        if self.tracker.teacher:
            self.tracker.teacher.forget_recent_loads()

    def recently_loaded_into_teacher(self) -> set[str]:
        """Return the model's names of the teacher tensors that the present load has written."""
        self.tracker.notice_teacher_loads()
        teacher = self.tracker.teacher
        return teacher.recently_loaded_names() if teacher else set()

    def loaded_into_teacher_along_with(self, state: Mapping[str, object]) -> set[str]:
        """Return the names whose teacher tensors were loaded by the same `dcp.load` as `state`.

        `dcp.load` takes our `state_dict()`, fills all tensors in place, and hands the state back to
        `load_state_dict`. A state that did not come from our last `state_dict()` gives no names.
        """
        if self._step_of_last_state is None:
            return set()
        is_handed_back = self._step_of_last_state() is state["step"]
        return self.recently_loaded_into_teacher() if is_handed_back else set()

    def teacher_fingerprints(self, names: Collection[str]) -> object:
        """Return a value that changes when the teacher's averaged parameters of these names do."""
        teacher = self.tracker.teacher
        return teacher.fingerprints(names) if teacher else None

    def load(
        self,
        loaded: LoadedTensors,
        fill: Callable[[], object],
        counters: Counters,
        schedule: Schedule,
    ) -> None:
        """Become the average that an `AverageLoad` has checked. `fill` writes the shadow."""
        self.tracker.load(loaded, fill)
        self.rule.load(counters, schedule)
        self._after_reset_or_load()

    def _after_reset_or_load(self) -> None:
        """Forget what was known of the earlier average, and tell the listener the new step."""
        self._refitted = {}
        self._revision += 1
        self._has_stepped = False
        self.optimizer_log.forget_steps()
        if self._step_listener:
            self._step_listener(self.rule.step)

    def refit(self, values: Mapping[str, Tensor]) -> None:
        """Make tensors that were fitted to the average inside a swap a part of the average.

        A post-hoc search may fit the statistics of normalization layers in this way. A tracked
        tensor is copied into the shadow. An untracked tensor is kept, and stands in for the live
        tensor until the next update, reset or load.
        """
        self.shadow.finish()
        for name, value in values.items():
            if name in self.shadow.tensors:
                shadow_shard = dtensor.local(self.shadow.tensors[name])
                tensors.bounded_copy(shadow_shard, dtensor.local(value))
            else:
                self._refitted[name] = value

    # Warnings

    def is_mostly_the_start(self) -> bool:
        """Return whether `warn_if_mostly_the_start` would give a warning."""
        return user_warnings.is_mostly_the_start(self.rule.counters, self.rule.is_waiting)

    def warn_if_mostly_the_start(self) -> None:
        """Warn if the average has averaged nothing, or still has much of its starting weights."""
        setup = RunSetup(
            is_attached=self.is_attached,
            has_teacher=self.has_teacher,
            user_chose_decay=self.rule.default_schedule is None,
        )
        user_warnings.warn_if_mostly_the_start(
            self.rule.counters, self.rule.is_waiting, self.settings, setup
        )

    def warn_if_reset_loses_teacher(self) -> None:
        """Warn if a `reset(step)` would overwrite weights that were just loaded into the teacher.

        A user may take that call for a way to set only the count.
        """
        self.tracker.notice_teacher_loads()
        if self.has_teacher and self.rule.was_never_stepped and self.tracker.holds_given_weights():
            user_warnings.warn_of_overwritten_teacher()

    def warn_if_changed_without_updates(self, scan: Scan) -> None:
        """Warn if the model's weights have changed, but the average is not being stepped."""
        if not self.rule.was_never_stepped or self.is_attached:
            return
        if swap.open_swaps_on(scan.modules):
            return  # the model does not hold its live weights now
        user_warnings.warn_if_weights_moved(self.shadow, self.tracker.life_cycle, scan)

    # Reading and swapping

    def model_values(self, scan: Scan) -> dict[str, Tensor]:
        """Return every tensor of the averaged model, under its first name.

        That is the average of each tracked tensor, and the live or refitted value of each other.
        """
        if swap.applied_by(scan.modules) is self:
            # Inside a swap of this average, the model is the averaged model. The user may have
            # refitted one of its tensors, such as a statistic, so the values come from the model.
            return {entry.name: entry.tensor for entry in scan.entries}

        values = swap.live_tensors_by_name(scan)
        for record in self.shadow.records:
            name = record.names[0]
            if not self.tracker.life_cycle.average_is_live(name):
                values[name] = record.shadow_tensor
        for name, refitted in self._refitted.items():
            if name in values:
                values[name] = refitted
        return values

    def swap_in(self, backup_device: torch.device | None) -> Swap:
        """Put the average into the model, and return the open swap.

        The live weights are backed up on `backup_device`, or with None on their own devices.
        """
        scan = self.scan()
        self.warn_if_changed_without_updates(scan)
        values = self.model_values(scan)
        open_swap = Swap(self, scan, values, self.shadow.tensors, backup_device)
        # A schedule-free optimizer's `eval()` and `train()` move the weights, so those calls are
        # held back until the live weights have returned.
        held_switches = HeldModeSwitches(self._optimizers_of_the_model())
        open_swap.on_close.append(held_switches.release)
        return open_swap

    def _optimizers_of_the_model(self) -> list[object]:
        """Return the optimizers that any average of this model knows of.

        The other averages count because the result of a post-hoc search is attached to nothing.
        """
        optimizers: list[object] = []
        for average in list(all_averages):
            if not average.is_for(self.model_parts):
                continue
            optimizers += average._remembered_optimizers  # noqa: SLF001
            if average.attachment:
                optimizers += average.attachment.optimizers
        return list({id(optimizer): optimizer for optimizer in optimizers}.values())

    def finish_interrupted_swaps(self) -> None:
        """Finish each swap on the model whose `restore` was cut short, the innermost first."""
        for open_swap in reversed(swap.open_swaps_on(self._model_modules())):
            if open_swap.is_ending:
                open_swap.restore()

    def shards(self, scan: Scan, use: Use) -> dict[str, Tensor]:
        """Return the average of each tracked tensor, under all its names, and change nothing.

        The result also has the lost averages, which stay readable until they are given up.
        """
        shards = {}
        for lost_record in self.shadow.lost:
            shards.update(dict.fromkeys(lost_record.names, lost_record.shadow_tensor))
        shards.update(self.shadow.tensors)

        # Where the average is still the live tensor, the shadow tensor may be stale.
        average_is_live = self.tracker.life_cycle.average_is_live
        live_records = [each for each in self.shadow.records if average_is_live(each.names[0])]
        if live_records:
            live_values = swap.live_tensors_by_name(scan)
            for record in live_records:
                live = live_values[record.names[0]]
                value = _live_tensor_as_average(live, record.shadow_tensor, use)
                shards.update(dict.fromkeys(record.names, value))
        return shards

    def state(self, scan: Scan, use: Use = Use.READ) -> dict[str, Any]:
        """Return the stored form of the average, with this rank's shards."""
        if self.shadow.lost:
            warn(
                f"{listing(self.shadow.lost.values(), 3)}, so this state will not load into the "
                "model as it is now. To give up those averages, call reset_changed()."
            )
        # A save must not take room on the device for a second set of tensors, so its copies are
        # made on the host.
        copy_device = torch.device("cpu") if use is Use.READ else None

        teacher = self.tracker.teacher
        lagging = {}
        if teacher and self.rule.skips_steps:
            for name, tensor in teacher.lagging().items():
                lagging[name] = dtensor.clone(tensor, device=copy_device)

        shards = self.shards(scan, use)
        life_cycle = self.tracker.life_cycle
        is_live = all(life_cycle.average_is_live(name) for name in self.shadow.tensors)
        state = stored_form.pack(
            shards, lagging, self.rule, self.shadow, is_live, scan, copy_device
        )

        if teacher and use is Use.FILL:
            # This may be the beginning of a `dcp.load` that fills the teacher too.
            self._step_of_last_state = weakref.ref(state["step"])
            teacher.forget_recent_loads()
        return state


def _live_tensor_as_average(live: Tensor, shadow_tensor: Tensor, use: Use) -> Tensor:
    """Return a tensor with the values of `live` and the dtype of `shadow_tensor`, fit for `use`."""
    shadow_shard = dtensor.local(shadow_tensor)
    if use is Use.READ and live.dtype == shadow_shard.dtype:
        return dtensor.wrap(dtensor.local(live).detach(), live)
    if use is not Use.FILL and comparing.has_values(shadow_shard, dtensor.local(live)):
        return shadow_tensor
    device = "cpu" if use is Use.READ else shadow_shard.device
    return dtensor.clone(live, shadow_shard.dtype, device)
