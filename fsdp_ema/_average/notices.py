"""Warnings of an average that is not what its user takes it for."""

from .._base import sharding, tensors
from .._model.scan import Scan
from ..errors import warn
from .shadow import Shadow
from .step_rule import StepRule

MOST_START_SHARE = 0.1
NEVER_UPDATED = (
    "The average was never updated since it was made or reset, so it has averaged nothing. Call "
    "attach(optimizer) before training, or update() after each optimizer step."
)


def warn_if_mostly_the_start(rule: StepRule) -> None:
    """For an average that is being handed out."""
    if rule.was_never_updated:
        warn(NEVER_UPDATED)
    elif rule.waiting:
        warn(
            f"The average is at step {rule.step} and begins at step {rule.first_copy}, so this is "
            "a copy of the live weights."
        )
    elif rule.start_share > MOST_START_SHARE:
        warn(start_share_note(rule.start_share))


def start_share_note(share: float) -> str:
    return (
        f"The average is still {share:.0%} the weights that it started from. Unless that is meant, "
        "leave decay out or use a schedule such as Power(sigma_rel=0.1), which forget the start."
    )


def warn_of_replaced_weights() -> None:
    warn(
        "The weights that the average was given are being replaced by the live ones, since its "
        "first update is a copy. To keep them, use no start_step and a schedule that does not "
        "begin at 0, or tell load_weights() how many steps they have seen."
    )


def warn_if_weights_moved(shadow: Shadow, scan: Scan) -> None:
    """For an average that nothing has updated, or is going to."""
    for entry in shadow.tracked(scan):
        record = shadow.by_name[entry.name]
        start, live = sharding.local(record.average), sharding.local(entry.tensor)
        if record.follows_live and not entry.is_buffer and not tensors.has_values(start, live):
            warn(f"{entry.name} has changed. {NEVER_UPDATED}")
            return
