"""The hook on all optimizers: it checks and counts each step that writes averaged weights.

[Note: the steps]
An attached average steps after the last optimizer that was listed. It *stands still* if some
optimizer writes its tracked weights many times, and the average takes no step. One hook on all
optimizers of the process keeps that from passing in silence:

- It refuses that optimizer's next step.
- If a newer average is attached to that optimizer, the older one has been replaced, and it only
  warns.
- An average that the user has dropped does neither, even if Python has not freed it yet.

The same hook tells an average where it starts, and tells a trainer whether a batch has had a step.
"""

import gc
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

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


class _Concerned(NamedTuple):
    """An average whose tracked weights an optimizer writes, and the optimizer's key there."""

    average: Average
    key: OptimizerKey


def _concerned_by(optimizer: Optimizer) -> list[_Concerned]:
    concerned = []
    for average in list(all_averages):
        needs_steps = average.is_attached or average.follows_the_model
        if needs_steps and (key := average.optimizer_log.key_of(optimizer)):
            concerned.append(_Concerned(average, key))
    return concerned


def _is_replaced(attachment: Attachment, optimizer: Optimizer) -> bool:
    others = [average.attachment for average in all_averages]
    return any(
        each and each.number > attachment.number and each.lists(optimizer) for each in others
    )


def _stands_still(average: Average, key: OptimizerKey, optimizer: Optimizer) -> bool:
    """Tell whether `average` stands still. One that was replaced counts only until its warning."""
    if average.optimizer_log.steps_of(key) < MOST_STEPS_UNAVERAGED:
        return False
    attachment = average.attachment
    if attachment is None or attachment.is_by_trainer:
        return False
    return not (attachment.was_reported_standing and _is_replaced(attachment, optimizer))


def _any_objection(concerned: list[_Concerned], optimizer: Optimizer) -> bool:
    """Tell whether `_check_step` would refuse or warn for any of these averages."""
    for average, key in concerned:
        if average.is_attached and (
            not average.is_ready() or _stands_still(average, key, optimizer)
        ):
            return True
    return False


def _check_step(average: Average, key: OptimizerKey, optimizer: Optimizer) -> None:
    attachment = average.attachment
    if attachment is None:
        return
    average.require_ready("step the optimizer")
    if not _stands_still(average, key, optimizer):
        return
    steps = f"This {type(optimizer).__name__} has stepped averaged weights "
    steps += f"{MOST_STEPS_UNAVERAGED} times with no step of"
    if not _is_replaced(attachment, optimizer):
        raise EMAError(
            f"{steps} the attached average, which steps only after the last optimizer given to "
            "attach(). Call detach() on that EMA, and then attach it to the optimizer that steps "
            "now, or call update() yourself."
        )
    attachment.was_reported_standing = True
    warn(
        f"{steps} an average that was attached earlier, which stands still at step "
        f"{average.counters.step}. The one that is attached to this optimizer goes on. If you no "
        "longer need the earlier one, call detach() on it and drop it, to free its memory."
    )


def _note_step(average: Average, key: OptimizerKey, optimizer: Optimizer) -> None:
    average.release_weights()
    attachment = average.attachment
    if average.follows_the_model and average.is_ready():
        if attachment and attachment.lists(optimizer):
            average.before_optimizer_step(key)
        else:
            with suppress(EMAError):  # it must not stop this optimizer. Its update will say why.
                average.before_optimizer_step(key)
    if attachment:
        average.optimizer_log.count_step(key)


def _before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    concerned = _concerned_by(optimizer)
    if not concerned or step_internals.is_nested_step(optimizer):
        return
    if is_dummy_step(optimizer, closure_of(args, kwargs)):
        return
    if _any_objection(concerned, optimizer):
        # An average and its optimizer refer to each other, so only the collector frees the two.
        del concerned
        gc.collect()
        concerned = _concerned_by(optimizer)
        for average, key in concerned:
            _check_step(average, key, optimizer)
    for average, key in concerned:
        _note_step(average, key, optimizer)


def _after_any_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """Take back a step that GradScaler has skipped. A fused optimizer runs its hooks even then."""
    if not hasattr(optimizer, "found_inf") or step_internals.is_nested_step(optimizer):
        return
    for average, key in _concerned_by(optimizer):
        # Reading `found_inf` makes the host wait, so it comes last.
        if average.optimizer_log.steps_of(key) and optimizer.found_inf:
            average.optimizer_log.take_step_back(key)


@cache
def watch_all_optimizers() -> None:
    # A compiled optimizer.step must run the hooks as they are, and not trace them.
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_any_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_any_step))
