"""The hook on all optimizers, which checks and counts each step that writes tracked weights.

[Note: the global hook]
An attached average steps after the last optimizer that was given to `attach()`. The average *stands
still* if some optimizer steps its tracked weights `MOST_STEPS_UNAVERAGED` times, and the average
takes no step in between. That happens, for example, when the user makes a new optimizer and does
not attach it. The average is *replaced* if a newer average is attached to the stepping optimizer.

One hook on all optimizers of the process counts the steps, in each average's `OptimizerLog`, so
that an average cannot stand still in silence:

- The hook refuses the next step of that optimizer.
- If the average is replaced, the hook only warns, once.
- An average that the user has dropped causes neither, even if Python has not freed it yet.

The same hook has three more jobs:

- It refuses a step while an attached average cannot be updated, as inside a swap.
- It reports the coming step to an average that follows the model, which then copies the weights
  that it will start from. See [Note: the life cycle].
- Its counts tell `TrainerSteps` whether a batch has had a step.
"""

import gc
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...errors import EMAError, warn
from ..average.attachment import Attachment
from ..average.average import Average, all_averages
from ..average.optimizer_log import OptimizerKey
from ..torch import step_internals
from .dummy_steps import closure_of, is_dummy_step

MOST_STEPS_UNAVERAGED = 100


class _AffectedAverage(NamedTuple):
    """An average whose tracked weights an optimizer writes, and the optimizer's key in its log."""

    average: Average
    key: OptimizerKey


@cache
def watch_all_optimizers() -> None:
    """Register the hooks that run around every optimizer step. Later calls do nothing."""
    # A compiled `optimizer.step` must run the hooks as they are, and not trace them.
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_any_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_any_step))


def _before_any_step(
    optimizer: Optimizer, args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    """Check the coming step for each average that it affects, and then report the step to each."""
    affected = _averages_affected_by(optimizer)
    if not affected or step_internals.is_nested_step(optimizer):
        return
    if is_dummy_step(optimizer, closure_of(args, kwargs)):
        return

    if _would_refuse_or_warn(affected, optimizer):
        # The cause may be an average that the user has dropped. An average and its optimizer refer
        # to each other, so only the garbage collector frees the two. No variable of this function
        # may hold an average while the collector runs.
        del affected
        gc.collect()
        affected = _averages_affected_by(optimizer)
        for average, key in affected:
            _refuse_or_warn(average, key, optimizer)

    for average, key in affected:
        _report_step(average, key, optimizer)


def _after_any_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """Take back the count of a step that `GradScaler` has skipped.

    A fused optimizer runs its hooks even for such a step, and has a nonzero `found_inf` then.
    """
    if not hasattr(optimizer, "found_inf") or step_internals.is_nested_step(optimizer):
        return
    for average, key in _averages_affected_by(optimizer):
        # Reading `found_inf` makes the host wait for the device, so that check comes last.
        if average.optimizer_log.steps_of(key) and optimizer.found_inf:
            average.optimizer_log.take_step_back(key)


def _averages_affected_by(optimizer: Optimizer) -> list[_AffectedAverage]:
    """Return the averages that need to know of steps, and whose weights `optimizer` writes."""
    affected = []
    for average in list(all_averages):
        needs_to_know = average.is_attached or average.follows_the_model
        if not needs_to_know:
            continue
        key = average.optimizer_log.key_of(optimizer)
        if key is not None:
            affected.append(_AffectedAverage(average, key))
    return affected


def _would_refuse_or_warn(affected: list[_AffectedAverage], optimizer: Optimizer) -> bool:
    """Return whether `_refuse_or_warn` would do anything for one of these averages."""
    for average, key in affected:
        if not average.is_attached:
            continue
        if not average.is_ready() or _stands_still(average, key, optimizer):
            return True
    return False


def _refuse_or_warn(average: Average, key: OptimizerKey, optimizer: Optimizer) -> None:
    """Raise if an attached average cannot be updated now, or stands still.

    An average that stands still and is replaced gets a warning in place of the error.
    """
    attachment = average.attachment
    if attachment is None:
        return
    average.require_ready("step the optimizer")
    if not _stands_still(average, key, optimizer):
        return

    problem = f"This {type(optimizer).__name__} has stepped averaged weights "
    problem += f"{MOST_STEPS_UNAVERAGED} times with no step of"
    if not _is_replaced(attachment, optimizer):
        raise EMAError(
            f"{problem} the attached average, which steps only after the last optimizer given to "
            "attach(). Call detach() on that EMA, and then attach it to the optimizer that steps "
            "now, or call update() yourself."
        )
    attachment.has_warned_of_replacement = True
    warn(
        f"{problem} an average that was attached earlier, which stands still at step "
        f"{average.counters.step}. The one that is attached to this optimizer goes on. If you no "
        "longer need the earlier one, call detach() on it and drop it, to free its memory."
    )


def _stands_still(average: Average, key: OptimizerKey, optimizer: Optimizer) -> bool:
    """Return whether `average` stands still while `optimizer` steps.

    See [Note: the global hook]. The result is False for an average that a trainer steps, and for a
    replaced average that has had its one warning.
    """
    if average.optimizer_log.steps_of(key) < MOST_STEPS_UNAVERAGED:
        return False
    attachment = average.attachment
    if attachment is None or attachment.is_by_trainer:
        return False
    if attachment.has_warned_of_replacement:
        return not _is_replaced(attachment, optimizer)
    return True


def _is_replaced(attachment: Attachment, optimizer: Optimizer) -> bool:
    """Return whether an attachment that is newer than `attachment` includes `optimizer`."""
    for average in list(all_averages):
        other = average.attachment
        if other is None:
            continue
        if other.number > attachment.number and other.includes(optimizer):
            return True
    return False


def _report_step(average: Average, key: OptimizerKey, optimizer: Optimizer) -> None:
    """Prepare `average` for a step of `optimizer`, and count the step if `average` is attached."""
    average.release_weights()
    attachment = average.attachment
    if average.follows_the_model and average.is_ready():
        if attachment and attachment.includes(optimizer):
            average.before_optimizer_step(key)
        else:
            # An average must not stop an optimizer that it is not attached to. The average's next
            # update will report the problem.
            with suppress(EMAError):
                average.before_optimizer_step(key)
    if attachment:
        average.optimizer_log.count_step(key)
