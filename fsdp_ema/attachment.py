"""Optimizer hooks that tell real steps from those that do not count."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from . import internals, swap
from .arguments import choice
from .errors import EMAError

if TYPE_CHECKING:
    from collections.abc import Callable

    from .ema import EMA


def unwrap_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer that really steps, inside the proxies of accelerate and Lightning."""
    while hasattr(optimizer, "optimizer") and "param_groups" not in vars(optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"Expected a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    return optimizer


class Handle:
    """Ties averages to optimizers until `remove()` is called."""

    def __init__(
        self,
        emas: Sequence["EMA"],
        optimizers: Sequence[Optimizer],
        overlap: bool,
        after_update: "Callable[[], None] | None" = None,
    ) -> None:
        if not optimizers:
            raise ValueError("attach() needs an optimizer, as in ema.attach(optimizer).")
        optimizers = [unwrap_optimizer(optimizer) for optimizer in optimizers]
        if len(set(map(id, optimizers))) < len(optimizers):
            raise ValueError("attach() was given the same optimizer twice. List each one once.")
        if any(ema._handle for ema in emas):
            raise EMAError(
                "This EMA is already attached, and would be updated twice a step. List all "
                "optimizers in one attach(), or call remove() on the first handle."
            )
        self._emas, self._after_update = emas, after_update
        self._overlap = choice("overlap", overlap, False, True)
        self._primed = False
        # A compiled optimizer.step must run the hooks as they are, and not trace them.
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        self._hooks = [optimizer.register_step_pre_hook(before) for optimizer in optimizers]
        self._hooks.append(optimizers[-1].register_step_post_hook(after))
        for ema in emas:
            ema._handle = self

    def remove(self) -> None:
        """Detach. Calling it again does nothing."""
        for hook in self._hooks:
            hook.remove()
        for ema in self._emas:
            ema._shadow.release_weights()
            ema._handle = None
        self._hooks, self._emas = [], []

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for ema in self._emas:
            ema._shadow.release_weights()
        if not internals.in_real_step(optimizer):
            return
        for ema in self._emas:
            swap.refuse_if_applied(ema._shadow.parts, "step the optimizer")
        if not self._primed:
            for ema in self._emas:
                if not ema._clock.begun:
                    ema._shadow.restart()
            self._primed = True

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not internals.in_real_step(optimizer):
            return
        self._primed = False
        # A fused optimizer's step and hooks run even when GradScaler skips the step.
        if getattr(optimizer, "found_inf", None):
            return
        for ema in self._emas:
            ema._advance(None, None, self._overlap)
        if self._after_update:
            self._after_update()
