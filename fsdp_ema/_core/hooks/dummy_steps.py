"""Recognizing the `optimizer.step()` that torch takes only to make state to load into.

An optimizer makes its state at its first step. So before torch loads a checkpoint into a new
optimizer, it takes a *dummy step*, with gradients of zero and a learning rate of 0. Such a step is
no training, and an average must not count it.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..torch import dtensor, step_internals
from .optimizers import parameters_of


def closure_of(args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Return the closure among the arguments that a step hook gets. `args[0]` is the optimizer."""
    return args[1] if len(args) > 1 else kwargs.get("closure")


def is_dummy_step(optimizer: Optimizer, closure: object) -> bool:
    """Return whether the coming step has no closure, no state, zero gradients and `lr=0`.

    Reading a tensor on an accelerator makes the host wait, so those checks come last. A real step
    gets that far only if its learning rate is such a tensor, or is 0, as at the start of a warm-up.
    """
    if closure is not None or optimizer.state:
        return False

    # Plain SGD has no state, so each of its steps comes here. A plain loop keeps that cheap.
    for group in optimizer.param_groups:
        learning_rate = group.get("lr", 0)
        is_on_host = not isinstance(learning_rate, Tensor) or learning_rate.is_cpu
        if is_on_host and learning_rate:
            return False

    grads = []
    for parameter in parameters_of(optimizer):
        if parameter.grad is not None:
            grads.append(dtensor.local(parameter.grad))
    if not grads or any(_must_come_from_backward(grad) for grad in grads):
        return False

    # This time the learning rates on an accelerator are read too.
    if any(group.get("lr", 0) for group in optimizer.param_groups):
        return False
    return not any(grad.any() for grad in grads)


def _must_come_from_backward(grad: Tensor) -> bool:
    """Return whether `grad` is sparse, a view or part of a buffer, as no dummy gradient is.

    FSDP2's real gradients are parts of its buffers. So even a rank whose shards are empty, and
    which has no values to look at, can tell a real step from a dummy step.
    """
    if grad.is_sparse or step_internals.is_view(grad):
        return True
    return grad.untyped_storage().nbytes() > grad.nbytes
