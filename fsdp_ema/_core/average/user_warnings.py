"""Warnings that an average was never updated, is mostly its start, or loses given weights."""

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

_MOST_START_SHARE = 0.1
_NEVER_UPDATED = (
    "The average was never updated since it was made or reset, so it has averaged nothing."
)
_HOW_TO_UPDATE = "Call attach(optimizer) before training, or update() after each optimizer step."


class Setup(NamedTuple):
    """What decides which advice is right. A checkpoint does not record these."""

    is_attached: bool
    has_teacher: bool
    chose_decay: bool


def is_mostly_the_start(counters: Counters, is_live: bool) -> bool:
    """Tell whether `warn_if_mostly_the_start` has anything to say."""
    was_never_stepped = counters.step == counters.reset_step
    return was_never_stepped or is_live or counters.start_share > _MOST_START_SHARE


def warn_if_mostly_the_start(
    counters: Counters, is_live: bool, settings: Settings, setup: Setup | None = None
) -> None:
    """Warn about an average that is being handed out, from a run or from a checkpoint."""
    if not is_mostly_the_start(counters, is_live):
        return
    if counters.step == counters.reset_step:
        is_attached = setup is not None and setup.is_attached
        warn(f"{_NEVER_UPDATED} {'Train first.' if is_attached else _HOW_TO_UPDATE}")
    elif is_live:
        warn(f"At step {counters.step}, averaging has not begun, so these are the live weights.")
    else:
        warn(
            f"The average is still {counters.start_share:.0%} the weights that it started from. "
            + _how_to_forget_the_start(counters, settings, setup)
        )


def _how_to_forget_the_start(counters: Counters, settings: Settings, setup: Setup | None) -> str:
    steps = counters.num_updates * settings["update_every"]
    if steps == 0 or settings["schedule"] == repr(FORGETTING):
        return "Unless that is meant, train for more steps."
    use_lower = f"use a decay of {_decay_that_forgets(steps)} or less for a run of this length"
    if setup and setup.has_teacher:
        return f"That can be right for a slow teacher. To have it follow sooner, {use_lower}."
    if setup and not setup.chose_decay:
        return (
            "They came from load_weights() with no step, so the default decay of 0.9999 keeps "
            f"them. Unless that is meant, {use_lower}. If they were the average of this run, load "
            "them with their step=."
        )
    advice = f"Unless that is meant, {use_lower}."
    if setup:
        advice += " If you load no weights into the average, you can also leave decay out."
    return advice


def _decay_that_forgets(steps: int) -> float:
    """Return a round decay that leaves under `_MOST_START_SHARE` of the start after `steps`."""
    weight = 1 - _MOST_START_SHARE ** (1 / steps)
    digits = 1 - math.floor(math.log10(weight))
    return round(1 - (math.floor(weight * 10**digits) + 1) / 10**digits, digits)


def warn_of_replaced_weights(rule: StepRule) -> None:
    if isinstance(rule.schedule, Window):
        cause, fix = "a window holds only its own steps", "use another schedule"
    elif rule.waiting:
        cause, fix = "the average is the live model until start_step", "leave start_step out"
    else:
        cause, fix = (
            "the first update has a decay of about 0",
            "use a decay that does not begin at 0",
        )
    warn(
        f"The weights that the average was given are being replaced by the live ones, since {cause}"
        f". To keep them, {fix}. If they continue a run, give load_weights() their step=."
    )


def warn_of_overwritten_teacher() -> None:
    warn(
        "reset() overwrites the weights that were just loaded into the target with the model's. "
        "To keep them and set the count, call ema.load_weights(ema.weights(), step=step) in its "
        "place."
    )


def warn_if_weights_moved(shadow: Shadow, life: LifeCycle, scan: Scan) -> None:
    """For an average that nothing has updated, or is going to."""
    for entry in shadow.tracked(scan):
        record = shadow.by_name[entry.name]
        start, live = dtensor.local(record.shadow_tensor), dtensor.local(entry.tensor)
        is_given = life.phase(entry.name) is Phase.GIVEN
        if not is_given and not entry.is_buffer and not comparing.has_values(start, live):
            warn(f"{entry.name} has changed. {_NEVER_UPDATED} {_HOW_TO_UPDATE}")
            return
