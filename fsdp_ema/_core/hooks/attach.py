"""`attach()`: the hooks that update an average after each real step of its optimizers.

The update comes at one of three moments:

- Most often, right after the step of the last optimizer that was given.
- If that optimizer is a member of a container which has step hooks too, after the container's step.
- If the optimizers step during a backward pass, at the end of that pass.

A dummy step, and a step that `GradScaler` has skipped, cause no update. A subclass's call of
`super().step()` fires the hooks a second time, and that *nested* step is ignored.

The top of `optimizers.py` defines a *real* optimizer, a *container* and a *proxy*.

The hooks here are only on the given optimizers. For the other hook that runs at their steps, see
[Note: the global hook].
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..._base.arguments import choice
from ...errors import EMAError, warn
from ..average.attachment import Attachment
from ..average.average import Average, all_averages
from ..torch import step_internals
from .dummy_steps import closure_of, is_dummy_step
from .optimizers import (
    each_optimizer,
    optimizers_of_averaged_parameters,
    unwrap_optimizer,
    with_proxies,
)


class Handle:
    """Updates averages after the steps of some optimizers, until `remove()`.

    `attach()` returns a handle. Users do not make one themselves.

    Args:
        averages: The averages to update, which are all of one model.
        given: The arguments of `attach()`: optimizers, or lists, containers and proxies of them.
        overlap: Whether an offloaded update may run beside the next forward and backward pass.
        after_update: Called each time that all the averages have stepped.
    """

    def __init__(
        self,
        averages: Sequence[Average],
        given: Sequence[object],
        overlap: bool,
        after_update: Callable[[], None] | None = None,
    ) -> None:
        optimizers = list(each_optimizer(given))
        _require_usable_optimizers(optimizers)
        if any(average.is_attached for average in averages):
            raise EMAError(
                "This EMA is already attached, and would be updated twice a step. List all "
                "optimizers in one attach(), or call detach() first."
            )
        self._overlap = choice("overlap", overlap, False, True)
        _require_averaged_parameter(averages[0], optimizers)
        _detach_averages_that_lost_their_teacher(optimizers)

        self._averages = averages
        self._after_update = after_update
        self._optimizers = optimizers  # the real ones, in the order in which they were given
        self._must_recheck_parameters = True
        self._in_dummy_step = False
        self._in_container_step = False
        self._update_is_due = False

        hooks = self._register_hooks(given)
        self._attachment = Attachment(with_proxies(given), hooks)
        for average in averages:
            average.attach(self._attachment)

    def remove(self) -> None:
        """Detach the averages from the optimizers. Calling it again does nothing."""
        self._attachment.end()
        self._averages = []

    def _register_hooks(self, given: Sequence[object]) -> list[RemovableHandle]:
        """Hook the step of each real optimizer, and of any container around the last optimizer."""
        hooks = []
        for optimizer in self._optimizers:
            if step_internals.takes_step_hooks(optimizer):
                hooks += _register_step_hooks(optimizer, self._before_step, self._after_step)

        last_given = _flatten_lists(given)[-1]
        is_container = last_given is not self._optimizers[-1]
        if is_container and step_internals.takes_step_hooks(last_given):
            assert isinstance(last_given, Optimizer)
            hooks += _register_step_hooks(
                last_given, self._before_container_step, self._after_container_step
            )
        return hooks

    def _before_step(
        self, optimizer: Optimizer, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        """Refuse a step that no update could follow, and prepare the averages for the step."""
        for average in self._averages:
            average.release_weights()
        if step_internals.is_nested_step(optimizer):
            return
        self._in_dummy_step = is_dummy_step(optimizer, closure_of(args, kwargs))
        if self._in_dummy_step:
            return

        for average in self._averages:
            average.require_ready("step the optimizer")

        # Check once more, at the first step, that the optimizers hold an averaged parameter:
        # `deepspeed.initialize` gives an optimizer other parameters, and may come after `attach()`.
        # The check scans the model, which FSDP2 would not survive in a backward pass.
        if self._must_recheck_parameters and not step_internals.in_backward():
            _require_averaged_parameter(self._averages[0], self._optimizers)
            self._must_recheck_parameters = False

        # An average that follows the model must hear of the step before the weights change. The
        # hook on all optimizers reports only the step of an optimizer that holds a tracked tensor.
        # If none of ours does, because they all train new or unfrozen layers, report the step here.
        for average in self._averages:
            if average.follows_the_model and not self._holds_tracked_tensor(average):
                average.before_optimizer_step(id(optimizer))

    def _holds_tracked_tensor(self, average: Average) -> bool:
        """Return whether any of the optimizers holds a tensor that `average` tracks already."""
        log = average.optimizer_log
        return any(log.key_of(optimizer) is not None for optimizer in self._optimizers)

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        """Update the averages if this step was the last, or arrange for a later update."""
        if self._in_dummy_step or step_internals.is_nested_step(optimizer):
            return
        if step_internals.in_backward():
            # In a backward pass the layers step from the last to the first, in whatever order their
            # optimizers were given. So the update waits for the end of the pass.
            self._update_is_due = True
            step_internals.after_backward(self._update_if_due)
        elif optimizer is self._optimizers[-1]:
            # A fused optimizer's step and hooks run even when `GradScaler` skips the step. The
            # optimizer then has a nonzero `found_inf`.
            found_inf = getattr(optimizer, "found_inf", None)
            self._update_is_due = not found_inf
            if not self._in_container_step:
                self._update_if_due()

    def _before_container_step(self, *_: object) -> None:
        """Hold the update back until the container's step has ended."""
        self._in_container_step = True
        for average in self._averages:
            average.release_weights()

    def _after_container_step(self, *_: object) -> None:
        """Make the update that was held back.

        A container's `step` may itself write the weights, after the steps of its members.
        """
        self._in_container_step = False
        self._update_if_due()

    def _update_if_due(self) -> None:
        """Step each average, if an optimizer has called for that and they are still attached."""
        if not self._update_is_due or self._attachment.has_ended:
            return
        self._update_is_due = False
        for average in self._averages:
            average.advance(step=None, decay=None, overlap=self._overlap)
        if self._after_update:
            self._after_update()


def _flatten_lists(given: Sequence[object]) -> list[object]:
    """Return the optimizers and containers in nested lists, without any proxies around them."""
    items = []
    for item in map(unwrap_optimizer, given):
        if isinstance(item, list | tuple):
            items += _flatten_lists(item)
        else:
            items.append(item)
    return items


def _register_step_hooks(
    optimizer: Optimizer, before: Callable[..., None], after: Callable[..., None]
) -> list[RemovableHandle]:
    """Run `before` and `after` around each step of `optimizer`, untraced by `torch.compile`."""
    pre_hook = optimizer.register_step_pre_hook(torch.compiler.disable(before))
    # Put `before` ahead of the user's hooks, which may write the weights or make optimizer state.
    all_pre_hooks = pre_hook.hooks_dict_ref()
    assert all_pre_hooks is not None  # the optimizer keeps the dict alive
    all_pre_hooks.move_to_end(pre_hook.id, last=False)
    post_hook = optimizer.register_step_post_hook(torch.compiler.disable(after))
    return [pre_hook, post_hook]


def _require_usable_optimizers(optimizers: Sequence[Optimizer]) -> None:
    """Raise if there is no optimizer, one is listed twice, or the last has no step hooks."""
    if not optimizers:
        raise ValueError("attach() needs an optimizer, as in ema.attach(optimizer).")
    distinct_ids = {id(optimizer) for optimizer in optimizers}
    if len(distinct_ids) < len(optimizers):
        raise ValueError("attach() was given the same optimizer twice. List each one once.")
    if not step_internals.takes_step_hooks(optimizers[-1]):
        raise ValueError(
            f"{type(optimizers[-1]).__name__} never ran Optimizer.__init__, so it has no step "
            "hooks. Attach the optimizer that it wraps, or call update() after each step."
        )


def _require_averaged_parameter(average: Average, optimizers: Sequence[Optimizer]) -> None:
    """Raise if no optimizer holds an averaged parameter.

    The steps of such optimizers give no sign of when the model has its new weights.
    """
    has_nothing_to_average = not average.tensors  # as in a frozen stage of a pipeline
    if has_nothing_to_average or optimizers_of_averaged_parameters(average, optimizers):
        return
    raise ValueError(
        "The optimizer holds none of the averaged parameters, so attach() cannot know when the "
        "model has its new weights. Attach the optimizer that trains this model, made after "
        "fully_shard(). If this one trains master copies, as under DeepSpeed, do not attach it: "
        "call update() after the step that writes the model, such as engine.step()."
    )


def _detach_averages_that_lost_their_teacher(optimizers: Sequence[Optimizer]) -> None:
    """Detach each average of these optimizers whose teacher a newer average has taken over.

    The updates of the older average are refused, so it would stop the optimizers. A notebook's cell
    leaves such an average behind when the cell is run again.
    """
    for average in list(all_averages):
        attachment = average.attachment
        if attachment is None or attachment.is_by_trainer or not average.has_lost_its_teacher:
            continue
        if any(attachment.includes(optimizer) for optimizer in optimizers):
            attachment.end()
            warn(
                "An older average on this optimizer has lost its target to a newer one, so it is "
                f"now detached, at step {average.counters.step}. To keep both, give each its own "
                "target."
            )
