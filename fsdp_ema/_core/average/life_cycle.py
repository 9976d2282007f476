"""The life cycle of each tensor's average: its phases, and what each event does to them.

[Note: the life cycle]
Each tensor of the model is in one `Phase`, which says where its average is. An `Event` moves it to
another phase, as `TRANSITIONS` has it, and may first copy the live tensor into the shadow and the
teacher. A tensor that begins to follow the model is always copied. `Tracker` reports the events and
makes the copies.

A tensor that is not averaged has a phase too, since a teacher holds a copy of it. That copy follows
the model, was given, or is left to the updates, as an average is.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple


class Phase(Enum):
    """Where the average of one tensor is.

    Attributes:
        FOLLOWING: The average is the live tensor, and readers take it from the model. The shadow
            and the teacher are kept equal to the model, so that averaging can start from weights
            that are loaded after `EMA(...)`.
        WAITING: Training has begun, but `start_step` has not come. The average is still the live
            tensor. The shadow is left stale, and only updates write the teacher.
        GIVEN: The shadow holds weights that were loaded, and no update has moved them yet.
        AVERAGED: The shadow holds the average, and only updates and loads change it.
    """

    FOLLOWING = auto()
    WAITING = auto()
    GIVEN = auto()
    AVERAGED = auto()


class Event(Enum):
    """What can happen to an average. `TRANSITIONS` explains each."""

    MADE_OR_RESET = auto()
    JOINED_AT_START = auto()
    MODEL_LOADED = auto()
    TARGET_LOADED = auto()
    AVERAGE_LOADED = auto()
    LEFT_OUT_OF_LOAD = auto()
    OPTIMIZER_STEP = auto()
    OPTIMIZER_STEP_WITH_TARGET = auto()
    OPTIMIZER_STEP_BEFORE_START = auto()
    JUMP_OVER_START = auto()
    UPDATE = auto()
    SKIPPED_UPDATE = auto()
    UPDATE_BEFORE_START = auto()


class Transition(NamedTuple):
    """The phase that an event leads to, and whether the live tensor is copied on the way."""

    to: Phase
    copies_live: bool = False


FOLLOWING, WAITING, GIVEN, AVERAGED = Phase

# An event does nothing to a phase that is not in its row.
TRANSITIONS: Mapping[Event, Mapping[Phase, Transition]] = {
    Event.MADE_OR_RESET: dict.fromkeys(Phase, Transition(FOLLOWING)),
    # A tensor was unfrozen or added before the first step, and so starts along with the others.
    Event.JOINED_AT_START: dict.fromkeys(Phase, Transition(FOLLOWING)),
    # `load_state_dict` has written the model.
    Event.MODEL_LOADED: {FOLLOWING: Transition(FOLLOWING, copies_live=True)},
    Event.TARGET_LOADED: dict.fromkeys(Phase, Transition(GIVEN)),
    Event.AVERAGE_LOADED: dict.fromkeys(Phase, Transition(GIVEN)),
    # An average was loaded, but it has nothing for this tensor.
    Event.LEFT_OUT_OF_LOAD: dict.fromkeys(Phase, Transition(FOLLOWING)),
    # An optimizer is about to step. With no target, the average starts just before the step that
    # its first update takes in. So a loop that first calls `update()` late has no initial weights.
    Event.OPTIMIZER_STEP: {FOLLOWING: Transition(FOLLOWING, copies_live=True)},
    # A target is in use from the first step on, so it must stand still until an update.
    Event.OPTIMIZER_STEP_WITH_TARGET: {FOLLOWING: Transition(AVERAGED, copies_live=True)},
    Event.OPTIMIZER_STEP_BEFORE_START: {FOLLOWING: Transition(WAITING)},
    # `update(step=)` is about to pass over `start_step`, and some tensors were given weights. The
    # others count as having waited, so that the update copies them.
    Event.JUMP_OVER_START: {FOLLOWING: Transition(WAITING)},
    # The average counts a step, and moves towards the live weights.
    Event.UPDATE: {
        FOLLOWING: Transition(AVERAGED),
        WAITING: Transition(AVERAGED, copies_live=True),
        GIVEN: Transition(AVERAGED),
    },
    # The average counts a step that `update_every` or a window leaves out.
    Event.SKIPPED_UPDATE: {
        FOLLOWING: Transition(AVERAGED),
        WAITING: Transition(AVERAGED, copies_live=True),
    },
    # The average counts a step before `start_step`.
    Event.UPDATE_BEFORE_START: {
        FOLLOWING: Transition(WAITING),
        GIVEN: Transition(WAITING),
        AVERAGED: Transition(WAITING),
    },
}


def _transition(event: Event, phase: Phase) -> Transition:
    return TRANSITIONS[event].get(phase, Transition(phase))


class LifeCycle:
    """The phase of each tensor of one model, by its name. See [Note: the life cycle].

    Most tensors share one phase, and only the others are listed. So in mid-run, an event takes no
    time that grows with the model, and a new layer is in the phase of the layers around it.
    """

    def __init__(self) -> None:
        self._usual = FOLLOWING
        self._others: dict[Phase, set[str]] = {}  # no set is empty, and `_usual` has none

    @property
    def usual_phase(self) -> Phase:
        """The phase of a tensor that no event has singled out."""
        return self._usual

    def phase(self, name: str) -> Phase:
        for phase, names in self._others.items():
            if name in names:
                return phase
        return self._usual

    def is_live(self, name: str) -> bool:
        """Tell whether the average of this tensor is the live tensor itself."""
        return self.phase(name) in (FOLLOWING, WAITING)

    def has(self, phase: Phase) -> bool:
        """Tell whether any tensor may be in `phase`."""
        return phase is self._usual or phase in self._others

    def copies(self, event: Event, name: str) -> bool:
        """Tell whether `event` calls for a copy of this live tensor."""
        return _transition(event, self.phase(name)).copies_live

    def copies_any(self, event: Event) -> bool:
        phases = (self._usual, *self._others)
        return any(_transition(event, phase).copies_live for phase in phases)

    def is_affected_by(self, event: Event) -> bool:
        """Tell whether `event` has a transition for the phase of any tensor."""
        row = TRANSITIONS[event]
        return self._usual in row or not row.keys().isdisjoint(self._others)

    def apply(self, event: Event, names: Iterable[str] | None = None) -> None:
        """Move these tensors, or all, to the phases that `event` leads to."""
        if names is not None:
            for name in names:
                self._set(name, _transition(event, self.phase(name)).to)
            return
        self._usual = _transition(event, self._usual).to
        for phase in list(self._others):
            next_phase = _transition(event, phase).to
            if next_phase is self._usual:
                del self._others[phase]
            elif next_phase is not phase:
                self._others.setdefault(next_phase, set()).update(self._others.pop(phase))

    def rename(self, earlier_names: Mapping[str, str]) -> None:
        """Give each name the phase of the name that its tensor had before the model changed."""
        phases = {name: self.phase(earlier) for name, earlier in earlier_names.items()}
        for name, phase in phases.items():
            self._set(name, phase)

    def _set(self, name: str, phase: Phase) -> None:
        before = self.phase(name)
        if before is not self._usual:
            self._others[before].remove(name)
            if not self._others[before]:
                del self._others[before]
        if phase is not self._usual:
            self._others.setdefault(phase, set()).add(name)
