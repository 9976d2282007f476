"""`attach()`: the hooks that update an average after each real step of its optimizers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ..._base.arguments import choice
from ...errors import EMAError, warn
from ..average.average import Average
from ..torch import step_internals
from .dummy_steps import is_dummy_step
from .global_hook import optimizer_identity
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
                "optimizers in one attach(), or call remove() on the first handle."
            )
        self._overlap = choice("overlap", overlap, False, True)
        if averages[0].shadow.tensors and not holding_averaged(averages[0], optimizers):
            warn(
                "The optimizer holds none of the averaged parameters, so the average would follow "
                "the steps of another network. Attach the optimizer that trains this model, made "
                "after fully_shard(). If this one trains master copies of it, all is well."
            )
        self._averages, self._after_update, self._last = averages, after_update, optimizers[-1]
        self._listed = optimizers
        self._dummy = self._in_container = self._due = False
        self._hooks: list[Any] = []
        for optimizer in filter(step_internals.takes_step_hooks, optimizers):
            self._hook(optimizer, self._before_step, self._after_step)
        outermost = given
        while isinstance(outermost, list | tuple):
            outermost = unwrap_optimizer(outermost[-1])
        if outermost is not self._last and step_internals.takes_step_hooks(outermost):
            self._hook(outermost, self._enter_container, self._leave_container)
        for average in averages:
            average.attached_optimizers = list(with_proxies(given))

    def _hook(
        self, optimizer: Any, before: Callable[..., None], after: Callable[..., None]
    ) -> None:
        first = optimizer.register_step_pre_hook(torch.compiler.disable(before))
        # Ahead of the user's hooks, which may write the weights or make the optimizer's state.
        first.hooks_dict_ref().move_to_end(first.id, last=False)
        self._hooks += first, optimizer.register_step_post_hook(torch.compiler.disable(after))

    def remove(self) -> None:
        """Detach. Calling it again does nothing."""
        for hook in self._hooks:
            hook.remove()
        for average in self._averages:
            average.release_weights()
            average.attached_optimizers = []
            average.optimizer_steps.clear()
        self._hooks, self._averages = [], []

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for average in self._averages:
            average.release_weights()
        if step_internals.is_nested_step(optimizer):
            return
        self._dummy = is_dummy_step(optimizer, kwargs.get("closure", [*args, None][1]))
        if self._dummy:
            return
        for average in self._averages:
            average.require_ready("step the optimizer")
            # The hook on all optimizers passes over one that trains master copies of the weights.
            if average.follows_the_model and not any(
                optimizer_identity(average, each) for each in self._listed
            ):
                average.before_optimizer_step(id(optimizer))

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._dummy or step_internals.is_nested_step(optimizer):
            return
        if step_internals.in_backward():
            # Layers step from the last to the first, in whatever order they were listed.
            self._due = True
            step_internals.after_backward(self._update_if_due)
        elif optimizer is self._last:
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
        if self._due:
            self._due = False
            for average in self._averages:
                average.advance(None, None, self._overlap)
            if self._after_update:
                self._after_update()
