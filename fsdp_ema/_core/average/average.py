"""`Average`: the object behind each `EMA`, which steps, resets and reads the average."""

import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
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
from .user_warnings import Setup

# Each average registers as a reader of weights, so that set is also the list of all averages. The
# hook on all optimizers goes through it, and so does a new teacher.
all_averages = cast("weakref.WeakSet[Average]", overwriting.weight_readers)


class Use(Enum):
    """What a caller will do with an average. It matters for one that is still the live tensor."""

    READ = "read it at once, so the live tensor can serve, or a copy of it on the host"
    KEEP = "keep it, so it gets the shadow if that has the live values, and else a copy"
    FILL = "fill it, as dcp.load does; a load of the model must not overwrite it, so it gets a copy"


class RankSummary(NamedTuple):
    """What one rank tells the others about its part of an average."""

    settings: Settings
    progress: dict[str, object]  # by the words that an error uses
    is_tracked: dict[str, bool]  # for each name of the model
    matches: Mapping[tuple[str, str], int]  # of each glob, in a pipeline stage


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
            [Note: the steps].
    """

    def __init__(self, rule: StepRule, shadow: Shadow, teacher: TeacherSettings | None) -> None:
        self.rule, self.shadow = rule, shadow
        others = [other.tracker for other in all_averages]
        self.tracker: Tracker = Tracker(shadow, teacher, others)
        self.optimizer_log = OptimizerLog(shadow)
        self._attachment: Attachment | None = None
        self._revision = 0
        self._has_stepped = False  # since the making, or the last reset or load
        self._on_step_set: Callable[[int], None] | None = None
        # Untracked tensors that a search has fitted to this average. They last until it moves.
        self._refitted: dict[str, Tensor] = {}
        self._last_state: Callable[[], object] = object  # a weak reference to its "step"
        all_averages.add(self)

    # What the average is now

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
        """The step from which the schedule counts: `start_step`, or that of a later reset."""
        return self.rule.origin

    @property
    def model_parts(self) -> Sequence[nn.Module]:
        """The bare model, or this rank's pipeline parts."""
        return self.shadow.parts

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The shadow tensor of each tracked name, as of the last scan.

        Until the first step these may lag behind the model. `shards` gives the average's values.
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
        """Whether any tensor is yet to take the weights that its average will start from."""
        return self.tracker.life.has(Phase.FOLLOWING)

    @property
    def has_lost_its_teacher(self) -> bool:
        """Whether a newer average has taken over the teacher."""
        return self.tracker.teacher is not None and self.tracker.teacher.is_given_up

    @property
    def attachment(self) -> Attachment | None:
        attachment = self._attachment
        return None if attachment is None or attachment.has_ended else attachment

    @property
    def is_attached(self) -> bool:
        return self.attachment is not None

    @property
    def is_applied(self) -> bool:
        """Whether the innermost swap that is open on the model is of this average."""
        modules = (module for part in self.shadow.parts for module in part.modules())
        return swap.applied_by(modules) is self

    def averaged_steps(self, step: int) -> int:
        """Return how many steps since the `origin` the average has taken in by `step`."""
        return self.rule.averaged_steps(step)

    def next_step(self, step: int | None) -> int:
        """Return the step that `advance(step)` would move to. Refuse one that goes back."""
        return self.rule.next_step(step)

    def summary(self, scan: Scan) -> RankSummary:
        """Return what must be the same on all ranks for their shards to be one average."""
        rule, shadow = self.rule, self.shadow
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

    # Changing its settings

    def set_decay(self, decay: float | Schedule) -> None:
        self.rule.choose(decay)

    def set_counters(self, counters: Counters) -> None:
        """Replace the counters and keep the tensors, for a trainer that counts the steps itself."""
        self.rule.set(counters)

    def ignore_teacher_of(self, other: "Average") -> None:
        """Never track the tensors of the model that `other` writes as its teacher."""
        self.shadow.selection.reserve(other.shadow.selection.reserved)

    def attach(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self.optimizer_log.forget_steps()

    def detach(self) -> None:
        if attachment := self.attachment:
            if attachment.is_by_trainer:
                raise EMAError(
                    "A trainer is stepping this EMA, so it cannot be detached before training "
                    "ends. To hold the average still, set ema.decay = 1."
                )
            attachment.end()

    def on_step_set(self, listener: Callable[[int], None]) -> None:
        """Tell `listener` the new step after each reset or load. It may be an earlier step."""
        self._on_step_set = listener

    # Scanning the model

    def scan(self, allow_lost: bool = False) -> Scan:
        """How every use of the average begins, but for an update."""
        scan = self.tracker.rescan(allow_lost)
        self.tracker.notice_teacher_loads()
        with suppress(EMAError):  # a teacher that no longer fits stops only those who write it
            self.tracker.prepare_teacher()
        return scan

    def scan_live(self, action: str, allow_lost: bool = False) -> Scan:
        """As `scan`, for an `action` that needs the model's training weights in place."""
        swap.refuse_if_applied(self.shadow.parts, action)
        return self.scan(allow_lost)

    def scan_to_load(self) -> Scan:
        scan = self.scan_live("load an average")
        self.tracker.prepare_teacher()
        return scan

    def entries_that_follow_the_model(self) -> list[Entry]:
        """Return the tracked tensors whose averages have yet to start."""
        tracked = self.shadow.tracked(self.scan())
        return [entry for entry in tracked if self.tracker.life.is_live(entry.name)]

    def live_tensors_to_average(self) -> list[Tensor]:
        """Return the model's tensors that are averaged, or will be once they are unfrozen."""
        entries = filter(self.shadow.selection.allows, self.shadow.scan().entries)
        return [tensor for entry in entries for tensor in entry.tensors]

    # Refusals

    def is_for(self, model: Model) -> bool:
        return list(map(id, parts_of(model))) == list(map(id, self.shadow.parts))

    def require_own(self, model: Model | None) -> None:
        if model is not None and not self.is_for(model):
            raise ValueError(
                f"This {type(model).__name__} is not the model that the EMA was made for. Leave "
                "the argument out; to fill another module, use copy_to()."
            )

    def require_manual_update(self, model: Model | None) -> None:
        self.require_own(model)
        if self.is_attached:
            raise EMAError(
                "This EMA is attached to an optimizer, so update() would count the step twice. "
                "Drop the call, or call detach() first."
            )

    def require_ready(self, action: str) -> None:
        """Refuse to count a step now, for a reason that any caller can know beforehand."""
        swap.refuse_if_applied(self.shadow.parts, action)
        for kind in self.shadow.accelerators:
            is_capturing = getattr(
                torch.get_device_module(kind), "is_current_stream_capturing", None
            )
            if is_capturing and is_capturing():
                raise EMAError(
                    f"Cannot {action} while a CUDA graph is being captured: a replay would repeat "
                    "this step's decay, and count no step. Leave the EMA unattached, and call "
                    "update() after each replay."
                )

    def is_ready(self) -> bool:
        """Tell whether `require_ready` would pass."""
        try:
            self.require_ready("go on")
        except EMAError:
            return False
        return True

    # Stepping and resetting

    def release_weights(self) -> None:
        """Make later writes to the live weights wait until an overlapped update has read them."""
        self.shadow.release_weights()

    def before_optimizer_step(self, optimizer: Hashable) -> None:
        """Report a coming step to the life cycle. `optimizer` is a key for the one that steps."""
        self.tracker.before_optimizer_step(optimizer, is_before_start=self.rule.waiting)

    def advance(self, step: int | None, decay: float | None, overlap: bool = False) -> None:
        """Take in the next step, or the caller's `step`."""
        self.require_ready("update the average")
        rule, tracker = self.rule, self.tracker
        step = rule.next_step(step)
        if step == rule.step:
            return
        decay = self._prepare_step(step, decay)
        if decay is not None:
            with record_function("fsdp_ema.update"):
                tracker.update(Update(decay, step, rule.num_updates + 1, overlap))
            self._refitted = {}
        elif step < rule.first_copy:
            tracker.update_before_start()
            self._refitted = {}
        else:
            tracker.skip_update()
        rule.advance_to(step, decay)
        self._has_stepped = True
        self._revision += 1
        self.optimizer_log.forget_steps()

    def _prepare_step(self, step: int, given_decay: float | None) -> float | None:
        """Do all that can refuse the move to `step`, and return its decay.

        That is None before `start_step`, between the steps that `update_every` picks, and between
        windows.
        """
        rule, tracker = self.rule, self.tracker
        decay = rule.decay_for(step, given_decay)
        if decay is None and self._has_stepped and not rule.waiting:
            return None  # a skipped step in mid-run, for which nothing below applies
        tracker.prepare_teacher()
        if rule.jumps_over_start(step):
            tracker.notice_teacher_loads()
            if tracker.holds_given_weights():  # they take the place of the copy at `start_step`
                tracker.pass_over_start()
                return rule.decay_once_started(step, given_decay)
        # Later in a run, loaded weights are its own average, which the schedule may well replace.
        if rule.was_never_updated and tracker.holds_given_weights():
            coming_decay = rule.next_decay() if decay is None else decay
            if rule.erases(coming_decay):
                user_warnings.warn_of_replaced_weights(rule)
        return decay

    def reset(self, step: int, from_loaded_teacher: bool = False) -> None:
        """Become a new average of the live weights, whose count is `step`.

        With `from_loaded_teacher`, it starts from any weights just loaded into the teacher.
        """
        self.scan_live("reset the average", allow_lost=True)
        self.tracker.drop_lost()
        self.tracker.prepare_teacher()
        self.tracker.reset(self.recently_loaded_into_teacher() if from_loaded_teacher else ())
        self.rule.reset(step)
        self._note_new_start()

    def restart(self, names: Collection[str]) -> None:
        """Just after a load: let these tensors start from the model, as if the load lacked them."""
        self.scan_to_load()
        self.tracker.restart(names)
        self._revision += 1

    def reset_changed(self) -> list[str]:
        self.scan_live("reset averages", allow_lost=True)
        dropped = self.tracker.drop_lost()
        self.tracker.join()
        self._revision += 1
        return dropped

    def begin_checkpoint_load(self) -> None:
        """Refuse a load that cannot be done now. From here on, teacher loads are a part of it."""
        self.scan_to_load()
        if self.tracker.teacher:
            self.tracker.teacher.forget_recent_loads()

    def recently_loaded_into_teacher(self) -> set[str]:
        """Return the names that the present load has written in the teacher."""
        self.tracker.notice_teacher_loads()
        return self.tracker.teacher.recently_loaded_names() if self.tracker.teacher else set()

    def teacher_fingerprints(self, names: Collection[str]) -> object:
        """Return a value that changes when the teacher's parameters of these names do."""
        return self.tracker.teacher.fingerprints(names) if self.tracker.teacher else None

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
        self._note_new_start()

    def _note_new_start(self) -> None:
        self._refitted = {}
        self._revision += 1
        self._has_stepped = False
        self.optimizer_log.forget_steps()
        if self._on_step_set:
            self._on_step_set(self.rule.step)

    def refit(self, values: Mapping[str, Tensor]) -> None:
        """Make `values`, which were fitted to the average inside a swap, a part of it."""
        self.shadow.finish()
        for name, value in values.items():
            if name in self.shadow.tensors:
                tensors.bounded_copy(dtensor.local(self.shadow.tensors[name]), dtensor.local(value))
            else:
                self._refitted[name] = value

    # Reading

    def model_values(self, scan: Scan) -> dict[str, Tensor]:
        """Every tensor of the averaged model, under its first name."""
        if swap.applied_by(scan.modules) is self:
            # Inside our own swap, the user may have refitted a tensor, such as a statistic.
            return {entry.name: entry.tensor for entry in scan.entries}
        values = swap.unswapped(scan)
        for record in self.shadow.records:
            if not self.tracker.life.is_live(record.names[0]):
                values[record.names[0]] = record.shadow_tensor
        return values | {name: value for name, value in self._refitted.items() if name in values}

    def is_mostly_the_start(self) -> bool:
        return user_warnings.is_mostly_the_start(self.rule.counters, self.rule.waiting)

    def warn_if_mostly_the_start(self) -> None:
        setup = Setup(self.is_attached, self.has_teacher, chose_decay=self.rule.default is None)
        user_warnings.warn_if_mostly_the_start(
            self.rule.counters, self.rule.waiting, self.settings, setup
        )

    def warn_if_reset_loses_teacher(self) -> None:
        """Warn before a `reset(step)` that a user may take for a way to set the count."""
        self.tracker.notice_teacher_loads()
        if self.has_teacher and self.rule.was_never_updated and self.tracker.holds_given_weights():
            user_warnings.warn_of_overwritten_teacher()

    def warn_if_left_behind(self, scan: Scan) -> None:
        if self.rule.was_never_updated and not self.is_attached and not swap.over(scan.modules):
            user_warnings.warn_if_weights_moved(self.shadow, self.tracker.life, scan)

    def swap_in(self, backup_device: torch.device | None) -> Swap:
        scan = self.scan()
        self.warn_if_left_behind(scan)
        values = self.model_values(scan)
        applied = Swap(self, scan, values, self.shadow.tensors, backup_device)
        if attachment := self.attachment:
            applied.afterwards.append(HeldModeSwitches(attachment.optimizers).release)
        return applied

    def finish_interrupted_swaps(self) -> None:
        modules = [module for part in self.shadow.parts for module in part.modules()]
        for each in reversed(swap.over(modules)):
            if each.is_ending:
                each.restore()

    def shards(self, scan: Scan, use: Use) -> dict[str, Tensor]:
        """The average of each tracked tensor, under all its names. It changes nothing."""
        shards = {}
        for lost in self.shadow.lost:  # the model no longer has these, but they stay readable
            shards.update(dict.fromkeys(lost.names, lost.shadow_tensor))
        shards |= self.shadow.tensors
        is_live = self.tracker.life.is_live
        following = [record for record in self.shadow.records if is_live(record.names[0])]
        live_values = swap.unswapped(scan) if following else {}
        for record in following:
            held, live = dtensor.local(record.shadow_tensor), live_values[record.names[0]]
            if use is Use.READ and live.dtype == held.dtype:
                value = dtensor.wrap(dtensor.local(live).detach(), live)
            elif use is Use.FILL or not comparing.has_values(held, dtensor.local(live)):
                value = dtensor.clone(live, held.dtype, "cpu" if use is Use.READ else held.device)
            else:
                continue
            shards.update(dict.fromkeys(record.names, value))
        return shards

    def state(self, scan: Scan, use: Use = Use.READ) -> dict[str, Any]:
        """The stored form, with this rank's shards."""
        if self.shadow.lost:
            warn(
                f"{listing(self.shadow.lost.values(), 3)}, so this state will not load into the "
                "model as it is now. To give up those averages, call reset_changed()."
            )
        teacher = self.tracker.teacher
        lagging = teacher.lagging() if teacher and self.rule.skips_steps else {}
        # A save must not take room on the device for a second set of tensors.
        device = torch.device("cpu") if use is Use.READ else None
        lagging = {name: dtensor.clone(tensor, device=device) for name, tensor in lagging.items()}
        shards = self.shards(scan, use)
        is_live = all(map(self.tracker.life.is_live, self.shadow.tensors))
        state = stored_form.pack(shards, lagging, self.rule, self.shadow, is_live, scan, device)
        if teacher and use is Use.FILL:
            self._last_state = weakref.ref(state["step"])
            teacher.forget_recent_loads()
        return state

    def loaded_along_with(self, state: Mapping[str, Any]) -> set[str]:
        """The names whose teacher tensors were loaded by the same `dcp.load` as `state`.

        That call takes our `state_dict()`, fills everything in place, and hands the state back.
        """
        is_handed_back = self._last_state() is state["step"]
        return self.recently_loaded_into_teacher() if is_handed_back else set()
