"""The life cycle of each tensor's average: its phases, and what each event does to them.

[Note: the life cycle]
Each tensor of the model is in one `Phase`, which says where its average is: still in the live
tensor, or in the shadow. An `Event` is something that happens to the average, such as a load or an
optimizer step. `TRANSITIONS` gives the phase that each event leads to, and says whether the live
tensor is first copied into the shadow and the teacher. A tensor that begins to follow the model is
always copied, so the table does not mark those copies.

The most common paths are these:

    FOLLOWING -> AVERAGED               a new average takes its first step
    FOLLOWING -> WAITING -> AVERAGED    a new average waits for `start_step`
    FOLLOWING -> GIVEN -> AVERAGED      an average is loaded, and training goes on

With a `Window` schedule, read "`start_step`" in this file as the first update of the first window.

A tensor that is not averaged has a phase too, since a teacher holds a copy of it. Like an average,
that copy follows the model, or was given, or is left to the updates.

`LifeCycle` only keeps the phases. `Tracker` reports the events and makes the copies.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple


class Phase(Enum):
    """The place of one tensor's average in its life cycle.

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
    """Something that happens to an average. The comments in `TRANSITIONS` explain each event."""

    MADE_OR_RESET = auto()
    JOINED_AT_START = auto()
    MODEL_LOADED = auto()
    TEACHER_LOADED = auto()
    AVERAGE_LOADED = auto()
    LEFT_OUT_OF_LOAD = auto()
    OPTIMIZER_STEP = auto()
    OPTIMIZER_STEP_WITH_TEACHER = auto()
    OPTIMIZER_STEP_BEFORE_START_STEP = auto()
    JUMP_OVER_START_STEP = auto()
    UPDATE = auto()
    SKIPPED_UPDATE = auto()
    UPDATE_BEFORE_START_STEP = auto()


class Transition(NamedTuple):
    """The phase that an event leads to, and whether the live tensor is copied on the way."""

    next_phase: Phase
    copies_live: bool = False


FOLLOWING = Phase.FOLLOWING
WAITING = Phase.WAITING
GIVEN = Phase.GIVEN
AVERAGED = Phase.AVERAGED

# For each event, the transition out of each phase. An event does nothing to a tensor whose phase is
# not in the event's row. `dict.fromkeys(Phase, ...)` is the same transition out of every phase.
TRANSITIONS: Mapping[Event, Mapping[Phase, Transition]] = {
    # The average is new, or becomes like a new one.
    Event.MADE_OR_RESET: dict.fromkeys(Phase, Transition(FOLLOWING)),
    # A tensor was unfrozen or added before the first step, and so starts along with the others.
    Event.JOINED_AT_START: dict.fromkeys(Phase, Transition(FOLLOWING)),
    # `load_state_dict` has written the model.
    Event.MODEL_LOADED: {FOLLOWING: Transition(FOLLOWING, copies_live=True)},
    # Weights were loaded into the teacher, and become the average. See [Note: the teacher].
    Event.TEACHER_LOADED: dict.fromkeys(Phase, Transition(GIVEN)),
    # A saved average was loaded.
    Event.AVERAGE_LOADED: dict.fromkeys(Phase, Transition(GIVEN)),
    # A saved average was loaded, but it has nothing for this tensor.
    Event.LEFT_OUT_OF_LOAD: dict.fromkeys(Phase, Transition(FOLLOWING)),
    # An optimizer is about to step, and there is no teacher. Each such step copies the weights
    # anew, so the average starts from the weights just before the step that its first update takes
    # in. If a loop first calls `update()` late, the initial weights are then not in the average.
    Event.OPTIMIZER_STEP: {FOLLOWING: Transition(FOLLOWING, copies_live=True)},
    # An optimizer is about to step, and there is a teacher. A teacher is in use from the first step
    # on, so it gets one last copy, and then must not change until an update.
    Event.OPTIMIZER_STEP_WITH_TEACHER: {FOLLOWING: Transition(AVERAGED, copies_live=True)},
    # An optimizer is about to step, and `start_step` has not come.
    Event.OPTIMIZER_STEP_BEFORE_START_STEP: {FOLLOWING: Transition(WAITING)},
    # `update(step=)` is about to pass over `start_step`, and some tensors were given weights. The
    # other tensors count as having waited, so that the update copies them.
    Event.JUMP_OVER_START_STEP: {FOLLOWING: Transition(WAITING)},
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
    Event.UPDATE_BEFORE_START_STEP: {
        FOLLOWING: Transition(WAITING),
        GIVEN: Transition(WAITING),
        AVERAGED: Transition(WAITING),
    },
}


def _transition(event: Event, phase: Phase) -> Transition:
    """Return what `event` does to a tensor in `phase`. By default, the tensor stays in `phase`."""
    return TRANSITIONS[event].get(phase, Transition(phase))


class LifeCycle:
    """The phase of each tensor of one model, by the tensor's name. See [Note: the life cycle].

    Most tensors share one *usual* phase, and only the exceptions are listed by name. So in mid-run,
    the cost of an event does not grow with the model, and a new layer is in the usual phase.
    """

    def __init__(self) -> None:
        self._usual_phase = FOLLOWING
        # The names in each other phase. No set is empty, and the usual phase is never a key.
        self._exceptions: dict[Phase, set[str]] = {}

    @property
    def usual_phase(self) -> Phase:
        """The phase of every tensor that no event has singled out."""
        return self._usual_phase

    def phase_of(self, name: str) -> Phase:
        """Return the phase of this tensor. An unknown name is in the usual phase."""
        for phase, names in self._exceptions.items():
            if name in names:
                return phase
        return self._usual_phase

    def average_is_live(self, name: str) -> bool:
        """Return whether the average of this tensor is still the live tensor itself."""
        return self.phase_of(name) in (FOLLOWING, WAITING)

    def has_phase(self, phase: Phase) -> bool:
        """Return whether any tensor may be in `phase`. That is always so for the usual phase."""
        return phase is self._usual_phase or phase in self._exceptions

    def calls_for_copy(self, event: Event, name: str) -> bool:
        """Return whether `event` calls for a copy of this live tensor."""
        return _transition(event, self.phase_of(name)).copies_live

    def calls_for_any_copy(self, event: Event) -> bool:
        """Return whether `event` may call for a copy of any live tensor."""
        phases = (self._usual_phase, *self._exceptions)
        return any(_transition(event, phase).copies_live for phase in phases)

    def is_affected_by(self, event: Event) -> bool:
        """Return whether `event` has a transition for the phase of any tensor."""
        row = TRANSITIONS[event]
        return self._usual_phase in row or not row.keys().isdisjoint(self._exceptions)

    def apply_to(self, event: Event, names: Iterable[str]) -> None:
        """Move these tensors to the phases that `event` leads to."""
        for name in names:
            transition = _transition(event, self.phase_of(name))
            self._set_phase(name, transition.next_phase)

    def apply_to_all(self, event: Event) -> None:
        """Move all tensors to the phases that `event` leads to."""
        self._usual_phase = _transition(event, self._usual_phase).next_phase
        for phase in list(self._exceptions):
            next_phase = _transition(event, phase).next_phase
            if next_phase is self._usual_phase:
                del self._exceptions[phase]
            elif next_phase is not phase:
                names = self._exceptions.pop(phase)
                self._exceptions.setdefault(next_phase, set()).update(names)

    def rename(self, earlier_names: Mapping[str, str]) -> None:
        """Give each name the phase of the name that its tensor had before the model changed."""
        # All phases are read first, since one tensor's new name may be another's earlier name.
        phases = {name: self.phase_of(earlier) for name, earlier in earlier_names.items()}
        for name, phase in phases.items():
            self._set_phase(name, phase)

    def _set_phase(self, name: str, phase: Phase) -> None:
        """Move one name to `phase`, and leave no empty set among the exceptions."""
        old_phase = self.phase_of(name)
        if old_phase is not self._usual_phase:
            self._exceptions[old_phase].remove(name)
            if not self._exceptions[old_phase]:
                del self._exceptions[old_phase]
        if phase is not self._usual_phase:
            self._exceptions.setdefault(phase, set()).add(name)
