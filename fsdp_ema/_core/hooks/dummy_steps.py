"""Recognizing the `optimizer.step()` that torch takes only to make state to load into."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..torch import dtensor, step_internals
from .optimizers import parameters_of


def _comes_from_backward(grad: Tensor) -> bool:
    """FSDP2's real gradients are parts of its buffers. That tells even a rank with empty shards."""
    if grad.is_sparse or step_internals.is_view(grad):
        return True
    return grad.untyped_storage().nbytes() > grad.nbytes


def closure_of(args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Return the closure among the arguments that a step hook gets. `args[0]` is the optimizer."""
    return args[1] if len(args) > 1 else kwargs.get("closure")


def is_dummy_step(optimizer: Optimizer, closure: object) -> bool:
    """Whether a step only makes state to load into: no state, zero gradients and `lr=0`.

    The checks that read a tensor come last. The first step of a warm-up is the only real one that
    gets so far.
    """
    if closure is not None or optimizer.state:
        return False
    for group in optimizer.param_groups:  # a plain loop, since each step of plain SGD comes here
        rate = group.get("lr", 0)
        if (not isinstance(rate, Tensor) or rate.is_cpu) and rate:
            return False
    grads = [dtensor.local(p.grad) for p in parameters_of(optimizer) if p.grad is not None]
    if not grads or any(map(_comes_from_backward, grads)):
        return False
    has_a_rate = any(group.get("lr", 0) for group in optimizer.param_groups)
    return not has_a_rate and not any(grad.any() for grad in grads)
