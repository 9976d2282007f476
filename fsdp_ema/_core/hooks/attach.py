"""`attach()`: the hooks that update an average after each real step of its optimizers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..._base.arguments import choice
from ...errors import EMAError, warn
from ..average.attachment import Attachment
from ..average.average import Average, all_averages
from ..torch import step_internals
from .dummy_steps import closure_of, is_dummy_step
from .optimizers import each_optimizer, holding_averaged, unwrap_optimizer, with_proxies


class Handle:
    """Ties averages to optimizers. `attach()` returns one."""

    def __init__(
        self,
        averages: Sequence[Average],
        given: Sequence[Any],
        overlap: bool,
        after_update: Callable[[], None] | None = None,
    ) -> None:
        if not (optimizers := list(each_optimizer(given))):
            raise ValueError("attach() needs an optimizer, as in ema.attach(optimizer).")
        if len(set(map(id, optimizers))) < len(optimizers):
            raise ValueError("attach() was given the same optimizer twice. List each one once.")
        if not step_internals.takes_step_hooks(optimizers[-1]):
            raise ValueError(
                f"{type(optimizers[-1]).__name__} never ran Optimizer.__init__, so it has no step "
                "hooks. Attach the optimizer that it wraps, or call update() after each step."
            )
        if any(average.is_attached for average in averages):
            raise EMAError(
                "This EMA is already attached, and would be updated twice a step. List all "
                "optimizers in one attach(), or call detach() first."
            )
        self._overlap = choice("overlap", overlap, False, True)
        _require_averaged_parameter(averages[0], optimizers)
        _detach_replaced_averages(optimizers)
        self._averages, self._after_update = averages, after_update
        self._listed, self._is_first_step = optimizers, True
        self._dummy = self._in_container = self._due = False
        hooks = []
        for optimizer in filter(step_internals.takes_step_hooks, optimizers):
            hooks += _hook(optimizer, self._before_step, self._after_step)
        outermost = given
        while isinstance(outermost, list | tuple):
            outermost = unwrap_optimizer(outermost[-1])
        if outermost is not optimizers[-1] and step_internals.takes_step_hooks(outermost):
            hooks += _hook(outermost, self._enter_container, self._leave_container)
        self._attachment = Attachment(with_proxies(given), hooks)
        for average in averages:
            average.attach(self._attachment)

    def remove(self) -> None:
        """Detach. Calling it again does nothing."""
        self._attachment.end()
        self._averages = []

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for average in self._averages:
            average.release_weights()
        if step_internals.is_nested_step(optimizer):
            return
        self._dummy = is_dummy_step(optimizer, closure_of(args, kwargs))
        if self._dummy:
            return
        for average in self._averages:
            average.require_ready("step the optimizer")
        # `deepspeed.initialize` gives an optimizer other parameters, and it may come after
        # `attach()`. The check scans the model, which FSDP2 would not survive in a backward pass.
        if self._is_first_step and not step_internals.in_backward():
            _require_averaged_parameter(self._averages[0], self._listed)
            self._is_first_step = False
        for average in self._averages:
            # The hook on all optimizers passes over those that hold only new or unfrozen layers.
            if average.follows_the_model and not any(
                map(average.optimizer_log.key_of, self._listed)
            ):
                average.before_optimizer_step(id(optimizer))

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._dummy or step_internals.is_nested_step(optimizer):
            return
        if step_internals.in_backward():
            # Layers step from the last to the first, in whatever order they were listed.
            self._due = True
            step_internals.after_backward(self._update_if_due)
        elif optimizer is self._listed[-1]:
            # A fused optimizer's step and hooks run even when GradScaler skips the step.
            self._due = not getattr(optimizer, "found_inf", None)
            if not self._in_container:
                self._update_if_due()

    def _enter_container(self, *_: object) -> None:
        self._in_container = True
        for average in self._averages:
            average.release_weights()

    def _leave_container(self, *_: object) -> None:
        """A container's own `step` may write the weights after those of its members."""
        self._in_container = False
        self._update_if_due()

    def _update_if_due(self) -> None:
        if self._due and not self._attachment.has_ended:
            self._due = False
            for average in self._averages:
                average.advance(None, None, self._overlap)
            if self._after_update:
                self._after_update()


def _hook(
    optimizer: Any, before: Callable[..., None], after: Callable[..., None]
) -> list[RemovableHandle]:
    first = optimizer.register_step_pre_hook(torch.compiler.disable(before))
    # Ahead of the user's hooks, which may write the weights or make the optimizer's state.
    first.hooks_dict_ref().move_to_end(first.id, last=False)
    return [first, optimizer.register_step_post_hook(torch.compiler.disable(after))]


def _require_averaged_parameter(average: Average, optimizers: Sequence[Optimizer]) -> None:
    """Refuse optimizers that give no sign of when the model has its new weights."""
    has_nothing_to_average = not average.tensors  # as a frozen stage of a pipeline
    if has_nothing_to_average or holding_averaged(average, optimizers):
        return
    raise ValueError(
        "The optimizer holds none of the averaged parameters, so attach() cannot know when the "
        "model has its new weights. Attach the optimizer that trains this model, made after "
        "fully_shard(). If this one trains master copies, as under DeepSpeed, do not attach it: "
        "call update() after the step that writes the model, such as engine.step()."
    )


def _detach_replaced_averages(optimizers: Sequence[Optimizer]) -> None:
    """Detach each older average of these optimizers whose target a newer one has taken over.

    Its updates are refused, so it would stop the optimizers. That is what a notebook's cell leaves
    behind when it is run again.
    """
    for average in list(all_averages):
        attachment = average.attachment
        if attachment is None or attachment.is_by_trainer or not average.has_lost_its_teacher:
            continue
        if any(map(attachment.lists, optimizers)):
            attachment.end()
            warn(
                "An older average on this optimizer has lost its target to a newer one, so it is "
                f"now detached, at step {average.counters.step}. To keep both, give each its own "
                "target."
            )
