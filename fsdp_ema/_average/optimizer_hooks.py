"""Optimizer hooks that update the average once the weights have finished a real step.

[Note: the steps]
An attached average steps after the last optimizer that was listed. One hook on all optimizers of
the process keeps the average from standing still in silence: it counts the steps that write
tracked weights, and refuses the optimizer that has made too many with no step of the average. The
same hook tells an average where it starts, and tells a trainer whether a batch has had a step.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._base import internals, sharding
from .._base.arguments import choice
from ..errors import EMAError, warn
from .engine import Engine, living

MOST_STEPS_UNAVERAGED = 100


def _unwrapped(optimizer: object) -> Any:
    """What really steps, inside the proxies of accelerate and Lightning."""
    while hasattr(optimizer, "optimizer") and "param_groups" not in vars(optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _members(given: object) -> Sequence[Any] | None:
    """The optimizers in a list, or in a container such as torchtitan's. None for anything else."""
    inside = given if isinstance(given, list | tuple) else getattr(given, "optimizers", None)
    return inside if isinstance(inside, list | tuple) else None


def each_optimizer(given: object) -> Iterator[Optimizer]:
    """The optimizers that hold state, out of any lists, containers and proxies."""
    given = _unwrapped(given)
    if (members := _members(given)) is not None:
        for member in members:
            yield from each_optimizer(member)
    elif isinstance(given, Optimizer):
        yield given
    else:
        raise ValueError(f"Expected a torch.optim.Optimizer, not a {type(given).__name__}.")


def _with_proxies(given: object) -> Iterator[object]:
    """Every object through which the user may reach these optimizers."""
    if not isinstance(given, list | tuple):
        yield given
    inner = _unwrapped(given)
    if inner is not given:
        yield inner
    for member in _members(inner) or ():
        yield from _with_proxies(member)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def holding_averaged(engine: Engine, optimizers: Sequence[Any]) -> list[Any]:
    """Those of `optimizers` that train a parameter which is averaged, or will be once unfrozen."""
    shadow = engine.shadow
    allowed = filter(shadow.selection.allows, shadow.rescan().entries)
    averaged = {id(tensor) for entry in allowed for tensor in entry.tensors}
    return [
        optimizer
        for optimizer in optimizers
        if any(id(p) in averaged for each in each_optimizer(optimizer) for p in parameters_of(each))
    ]


def _comes_from_backward(grad: Tensor) -> bool:
    """FSDP2's real gradients are parts of its buffers. That tells even a rank with empty shards."""
    if grad.is_sparse or internals.is_view(grad):
        return True
    return grad.untyped_storage().nbytes() > grad.nbytes


def _is_dummy(optimizer: Optimizer, closure: object) -> bool:
    """Whether a step only makes state to load into: no state, zero gradients and `lr=0`.

    The checks that read a tensor come last. The first step of a warm-up is the only real one that
    gets so far.
    """
    if closure is not None or optimizer.state:
        return False
    rates = [group.get("lr", 0) for group in optimizer.param_groups]
    if any(rate for rate in rates if not isinstance(rate, Tensor) or rate.is_cpu):
        return False
    grads = [sharding.local(p.grad) for p in parameters_of(optimizer) if p.grad is not None]
    if not grads or any(map(_comes_from_backward, grads)):
        return False
    return not any(rates) and not any(grad.any() for grad in grads)


def _identity(engine: Engine, optimizer: Optimizer) -> tuple[object, int] | None:
    """What an optimizer is to an average, also if it is made anew for each step: its class and the
    first tracked tensor that it holds. None if it holds none."""
    slots = (slot for record in engine.shadow.records for slot in record.slots)
    tracked = {id(table.get(key)) for table, key in slots}
    held = (id(parameter) for parameter in parameters_of(optimizer) if id(parameter) in tracked)
    return next(((type(optimizer), first) for first in held), None)


def _real_step_for(optimizer: Optimizer, args: Any, kwargs: Any) -> list[tuple[Engine, Hashable]]:
    found: list[tuple[Engine, Hashable]] = []
    for engine in list(living):
        if (engine.start or engine.is_attached) and (identity := _identity(engine, optimizer)):
            found.append((engine, identity))
    closure = kwargs.get("closure", [*args, None][1])
    if not found or internals.is_nested_step(optimizer) or _is_dummy(optimizer, closure):
        return []
    return found


def _before_any_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    averages = _real_step_for(optimizer, args, kwargs)
    for engine, identity in averages:
        is_in_trainer = engine.optimizers and isinstance(engine.optimizers[0], TrainerSteps)
        if engine.optimizer_steps[identity] >= MOST_STEPS_UNAVERAGED and not is_in_trainer:
            raise EMAError(
                f"This {type(optimizer).__name__} has stepped averaged weights "
                f"{MOST_STEPS_UNAVERAGED} times with no step of the attached average, which steps "
                "only after the last optimizer given to attach(). Call remove() on the handle, and"
                " attach it to the optimizer that steps now, or call update() yourself."
            )
    for engine, identity in averages:
        # An average that is not attached must not stop the optimizer. Its update() will say why.
        with nullcontext() if engine.is_attached else suppress(EMAError):
            engine.release_weights()
            engine.require_ready("step the optimizer")
            if engine.start and not engine.rule.waiting:
                engine.start.before_step(identity)
        if engine.is_attached:
            engine.optimizer_steps[identity] += 1


def _after_any_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """A fused optimizer's step and hooks run even when GradScaler skips the step."""
    if hasattr(optimizer, "found_inf"):
        for engine in [each for each in living if each.optimizer_steps]:
            identity = _identity(engine, optimizer)
            if identity and not internals.is_nested_step(optimizer) and optimizer.found_inf:
                engine.optimizer_steps[identity] -= 1


@cache
def watch_all_optimizers() -> None:
    # A compiled optimizer.step must run the hooks as they are, and not trace them.
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_any_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_any_step))


class TrainerSteps:
    """Ties an average to a trainer, which says when to step and may change its optimizers."""

    def __init__(self, engine: Engine, optimizers: Sequence[Any]) -> None:
        self._engine = engine
        self.follow(optimizers)

    def follow(self, optimizers: Sequence[Any]) -> None:
        self._engine.optimizers = [self, *_with_proxies(optimizers)]

    def end_batch(self, otherwise: Callable[[], bool]) -> None:
        """Step if tracked weights were stepped. If no optimizer of torch's has, ask `otherwise`."""
        steps = self._engine.optimizer_steps
        if steps.total() if steps else otherwise():
            self._engine.advance(None, None)
        steps.clear()

    def remove(self) -> None:
        self._engine.optimizers = []
        self._engine.optimizer_steps.clear()


class Handle:
    """Ties averages to optimizers. `attach()` returns one."""

    def __init__(
        self,
        engines: Sequence[Engine],
        given: Sequence[Any],
        overlap: bool,
        after_update: Callable[[], None] | None = None,
    ) -> None:
        if not (optimizers := list(each_optimizer(given))):
            raise ValueError("attach() needs an optimizer, as in ema.attach(optimizer).")
        if len(set(map(id, optimizers))) < len(optimizers):
            raise ValueError("attach() was given the same optimizer twice. List each one once.")
        if not internals.takes_step_hooks(optimizers[-1]):
            raise ValueError(
                f"{type(optimizers[-1]).__name__} never ran Optimizer.__init__, so it has no step "
                "hooks. Attach the optimizer that it wraps, or call update() after each step."
            )
        if any(engine.is_attached for engine in engines):
            raise EMAError(
                "This EMA is already attached, and would be updated twice a step. List all "
                "optimizers in one attach(), or call remove() on the first handle."
            )
        self._overlap = choice("overlap", overlap, False, True)
        if engines[0].shadow.tensors and not holding_averaged(engines[0], optimizers):
            warn(
                "The optimizer holds none of the averaged parameters, so the average would follow "
                "the steps of another network. Attach the optimizer that trains this model, made "
                "after fully_shard(). If this one trains master copies of it, all is well."
            )
        self._engines, self._after_update, self._last = engines, after_update, optimizers[-1]
        self._listed = optimizers
        self._dummy = self._in_container = self._due = False
        self._hooks: list[Any] = []
        for optimizer in filter(internals.takes_step_hooks, optimizers):
            self._hook(optimizer, self._before_step, self._after_step)
        outermost = given
        while isinstance(outermost, list | tuple):
            outermost = _unwrapped(outermost[-1])
        if outermost is not self._last and internals.takes_step_hooks(outermost):
            self._hook(outermost, self._enter_container, self._leave_container)
        for engine in engines:
            engine.optimizers = list(_with_proxies(given))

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
        for engine in self._engines:
            engine.release_weights()
            engine.optimizers = []
            engine.optimizer_steps.clear()
        self._hooks, self._engines = [], []

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for engine in self._engines:
            engine.release_weights()
        if internals.is_nested_step(optimizer):
            return
        self._dummy = _is_dummy(optimizer, kwargs.get("closure", [*args, None][1]))
        if self._dummy:
            return
        for engine in self._engines:
            engine.require_ready("step the optimizer")
            # The hook on all optimizers passes over one that trains master copies of the weights.
            if engine.start and not any(_identity(engine, each) for each in self._listed):
                engine.start.before_step(id(optimizer))

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._dummy or internals.is_nested_step(optimizer):
            return
        if internals.in_backward():
            # Layers step from the last to the first, in whatever order they were listed.
            self._due = True
            internals.after_backward(self._update_if_due)
        elif optimizer is self._last:
            # A fused optimizer's step and hooks run even when GradScaler skips the step.
            self._due = not getattr(optimizer, "found_inf", None)
            if not self._in_container:
                self._update_if_due()

    def _enter_container(self, *_: object) -> None:
        self._in_container = True
        for engine in self._engines:
            engine.release_weights()

    def _leave_container(self, *_: object) -> None:
        """A container's own `step` may write the weights after those of its members."""
        self._in_container = False
        self._update_if_due()

    def _update_if_due(self) -> None:
        if self._due:
            self._due = False
            for engine in self._engines:
                engine.advance(None, None, self._overlap)
            if self._after_update:
                self._after_update()
