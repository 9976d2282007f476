"""`StepRule`: an average's counters, and the decay that each step calls for. It has no tensors.

[Note: counting steps]
- A *step* is one optimizer step that the average has counted.
- The *origin* is the step from which the schedule counts: `start_step`, or the step of a later
  reset. The schedule's argument `n` is the number of steps since the origin.
- The *first copy* is the step at which the shadow becomes a copy of the live weights. Until then
  the average is *waiting*, and is the live model itself. The first copy is at the origin, and an
  average that is made or reset there does not wait. Only the counters decide whether an average
  is waiting. `Phase.WAITING` is narrower: a tensor enters it when a step is taken during the wait.
- An *update* is a step that moves the shadow towards the live weights. With `update_every=k`, only
  a step whose `n` is a multiple of `k` is an update, and its decay is the product of the schedule's
  last `k` decays. The other steps are *skipped*.

A `Window` schedule repeats a *period*, which is a *gap* and then a window. It differs in three
ways:

- Its origin is always `start_step`, so a reset does not move the windows.
- Its first copy is the first update that falls inside a window, after any reset. This copy counts
  as an update.
- The steps of a gap are skipped, unless the first copy is over and the caller gives a decay.

For example, `Window(4, every=10)` has the gap n = 1 to 6, and the window n = 7 to 10. With
`update_every=2`, the first copy is at n = 8. After a reset at 8 it is at 10, and after a reset at
10 it is at 18.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._base.arguments import fraction, integer
from ...errors import EMAError
from ...schedules import Constant, Rational, Schedule, Window

# The two schedules for a user who has chosen no decay. The first warms up, so that the average soon
# forgets the initial weights. The second is for weights that the average was given, and keeps them.
FORGETTING = Rational(0.9999)
LASTING = Constant(0.9999)

# An update whose decay for each step is below this keeps next to nothing of the average.
_ERASING_DECAY = 0.01


class Counters(NamedTuple):
    """The counters of one average. See [Note: counting steps].

    Attributes:
        step: The number of steps that the average has counted. A reset may set it.
        reset_step: The step of the last reset, or 0 if there was none.
        num_updates: The number of updates since the average was made or reset.
        last_decay: The decay of the latest of those updates, or None if there was none.
        start_share: The share that the weights which it started from still have in the average.
            It is the product of the decays of those updates, or 0 if those are not known.
    """

    step: int
    reset_step: int = 0
    num_updates: int = 0
    last_decay: float | None = None
    start_share: float = 0.0


class Position(NamedTuple):
    """An average's place in its schedule.

    Attributes:
        step: The number of steps that the average has counted.
        origin: `start_step`, or the step of a later reset. Unlike `StepRule.origin`, this shows
            the reset under a `Window` too.
    """

    step: int
    origin: int = 0


@dataclass
class StepRule:
    """The counters of one average, and the decay that they call for. See [Note: counting steps].

    `schedule`, `start_step` and `update_every` are the settings of `EMA`. `Counters` explains the
    five counters.

    Attributes:
        default_schedule: The schedule that a reset goes back to, if the user has chosen no decay.
            None once the user has chosen a decay.
    """

    schedule: Schedule
    start_step: int
    update_every: int
    step: int = 0
    num_updates: int = 0
    last_decay: float | None = None
    reset_step: int = 0
    start_share: float = 1.0
    default_schedule: Schedule | None = None
    # The decays that `next_decay` has got from the schedule ahead of their update, by `n`. A
    # schedule may draw from an iterator, so the update must not ask the schedule again.
    _decays_asked_ahead: dict[int, float] = field(default_factory=dict)

    # The settings

    @classmethod
    def checked(
        cls,
        decay: float | Schedule | None,
        start_step: int,
        update_every: int,
        default: Schedule = FORGETTING,
    ) -> "StepRule":
        """Check the user's settings, and return a new rule. With no `decay`, it uses `default`."""
        rule = cls(
            schedule=default,
            start_step=integer("start_step", start_step),
            update_every=integer("update_every", update_every, 1),
            default_schedule=default,
        )
        if decay is not None:
            rule.choose_decay(decay)
        return rule

    def choose_decay(self, decay: float | Schedule) -> None:
        """Check the user's decay, and make it the schedule from the next update on."""
        if isinstance(decay, type):
            raise ValueError(f"decay is the class {decay.__name__}. Pass {decay.__name__}(...).")
        if _is_collection_of_decays(decay):
            raise ValueError(
                f"decay is a {type(decay).__name__} of values, and must be one number or a "
                "function of the step n = 1, 2, ... For a list of momenta, pass "
                "lambda n: momenta[min(n, len(momenta)) - 1]."
            )
        schedule = decay if callable(decay) else Constant(decay)
        if isinstance(schedule, Window):
            _require_window_fits(schedule, self.update_every)
        self.schedule = schedule
        self.default_schedule = None
        self.forget_next_decay()

    def schedule_after_load(self, saved_repr: str) -> Schedule:
        """Return the schedule to go on with, after loading an average whose schedule had this repr.

        A decay that the user has chosen always stays. Otherwise the average goes on with whichever
        of the two default schedules the saved run had, or else with its own default.
        """
        if self.default_schedule is None:
            return self.schedule
        defaults: dict[str, Schedule] = {repr(each): each for each in (FORGETTING, LASTING)}
        return defaults.get(saved_repr, self.default_schedule)

    # Where the average is in its schedule

    @property
    def origin(self) -> int:
        """The step from which the schedule counts."""
        if isinstance(self.schedule, Window):
            return self.start_step  # a reset does not move the windows
        return max(self.start_step, self.reset_step)

    @property
    def first_copy_step(self) -> int:
        """The step at which the average stops being the live model."""
        if not isinstance(self.schedule, Window):
            return self.origin
        # Go from the last reset to the end of any gap that it fell into, and then to the next
        # update. A gap ends on a multiple of `update_every`: see `_require_window_fits`.
        gap = self.schedule.gap
        period = gap + self.schedule.steps
        n_at_reset = self.averaged_steps(self.reset_step)
        steps_into_period = n_at_reset % period
        rest_of_gap = max(gap - steps_into_period, 0)
        n_of_first_copy = n_at_reset + rest_of_gap + self.update_every
        return self.origin + n_of_first_copy

    @property
    def skips_steps(self) -> bool:
        """True if the settings may skip steps, through `update_every` or between windows."""
        return self.update_every > 1 or isinstance(self.schedule, Window)

    @property
    def is_waiting(self) -> bool:
        """True until the step of the first copy."""
        return self.step < self.first_copy_step

    @property
    def was_never_stepped(self) -> bool:
        """True if no step was counted since the average was made or reset.

        The steps of a saved run count, so this is False after a resume.
        """
        return self.step == self.reset_step

    def averaged_steps(self, step: int) -> int:
        """Return the `n` of `step`, rounded down to a multiple of `update_every`.

        That is the number of steps that the shadow has taken in by `step`. Under a `Window`, it
        also counts the gaps, the earlier windows and the steps before a reset.
        """
        n = max(step - self.origin, 0)
        return n // self.update_every * self.update_every

    def next_step(self, step: int | None) -> int:
        """Return the step to move to: the caller's `step`, or with None the next one.

        Raises:
            ValueError: `step` is no count, or is behind the present step.
        """
        if step is None:
            return self.step + 1
        step = integer("step", step)
        if step < self.step:
            raise ValueError(
                f"update(step={step}) is behind the average, which is at step {self.step}. "
                f"To start again from there, call reset(step={step})."
            )
        return step

    def jumps_over_start_step(self, step: int) -> bool:
        """Return whether a move to `step` passes over the copy at `start_step`.

        A `Window` makes no copy at `start_step`, so for a window the result is False.
        """
        if isinstance(self.schedule, Window):
            return False
        return self.is_waiting and step > self.first_copy_step

    # The decay of a step

    def decay_for(self, step: int, given_decay: float | None) -> float | None:
        """Return the decay to apply on moving to `step`: 0 is a copy, and None is no work.

        A `given_decay` takes the place of the schedule's, except in the first copy.
        """
        if self.is_waiting:
            return 0.0 if step >= self.first_copy_step else None
        return self.decay_after_first_copy(step, given_decay)

    def decay_after_first_copy(self, step: int, given_decay: float | None) -> float | None:
        """Return the result of `decay_for`, for an average that needs no copy to start from."""
        old_n = self.averaged_steps(self.step)
        new_n = self.averaged_steps(step)
        if new_n == old_n:
            return None  # `update_every` skips this step
        if given_decay is not None:
            return given_decay
        if isinstance(self.schedule, Window):
            n_at_reset = self.averaged_steps(self.reset_step)
            decay = self.schedule.decay_over(after=old_n, until=new_n, since=n_at_reset)
            return None if decay == 1 else decay  # the decay is 1 between windows
        # One update stands for the last `update_every` steps, however far `step` has jumped.
        steps_of_update = range(new_n - self.update_every + 1, new_n + 1)
        return math.prod(map(self._scheduled_decay, steps_of_update))

    def next_decay(self) -> float:
        """Return the decay of the coming update, if the steps go on one by one.

        The schedule's answers are kept for that update, until `forget_next_decay`.
        """
        if self.is_waiting:
            return 0.0
        next_n = self.averaged_steps(self.step) + self.update_every
        if not isinstance(self.schedule, Window):
            for n in range(next_n - self.update_every + 1, next_n + 1):
                self._decays_asked_ahead[n] = self._scheduled_decay(n)
        decay = self.decay_after_first_copy(self.origin + next_n, None)
        if decay is None:
            return 0.0  # the average is between windows, and the next window begins with a copy
        return decay

    def forget_next_decay(self) -> None:
        """Drop the answers that `next_decay` has kept, so that the schedule is asked again."""
        # The dict is replaced and not cleared, since a shallow copy of this rule may share it.
        self._decays_asked_ahead = {}

    def erases_average(self, decay: float) -> bool:
        """Return whether an update with `decay` keeps next to nothing of the average."""
        decay_per_step = decay ** (1 / self.update_every)
        return decay_per_step < _ERASING_DECAY

    def _scheduled_decay(self, n: int) -> float:
        """Return the schedule's decay at `n`. Raise if that is no number between 0 and 1."""
        if n in self._decays_asked_ahead:
            return self._decays_asked_ahead[n]
        decay = self.schedule(n)
        try:
            return fraction("A decay", decay)
        except ValueError as error:
            raise EMAError(f"The schedule {self.schedule!r} fails at n={n}. {error}") from None

    # The counters

    def advance_to(self, step: int, decay: float | None) -> None:
        """Count the move to `step`. `decay` is what the move has applied to the shadow, or None."""
        # The move that ends the wait is no update. The copy at `start_step` is only where averaging
        # begins. A jump over `start_step` may apply a real decay, but only on the ranks that hold
        # given weights, and all ranks must count alike. A window's first copy is an update, though,
        # since the copied weights are a part of the window.
        if decay is not None and (not self.is_waiting or isinstance(self.schedule, Window)):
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
        was_reset = self.start_step < origin <= step
        reset_step = origin if was_reset else 0
        steps_since_origin = step - max(self.start_step, reset_step)
        return Counters(step, reset_step, num_updates=steps_since_origin // self.update_every)

    def set_counters(self, counters: Counters) -> None:
        self.step, self.reset_step, self.num_updates, self.last_decay, self.start_share = counters

    def reset(self, step: int) -> None:
        """Count as a new average would, from `step` on."""
        if self.default_schedule is not None:
            self.schedule = self.default_schedule  # a load may have picked the other default
        self.forget_next_decay()
        self.set_counters(Counters(step, reset_step=step, start_share=1.0))

    def load(self, counters: Counters, schedule: Schedule) -> None:
        """Go on from a loaded average. `schedule` is the present one, or one of the defaults."""
        if schedule is not self.schedule or counters != self.counters:
            self.forget_next_decay()
        self.schedule = schedule
        self.set_counters(counters)


def _is_collection_of_decays(decay: object) -> bool:
    """Return whether `decay` is a list or the like, as opposed to a schedule or a single value.

    A string, and an array or tensor with one element, count as single values.
    """
    if not isinstance(decay, Iterable) or callable(decay) or isinstance(decay, str):
        return False
    has_one_element = hasattr(decay, "shape") and math.prod(decay.shape) == 1
    return not has_one_element


def _require_window_fits(window: Window, update_every: int) -> None:
    """Raise if a window would begin or end between two updates."""
    if window.steps % update_every or window.gap % update_every:
        raise ValueError(
            f"update_every={update_every} does not fit a window of {window.steps} steps every "
            f"{window.every}, whose ends would fall between two updates. Make both multiples "
            "of it."
        )
