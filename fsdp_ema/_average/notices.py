"""Warnings of an average that is not what its user takes it for."""

import torch

from .._base import internals, sharding, tensors
from .._model.scan import Scan
from ..errors import warn
from .shadow import Shadow
from .step_rule import StepRule

NEVER_UPDATED = (
    "The average was never updated since it was made or reset, so it has averaged nothing. Call "
    "attach(optimizer) before training, or update() after each optimizer step."
)


def warn_of_spectral_norm(scan: Scan) -> None:
    if any(map(internals.has_spectral_norm, scan.modules)):
        warn(
            "The model uses spectral norm, whose vectors do not fit averaged weights. To "
            "recalibrate them, run some batches in train mode inside apply_to_model(), and "
            "evaluate or export there."
        )


def warn_if_not_begun(rule: StepRule) -> None:
    """For an export, which is meant to be the end of a run."""
    if rule.was_never_updated:
        warn(NEVER_UPDATED)
    elif rule.waiting:
        warn(
            f"The average is at step {rule.step} and begins at step {rule.first_copy}, so this is "
            "a copy of the live weights."
        )


class Notices:
    """The warnings that one average gives only once, though their cause comes at every step."""

    def __init__(self) -> None:
        # The shadow holds weights from elsewhere, which no update has averaged yet.
        self.holds_given_weights = False
        self._has_checked_stall = False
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

    def warn_if_stalling(self, rule: StepRule, shadow: Shadow, decay: float) -> None:
        if self._has_checked_stall or not rule.may_stall(decay):
            return
        self._has_checked_stall = True
        if any(average.dtype == torch.float32 for average in shadow.tensors.values()):
            warn(
                f"At a decay of {decay:.8g}, a float32 average stops moving within about "
                f"{2**-25 / (1 - decay):.2%} of the weights, since a smaller move is rounded away. "
                "Raise update_every, which makes each move larger, or pass dtype=torch.float64."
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
