"""The private state of optimizers and autograd that a hook on `optimizer.step()` needs."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from .private_api import caller_frames, needed_for


def is_nested_step(optimizer: Optimizer) -> bool:
    """Return whether the running step hook was fired by a subclass's `super().step()`.

    Torch wraps the `step` of each optimizer class that gets an instance, and the wrapper fires the
    hooks. If a subclass and its base class are both wrapped, one step fires each hook twice.
    """
    wrapped_classes = 0
    for cls in type(optimizer).__mro__:  # hot path: each step runs this loop three times
        if "step" in cls.__dict__ and hasattr(cls.__dict__["step"], "hooked"):
            wrapped_classes += 1
    if wrapped_classes < 2:
        return False  # nearly every optimizer ends here, and never pays for a walk up the stack

    # Count this optimizer's wrappers on the stack. All wrappers share one code object.
    wrapper_code = Optimizer.profile_hook_step(lambda: None).__code__
    wrapper_frames = (frame for frame in caller_frames() if frame.f_code is wrapper_code)
    running_steps = sum(frame.f_locals.get("self") is optimizer for frame in wrapper_frames)
    return running_steps > 1


def takes_step_hooks(optimizer: object) -> bool:
    """Return whether step hooks can be registered on `optimizer`.

    A container of optimizers that never ran `Optimizer.__init__` takes none.
    """
    return isinstance(optimizer, Optimizer) and "_optimizer_step_post_hooks" in vars(optimizer)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def in_backward() -> bool:
    """Return whether this thread is running a backward pass."""
    with needed_for("attach()"):
        return torch._C._current_graph_task_id() != -1


@needed_for("An optimizer step during backward")
def after_backward(call: Callable[[], None]) -> None:
    """Run `call` when the outermost backward pass has ended. Call this inside a backward pass."""
    queue_callback = torch.autograd.Variable._execution_engine.queue_callback

    def at_the_end_of_this_pass() -> None:
        outer_node = torch._C._current_autograd_node()
        if outer_node is not None:
            # The pass that has ended was an inner pass of reentrant checkpointing, which
            # `outer_node` ran. Try again from the outer pass, when that node is done.
            outer_node.register_hook(lambda *_: after_backward(call))
        else:
            # Queue `call` behind FSDP2's own last callback, which may step more optimizers.
            queue_callback(call)

    queue_callback(at_the_end_of_this_pass)
