"""Warnings about an average that is probably not what the user meant.

They cover an average that was never updated, an average that is still mostly the weights that it
started from, and given weights that are about to be overwritten.
"""

import math
from typing import NamedTuple

from ...errors import warn
from ...schedules import Window
from ..model.scan import Scan
from ..shadow.shadow import Shadow
from ..torch import comparing, dtensor
from .life_cycle import LifeCycle, Phase
from .step_rule import FORGETTING, Counters, StepRule
from .stored_form import Settings

# An average gets a warning if its starting weights still have a larger share than this.
_MAX_START_SHARE = 0.1
_NEVER_UPDATED = (
    "The average was never updated since it was made or reset, so it has averaged nothing."
)
_HOW_TO_UPDATE = "Call attach(optimizer) before training, or update() after each optimizer step."


class RunSetup(NamedTuple):
    """The facts about a running average that decide which advice is right.

    A checkpoint does not record these facts.
    """

    is_attached: bool
    has_teacher: bool
    user_chose_decay: bool


def is_mostly_the_start(counters: Counters, is_live: bool) -> bool:
    """Return whether `warn_if_mostly_the_start` would give a warning."""
    was_never_stepped = counters.step == counters.reset_step
    return was_never_stepped or is_live or counters.start_share > _MAX_START_SHARE


def warn_if_mostly_the_start(
    counters: Counters, is_live: bool, settings: Settings, setup: RunSetup | None = None
) -> None:
    """Warn if an average that is being handed out has averaged little or nothing.

    Args:
        counters: The counters of the average.
        is_live: Whether averaging has yet to begin, so that the average is the live weights.
        settings: The settings of the average.
        setup: None for an average that comes from a checkpoint, and not from a run.
    """
    if not is_mostly_the_start(counters, is_live):
        return
    was_never_stepped = counters.step == counters.reset_step
    if was_never_stepped:
        is_attached = setup is not None and setup.is_attached
        advice = "Train first." if is_attached else _HOW_TO_UPDATE
        warn(f"{_NEVER_UPDATED} {advice}")
    elif is_live:
        warn(f"At step {counters.step}, averaging has not begun, so these are the live weights.")
    else:
        warn(
            f"The average is still {counters.start_share:.0%} the weights that it started from. "
            + _how_to_forget_the_start(counters, settings, setup)
        )


def _how_to_forget_the_start(counters: Counters, settings: Settings, setup: RunSetup | None) -> str:
    """Return the advice for an average in which the starting weights have too large a share."""
    averaged_steps = counters.num_updates * settings["update_every"]
    if averaged_steps == 0 or settings["schedule"] == repr(FORGETTING):
        return "Unless that is meant, train for more steps."

    lower_decay = _decay_that_forgets(averaged_steps)
    use_lower_decay = f"use a decay of {lower_decay} or less for a run of this length"
    if setup and setup.has_teacher:
        return f"That can be right for a slow teacher. To have it follow sooner, {use_lower_decay}."
    if setup and not setup.user_chose_decay:
        return (
            "They came from load_weights() with no step, so the default decay of 0.9999 keeps "
            f"them. Unless that is meant, {use_lower_decay}. If they were the average of this run, "
            "load them with their step=."
        )
    advice = f"Unless that is meant, {use_lower_decay}."
    if setup:
        advice += " If you load no weights into the average, you can also leave decay out."
    return advice


def _decay_that_forgets(steps: int) -> float:
    """Return a round decay that leaves under `_MAX_START_SHARE` of the start after `steps`."""
    # At the limit, `(1 - weight) ** steps` equals `_MAX_START_SHARE`.
    weight = 1 - _MAX_START_SHARE ** (1 / steps)
    # Round the weight up to two significant digits, so that the decay is below the limit.
    decimals = 1 - math.floor(math.log10(weight))
    rounded_weight = (math.floor(weight * 10**decimals) + 1) / 10**decimals
    return round(1 - rounded_weight, decimals)


def warn_of_replaced_weights(rule: StepRule) -> None:
    """Warn that the schedule is about to replace given weights with the live weights."""
    if isinstance(rule.schedule, Window):
        cause = "a window holds only its own steps"
        fix = "use another schedule"
    elif rule.is_waiting:
        cause = "the average is the live model until start_step"
        fix = "leave start_step out"
    else:
        cause = "the first update has a decay of about 0"
        fix = "use a decay that does not begin at 0"
    warn(
        f"The weights that the average was given are being replaced by the live ones, since {cause}"
        f". To keep them, {fix}. If they continue a run, give load_weights() their step=."
    )


def warn_of_overwritten_teacher() -> None:
    """Warn that `reset()` is about to overwrite weights that were loaded into the teacher."""
    warn(
        "reset() overwrites the weights that were just loaded into the target with the model's. "
        "To keep them and set the count, call ema.load_weights(ema.weights(), step=step) in its "
        "place."
    )


def warn_if_weights_moved(shadow: Shadow, life_cycle: LifeCycle, scan: Scan) -> None:
    """Warn if a tracked parameter differs from the copy that its shadow tensor holds.

    Call this for an average that nothing has updated or is going to update. A difference then shows
    that the model is being trained without the average. Buffers and given weights are passed over,
    since they may differ with no training.
    """
    for entry in shadow.tracked_entries(scan):
        if entry.is_buffer or life_cycle.phase_of(entry.name) is Phase.GIVEN:
            continue
        shadow_shard = dtensor.local(shadow.record_by_name[entry.name].shadow_tensor)
        live_shard = dtensor.local(entry.tensor)
        if not comparing.has_values(shadow_shard, live_shard):
            warn(f"{entry.name} has changed. {_NEVER_UPDATED} {_HOW_TO_UPDATE}")
            return
