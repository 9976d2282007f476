"""The hook on all optimizers: it checks and counts each step that writes averaged weights.

[Note: the steps]
An attached average steps after the last optimizer that was listed. One hook on all optimizers of
the process keeps the average from standing still in silence: it counts the steps that write
tracked weights, and refuses the optimizer that has made too many with no step of the average. The
same hook tells an average where it starts, and tells a trainer whether a batch has had a step.
"""

from collections.abc import Hashable
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...errors import EMAError
from ..average.average import Average, all_averages
from ..torch import step_internals
from .dummy_steps import is_dummy_step
from .optimizers import parameters_of
from .trainer_steps import TrainerSteps

MOST_STEPS_UNAVERAGED = 100


def optimizer_identity(average: Average, optimizer: Optimizer) -> tuple[object, int] | None:
    """What an optimizer is to an average, also if it is made anew for each step: its class and the
    first tracked tensor that it holds. None if it holds none."""
    slots = (slot for record in average.shadow.records for slot in record.slots)
    tracked = {id(table.get(key)) for table, key in slots}
    held = (id(parameter) for parameter in parameters_of(optimizer) if id(parameter) in tracked)
    return next(((type(optimizer), first) for first in held), None)


def _real_step_for(optimizer: Optimizer, args: Any, kwargs: Any) -> list[tuple[Average, Hashable]]:
    found: list[tuple[Average, Hashable]] = []
    for average in list(all_averages):
        if (average.follows_the_model or average.is_attached) and (
            identity := optimizer_identity(average, optimizer)
        ):
            found.append((average, identity))
    closure = kwargs.get("closure", [*args, None][1])
    if not found or step_internals.is_nested_step(optimizer) or is_dummy_step(optimizer, closure):
        return []
    return found


def _before_any_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    averages = _real_step_for(optimizer, args, kwargs)
    for average, identity in averages:
        is_in_trainer = average.attached_optimizers and isinstance(
            average.attached_optimizers[0], TrainerSteps
        )
        if average.optimizer_steps[identity] >= MOST_STEPS_UNAVERAGED and not is_in_trainer:
            raise EMAError(
                f"This {type(optimizer).__name__} has stepped averaged weights "
                f"{MOST_STEPS_UNAVERAGED} times with no step of the attached average, which steps "
                "only after the last optimizer given to attach(). Call remove() on the handle, and"
                " attach it to the optimizer that steps now, or call update() yourself."
            )
    for average, identity in averages:
        # An average that is not attached must not stop the optimizer. Its update() will say why.
        with nullcontext() if average.is_attached else suppress(EMAError):
            average.release_weights()
            average.require_ready("step the optimizer")
            average.before_optimizer_step(identity)
        if average.is_attached:
            average.optimizer_steps[identity] += 1


def _after_any_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """A fused optimizer's step and hooks run even when GradScaler skips the step."""
    if hasattr(optimizer, "found_inf"):
        for average in [each for each in all_averages if each.optimizer_steps]:
            identity = optimizer_identity(average, optimizer)
            if identity and not step_internals.is_nested_step(optimizer) and optimizer.found_inf:
                average.optimizer_steps[identity] -= 1


@cache
def watch_all_optimizers() -> None:
    # A compiled optimizer.step must run the hooks as they are, and not trace them.
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_any_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_any_step))
