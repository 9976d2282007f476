"""Where an average is in its life, and the events that move it on.

Until its first step, an average has nothing of its own to keep. It is the live model, and weights
that are loaded into the model become its starting point. A reset brings it back to that state.
"""

from enum import Enum, auto


class Phase(Enum):
    # Made or reset, with no step since. The shadow holds the point that the average starts from.
    FRESH = auto()
    # Fresh, and `state_dict()` has handed out the shadow. `dcp.load` fills those tensors in place,
    # and may call the model's `load_state_dict` before ours. That call must not overwrite them.
    LENT = auto()
    # The model was loaded while the shadow could not be written. Unless the average is loaded too,
    # it has to take a new starting point.
    OUTDATED = auto()
    # The first step of the attached optimizers is under way. The starting point was taken before
    # the first of them wrote the weights, and must not be taken again before the second.
    FIRST_STEP = auto()
    # It counts steps, but has not reached `start_step`.
    WAITING = auto()
    # The shadow is the average.
    RUNNING = auto()


class LifeCycle:
    """An average that is stored in its target differs in one way: it is what the target holds, from
    the start. Its user may have written a teacher's weights there, which must not be replaced."""

    def __init__(self, is_stored_in_target: bool) -> None:
        self.phase = Phase.FRESH
        self.is_stored_in_target = is_stored_in_target

    @property
    def has_started(self) -> bool:
        """Whether a step was counted, or an average was loaded, since construction or a reset."""
        return self.phase in (Phase.WAITING, Phase.RUNNING)

    @property
    def follows_live(self) -> bool:
        """Whether the average is, for now, the live model itself."""
        if self.is_stored_in_target:
            return self.phase is Phase.WAITING
        return self.phase is not Phase.RUNNING

    @property
    def is_lent(self) -> bool:
        return self.phase in (Phase.LENT, Phase.OUTDATED)

    @property
    def needs_starting_point(self) -> bool:
        """Whether the weights before the next optimizer step are what the average starts from."""
        if self.is_stored_in_target:
            return self.phase is Phase.OUTDATED
        return self.phase in (Phase.FRESH, Phase.LENT, Phase.OUTDATED)

    def on_reset(self) -> None:
        self.phase = Phase.FRESH

    def on_state_dict_taken(self) -> None:
        if self.phase is Phase.FRESH:
            self.phase = Phase.LENT

    def on_model_loaded(self) -> None:
        """Only if the phase is still FRESH afterwards may the shadow take the loaded weights."""
        if self.phase in (Phase.LENT, Phase.FIRST_STEP):
            self.phase = Phase.OUTDATED

    def on_starting_point_taken(self) -> None:
        self.phase = Phase.FIRST_STEP

    def on_step_skipped(self) -> None:
        if self.phase is Phase.FIRST_STEP:
            self.phase = Phase.FRESH

    def on_step_or_load(self, is_before_start: bool) -> None:
        self.phase = Phase.WAITING if is_before_start else Phase.RUNNING
