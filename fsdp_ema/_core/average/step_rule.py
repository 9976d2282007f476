"""The step rule: the counters, and the decay that each step calls for. No tensors here."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._base.arguments import fraction, integer
from ...errors import EMAError
from ...schedules import Constant, Rational, Schedule, Window

# With no decay given, an average forgets its initial weights, unless those were given to it.
FORGETTING, LASTING = Rational(0.9999), Constant(0.9999)


def _is_one_value(value: object) -> bool:
    return isinstance(value, str) or math.prod(getattr(value, "shape", [0])) == 1


class Counters(NamedTuple):
    step: int
    reset_step: int = 0
    num_updates: int = 0
    last_decay: float | None = None
    start_share: float = 0.0


class Position(NamedTuple):
    """Where an average is in its schedule."""

    step: int
    origin: int = 0  # the step from which the schedule counts: `start_step`, or a later reset


@dataclass
class StepRule:
    """The counters of one average, and the decay that they call for."""

    schedule: Schedule
    start_step: int
    update_every: int
    step: int = 0
    num_updates: int = 0
    last_decay: float | None = None
    reset_step: int = 0
    start_share: float = 1.0  # of the weights that the average started from
    default: Schedule | None = None  # set if the user has chosen no decay
    # The schedule's answers to `next_decay`, by `n`. A schedule may draw from an iterator, so the
    # update must not ask it again.
    _asked_ahead: dict[int, float] = field(default_factory=dict)

    @classmethod
    def checked(
        cls,
        decay: float | Schedule | None,
        start_step: int,
        update_every: int,
        default: Schedule = FORGETTING,
    ) -> "StepRule":
        rule = cls(
            default, integer("start_step", start_step), integer("update_every", update_every, 1)
        )
        rule.default = default
        if decay is not None:
            rule.choose(decay)
        return rule

    def choose(self, decay: float | Schedule) -> None:
        """Take the user's decay."""
        if isinstance(decay, type):
            raise ValueError(f"decay is the class {decay.__name__}. Pass {decay.__name__}(...).")
        if isinstance(decay, Iterable) and not callable(decay) and not _is_one_value(decay):
            raise ValueError(
                f"decay is a {type(decay).__name__} of values, and must be one number or a "
                "function of the step n = 1, 2, ... For a list of momenta, pass "
                "lambda n: momenta[min(n, len(momenta)) - 1]."
            )
        schedule = decay if callable(decay) else Constant(decay)
        every = self.update_every
        if isinstance(schedule, Window) and (schedule.steps % every or schedule.gap % every):
            raise ValueError(
                f"update_every={every} does not fit a window of {schedule.steps} steps every "
                f"{schedule.every}, whose ends would fall between two updates. Make both multiples "
                "of it."
            )
        self.schedule, self.default = schedule, None
        self.forget_next_decay()

    def schedule_after(self, saved: str) -> Schedule:
        """The schedule to go on with after loading an average whose schedule had this `repr`."""
        defaults: dict[str, Schedule] = {repr(each): each for each in (FORGETTING, LASTING)}
        return defaults.get(saved, self.default) if self.default else self.schedule

    @property
    def origin(self) -> int:
        """The step at which the average is a copy, and from which its schedule counts."""
        if isinstance(self.schedule, Window):
            return self.start_step  # a reset does not move the windows
        return max(self.start_step, self.reset_step)

    @property
    def first_copy(self) -> int:
        """The step at which the average stops being the live model."""
        if not isinstance(self.schedule, Window):
            return self.origin
        gap, missed = self.schedule.gap, self.averaged_steps(self.reset_step)
        rest_of_gap = max(gap - missed % (gap + self.schedule.steps), 0)
        return self.origin + missed + rest_of_gap + self.update_every

    @property
    def skips_steps(self) -> bool:
        return self.update_every > 1 or isinstance(self.schedule, Window)

    @property
    def waiting(self) -> bool:
        return self.step < self.first_copy

    @property
    def was_never_updated(self) -> bool:
        """Whether no step was counted since the start or the last reset, resumes included."""
        return self.step == self.reset_step

    def averaged_steps(self, step: int) -> int:
        """How many steps since the origin the shadow has taken in by `step`."""
        return max(step - self.origin, 0) // self.update_every * self.update_every

    def next_step(self, step: int | None) -> int:
        if step is None:
            return self.step + 1
        step = integer("step", step)
        if step < self.step:
            raise ValueError(
                f"update(step={step}) is behind the average, which is at step {self.step}. "
                f"To start again from there, call reset(step={step})."
            )
        return step

    def jumps_over_start(self, step: int) -> bool:
        """Tell whether moving to `step` passes over the copy at `start_step`. Windows have none."""
        return self.waiting and step > self.first_copy and not isinstance(self.schedule, Window)

    def decay_for(self, step: int, given: float | None) -> float | None:
        """Return the decay to apply on moving to `step`: 0 is a copy, and None is no work."""
        if self.waiting:
            return 0.0 if step >= self.first_copy else None
        return self.decay_once_started(step, given)

    def decay_once_started(self, step: int, given: float | None) -> float | None:
        """As `decay_for`, for an average that needs no copy to start from."""
        before, last = self.averaged_steps(self.step), self.averaged_steps(step)
        if last == before:
            return None
        if given is not None:
            return given
        if isinstance(self.schedule, Window):
            decay = self.schedule.decay_over(before, last, self.averaged_steps(self.reset_step))
            return None if decay == 1 else decay
        return math.prod(map(self._scheduled, range(last - self.update_every + 1, last + 1)))

    def next_decay(self) -> float:
        """Return the decay of the coming update, if the steps go on one by one."""
        if self.waiting:
            return 0.0
        last = self.averaged_steps(self.step) + self.update_every
        if not isinstance(self.schedule, Window):
            for n in range(last - self.update_every + 1, last + 1):
                self._asked_ahead[n] = self._scheduled(n)
        decay = self.decay_once_started(self.origin + last, None)
        return 0.0 if decay is None else decay  # between windows, and the next begins with a copy

    def erases(self, decay: float) -> bool:
        """Tell whether an update with `decay` wipes out the average: under 0.01 for each step."""
        return decay ** (1 / self.update_every) < 0.01

    def forget_next_decay(self) -> None:
        self._asked_ahead = {}

    def _scheduled(self, n: int) -> float:
        if n in self._asked_ahead:
            return self._asked_ahead[n]
        decay = self.schedule(n)
        try:
            return fraction("A decay", decay)
        except ValueError as error:
            raise EMAError(f"The schedule {self.schedule!r} fails at n={n}. {error}") from None

    def advance_to(self, step: int, decay: float | None) -> None:
        # The copy at `start_step` is where averaging begins, but a window's first copy is a part.
        # A jump over the start is no update either, since only some ranks may hold given weights.
        if decay is not None and (not self.waiting or isinstance(self.schedule, Window)):
            self.forget_next_decay()
            self.num_updates += 1
            self.last_decay = decay
            self.start_share *= decay
        self.step = step

    @property
    def counters(self) -> Counters:
        return Counters(
            self.step, self.reset_step, self.num_updates, self.last_decay, self.start_share
        )

    @property
    def position(self) -> Position:
        return Position(self.step, max(self.start_step, self.reset_step))

    def counters_at(self, position: Position) -> Counters:
        """Return the counters of an average that has come to `position` under these settings."""
        step, origin = position
        reset_step = origin if self.start_step < origin <= step else 0
        updates = (step - max(self.start_step, reset_step)) // self.update_every
        return Counters(step, reset_step, updates)

    def set(self, counters: Counters) -> None:
        self.step, self.reset_step, self.num_updates, self.last_decay, self.start_share = counters

    def reset(self, step: int) -> None:
        """Count as a new average would, from `step` on."""
        self.schedule = self.default or self.schedule
        self.forget_next_decay()
        self.set(Counters(step, reset_step=step, start_share=1.0))

    def load(self, counters: Counters, schedule: Schedule) -> None:
        """Go on from a loaded average. `schedule` is the present one, or one of the defaults."""
        if schedule is not self.schedule or counters != self.counters:
            self.forget_next_decay()
        self.schedule = schedule
        self.set(counters)
