"""`Average`: the object behind each `EMA`, which steps, resets and reads the average."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from ..._base.messages import listing
from ...errors import EMAError, warn
from ...schedules import Schedule
from ..model import filters, optimizer_modes, swap
from ..model.scan import Model, Scan, parts_of
from ..model.swap import Swap
from ..shadow.shadow import Shadow
from ..teacher.teacher import Teacher, TeacherSettings
from ..torch import comparing, dtensor, overwriting, tensors
from . import stored_form
from .start import Start
from .step_rule import Counters, StepRule
from .stored_form import Settings
from .user_warnings import warn_if_mostly_the_start, warn_if_weights_moved, warn_of_replaced_weights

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
        start_phase: Keeps the shadow equal to the model until the first step. Then it is None.
        teacher: Keeps the module that was given as `target=` equal to the average.
        attached_optimizers: The optimizers that the average is attached to, and their proxies.
        optimizer_steps: The steps of each optimizer since the average's own last step. See
            [Note: the steps].
    """

    def __init__(self, rule: StepRule, shadow: Shadow, teacher: TeacherSettings | None) -> None:
        self.rule, self.shadow = rule, shadow
        self.start_phase: Start | None = None
        self.teacher: Teacher | None = None
        self.attached_optimizers: list[object] = []
        self.optimizer_steps: Counter[Hashable] = Counter()
        self._revision = 0
        self._on_step_set: Callable[[int], None] | None = None
        # Untracked tensors that a search has fitted to this average. They last until it moves.
        self._refitted: dict[str, Tensor] = {}
        self._holds_given_weights = False
        self._last_state: Callable[[], object] = object  # a weak reference to its "step"

        scan = self.scan_live("create an EMA")
        # A teacher reserves tensors of the model, so it comes before the filters are checked.
        checked_teacher = teacher and Teacher(teacher, shadow, scan)
        # A pipeline stage may lack what a glob is for. The first collective call checks those.
        if not shadow.is_pipeline:
            tracks_any = any(map(shadow.selection.picks, scan.entries))
            filters.require_matches(shadow.selection.matches(scan), scan.by_name, tracks_any)
        if teacher:
            scan = shadow.rescan()  # now the shadow knows which tensors the teacher stores
        shadow.join(scan, follows_live=True)
        if teacher and checked_teacher:
            checked_teacher.start(
                teacher.is_loaded, [each.teacher for each in all_averages if each.teacher]
            )
            self.teacher = checked_teacher
        self.start_phase = Start(shadow, self.teacher, scan)
        all_averages.add(self)

    # What the average is now

    @property
    def counters(self) -> Counters:
        return self.rule.counters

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
    def is_attached(self) -> bool:
        return bool(self.attached_optimizers)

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
                "state": "not started" if self.start_phase else "started",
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
        self.shadow.selection.reserved |= other.shadow.selection.reserved

    def on_step_set(self, listener: Callable[[int], None]) -> None:
        """Tell `listener` the new step after each reset or load. It may be an earlier step."""
        self._on_step_set = listener

    # Scanning the model

    def scan(self, allow_lost: bool = False) -> Scan:
        """How every use of the average begins, but for an update."""
        scan = self.shadow.rescan(allow_lost)
        if self.teacher:
            self.teacher.notice_loads()
            with suppress(EMAError):  # a teacher that no longer fits stops only those who write it
                self.teacher.prepare()
        return scan

    def scan_live(self, action: str, allow_lost: bool = False) -> Scan:
        """As `scan`, for an `action` that needs the model's training weights in place."""
        swap.refuse_if_applied(self.shadow.parts, action)
        return self.scan(allow_lost)

    def scan_to_load(self) -> Scan:
        scan = self.scan_live("load an average")
        if self.teacher:
            self.teacher.prepare()
        return scan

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
                "Drop the call, or detach with remove() on the handle that attach() returned."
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

    # Stepping and resetting

    def release_weights(self) -> None:
        """Make later writes to the live weights wait until an overlapped update has read them."""
        self.shadow.release_weights()

    def advance(self, step: int | None, decay: float | None, overlap: bool = False) -> None:
        """Take in the next step, or the caller's `step`."""
        self.require_ready("update the average")
        rule, teacher = self.rule, self.teacher
        step = rule.next_step(step)
        if step == rule.step:
            return
        # This is None if the step leaves the shadow alone: before `start_step`, between the steps
        # that `update_every` picks, and between windows.
        decay = rule.decay_for(step, decay)
        # Before `start_step` the average is the live model, and so moves with every step.
        was_waiting, moves = rule.waiting, decay is not None or rule.waiting
        if teacher and (moves or self.start_phase):
            teacher.prepare()  # the last thing that can refuse the step
        if self.start_phase:
            self._end_start()
        if moves:
            if self._holds_given_weights and not decay:
                warn_of_replaced_weights()
            self._holds_given_weights, self._refitted = False, {}
        if decay is not None or (teacher and moves):
            count = step // rule.update_every
            update_shadow = (
                None if decay is None else partial(self.shadow.update, decay, step, count, overlap)
            )
            with record_function("fsdp_ema.update"):
                if teacher:
                    teacher.update(update_shadow)
                elif update_shadow:
                    update_shadow()
        rule.advance_to(step, decay)
        if was_waiting:
            self.shadow.set_following(rule.waiting)
        self._revision += 1
        self.optimizer_steps.clear()

    def _end_start(self) -> None:
        assert self.start_phase
        if self.teacher:
            self.shadow.finish()
            self.teacher.end_of_start()
            self._holds_given_weights |= (
                self.rule.was_never_updated and self.teacher.holds_loaded_average
            )
        self.start_phase.hooks.remove()
        self.start_phase = None
        self.shadow.set_following(False)

    def reset(self, step: int, from_loaded_teacher: bool = False) -> None:
        """Become a new average of the live weights, whose count is `step`.

        With `from_loaded_teacher`, it starts from any weights just loaded into the teacher.
        """
        self.scan_live("reset the average", allow_lost=True)
        self.shadow.drop_lost()
        kept: set[str] = set()
        if self.teacher:
            self.teacher.prepare()
            self.teacher.after_reset(from_loaded_teacher)
            kept = self.teacher.names_just_loaded() if from_loaded_teacher else set()
        self.shadow.join(self.shadow.rescan(), follows_live=True)
        self.shadow.set_following(True, but_for=kept)
        self.rule.schedule = self.rule.default or self.rule.schedule
        self.start_again(Counters(step, reset_step=step, start_share=1.0))

    def reset_changed(self) -> list[str]:
        self.scan_live("reset averages", allow_lost=True)
        dropped = self.shadow.drop_lost()
        self.shadow.join(self.shadow.rescan())
        self._revision += 1
        return dropped

    def start_again(self, counters: Counters, holds_given_weights: bool = False) -> None:
        """The end of a reset or a load, once each record says whether it follows the model."""
        scan = self.shadow.rescan()
        self.shadow.copy_following(scan)
        if self.teacher:
            self.teacher.write_all()
        if self.start_phase:
            self.start_phase.hooks.remove()
        self.start_phase = Start(self.shadow, self.teacher, scan)
        self.rule.set(counters)
        self._holds_given_weights, self._refitted = holds_given_weights, {}
        self._revision += 1
        self.optimizer_steps.clear()
        if self._on_step_set:
            self._on_step_set(counters.step)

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
        if swap.applied_by(scan) is self:
            # Inside our own swap, the user may have refitted a tensor, such as a statistic.
            return {entry.name: entry.tensor for entry in scan.entries}
        values = swap.unswapped(scan)
        for record in self.shadow.records:
            if not record.follows_live:
                values[record.names[0]] = record.shadow_tensor
        return values | {name: value for name, value in self._refitted.items() if name in values}

    def warn_if_mostly_the_start(self) -> None:
        warn_if_mostly_the_start(self.rule.counters, self.rule.waiting)

    def warn_if_left_behind(self, scan: Scan) -> None:
        if self.rule.was_never_updated and not self.is_attached and not swap.over(scan.modules):
            warn_if_weights_moved(self.shadow, scan)

    def swap_in(self, backup_device: torch.device | None) -> Swap:
        scan = self.scan()
        self.warn_if_left_behind(scan)
        values = self.model_values(scan)
        applied = Swap(self, scan, values, self.shadow.tensors, backup_device)
        if self.attached_optimizers:
            applied.afterwards.append(
                optimizer_modes.put_off_mode_switches(self.attached_optimizers)
            )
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
        following = [record for record in self.shadow.records if record.follows_live]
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
        lagging = self.teacher.lagging() if self.teacher and self.rule.skips_steps else {}
        # A save must not take room on the device for a second set of tensors.
        device = torch.device("cpu") if use is Use.READ else None
        lagging = {name: dtensor.clone(tensor, device=device) for name, tensor in lagging.items()}
        shards = self.shards(scan, use)
        state = stored_form.pack(shards, lagging, self.rule, self.shadow, scan, device)
        if self.teacher and use is Use.FILL:
            self._last_state = weakref.ref(state["step"])
            self.teacher.just_loaded.clear()
        return state

    def loaded_along_with(self, state: Mapping[str, Any]) -> set[str]:
        """The names whose teacher tensors were loaded by the same `dcp.load` as `state`.

        That call takes our `state_dict()`, fills everything in place, and hands the state back.
        """
        is_handed_back = self._last_state() is state["step"]
        return self.teacher.names_just_loaded() if self.teacher and is_handed_back else set()
