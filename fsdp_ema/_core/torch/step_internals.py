"""The private state of optimizers and autograd that a hook on `optimizer.step()` needs."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from .private_api import caller_frames, needed_for


def is_nested_step(optimizer: Optimizer) -> bool:
    """From a step hook: whether it was fired by a subclass's `super().step()`."""
    hooked_steps = 0
    for kind in type(optimizer).__mro__:  # a plain loop, since each step runs this three times
        if "step" in kind.__dict__ and hasattr(kind.__dict__["step"], "hooked"):
            hooked_steps += 1
    if hooked_steps < 2:
        return False  # as for nearly every optimizer, which thus never pays for the walk
    hooked = Optimizer.profile_hook_step(lambda: None).__code__
    steps = (frame for frame in caller_frames() if frame.f_code is hooked)
    return sum(frame.f_locals.get("self") is optimizer for frame in steps) > 1


def takes_step_hooks(optimizer: object) -> bool:
    """False for a container of optimizers that never ran `Optimizer.__init__`."""
    return isinstance(optimizer, Optimizer) and "_optimizer_step_post_hooks" in vars(optimizer)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def in_backward() -> bool:
    with needed_for("attach()"):
        return torch._C._current_graph_task_id() != -1


@needed_for("An optimizer step during backward")
def after_backward(call: Callable[[], None]) -> None:
    """From inside a backward pass: run `call` when the outermost one has ended."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def at_the_end() -> None:
        if (node := torch._C._current_autograd_node()) is not None:
            # That was the inner pass of reentrant checkpointing, and `node` is what ran it.
            node.register_hook(lambda *_: after_backward(call))
        else:
            queue(call)  # behind FSDP2's own last callback, which may step more optimizers

    queue(at_the_end)
