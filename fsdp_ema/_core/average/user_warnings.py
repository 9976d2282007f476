"""Warnings that an average was never updated, is mostly its start, or loses given weights."""

from ...errors import warn
from ..model.scan import Scan
from ..shadow.shadow import Shadow
from ..torch import comparing, dtensor
from .life_cycle import LifeCycle, Phase
from .step_rule import Counters

_MOST_START_SHARE = 0.1
_NEVER_UPDATED = (
    "The average was never updated since it was made or reset, so it has averaged nothing. Call "
    "attach(optimizer) before training, or update() after each optimizer step."
)


def warn_if_mostly_the_start(counters: Counters, is_live: bool) -> None:
    """For an average that is being handed out, from a run or from a checkpoint."""
    note = None
    if counters.step == counters.reset_step:
        note = _NEVER_UPDATED
    elif is_live:
        note = f"At step {counters.step}, averaging has not begun, so these are the live weights."
    elif counters.start_share > _MOST_START_SHARE:
        note = (
            f"The average is still {counters.start_share:.0%} the weights that it started from. "
            "Unless that is meant, leave decay out or use a schedule such as "
            "Power(sigma_rel=0.1), which forget the start."
        )
    if note:
        warn(note)


def warn_of_replaced_weights() -> None:
    warn(
        "The weights that the average was given are being replaced by the live ones, since its "
        "first update is a copy. To keep them, use no start_step and a schedule that does not "
        "begin at 0, or tell load_weights() how many steps they have seen."
    )


def warn_if_weights_moved(shadow: Shadow, life: LifeCycle, scan: Scan) -> None:
    """For an average that nothing has updated, or is going to."""
    for entry in shadow.tracked(scan):
        record = shadow.by_name[entry.name]
        start, live = dtensor.local(record.shadow_tensor), dtensor.local(entry.tensor)
        is_given = life.phase(entry.name) is Phase.GIVEN
        if not is_given and not entry.is_buffer and not comparing.has_values(start, live):
            warn(f"{entry.name} has changed. {_NEVER_UPDATED}")
            return
