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


class Notices:
    """The warnings that one average gives only once, though their cause comes at every step."""

    def __init__(self) -> None:
        # The shadow holds weights from elsewhere, which no update has averaged yet.
        self.holds_given_weights = False
        self._has_warned_of_no_update = False

    def warn_if_given_weights_are_replaced(self, decay: float | None) -> None:
        """At a step that moves the average. With a `decay` of None or 0, that step is a copy."""
        is_replaced = self.holds_given_weights and not decay
        self.holds_given_weights = False
        if is_replaced:
            warn(
                "The weights that the average was given are being replaced by the live ones, since "
                "its first update is a copy. To keep them, use no start_step and a schedule that "
                "does not begin at 0, or tell load_weights() how many steps they have seen."
            )

    def warn_if_weights_moved(self, shadow: Shadow, scan: Scan) -> None:
        """For a shadow that still holds the copy which it started from."""
        if self._has_warned_of_no_update:
            return
        for entry in shadow.tracked(scan):
            start = sharding.local(shadow.tensors[entry.name])
            if not entry.is_buffer and not tensors.has_values(start, sharding.local(entry.tensor)):
                self._has_warned_of_no_update = True
                warn(f"{entry.name} has changed. {NEVER_UPDATED}")
                return
