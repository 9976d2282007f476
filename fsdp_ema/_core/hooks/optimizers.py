"""Finding the real optimizers inside lists, containers and the proxies of trainers.

A *real* optimizer is a `torch.optim.Optimizer` that holds the state itself. A *container*, such as
torchtitan's, has several *members* in its attribute `optimizers`. A *proxy*, such as accelerate's
or Lightning's, passes its calls on to the one optimizer in its attribute `optimizer`.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..average.average import Average


def unwrap_optimizer(optimizer: object) -> object:
    """Return the object inside any proxies, or `optimizer` itself if it is no proxy.

    A wrapper that has `param_groups` of its own does not count as a proxy.
    """
    while hasattr(optimizer, "optimizer") and "param_groups" not in vars(optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _members(given: object) -> Sequence[object] | None:
    """Return the items of a list or tuple, or the members of a container. Else return None."""
    if isinstance(given, list | tuple):
        return given
    members = getattr(given, "optimizers", None)
    return members if isinstance(members, list | tuple) else None


def each_optimizer(given: object) -> Iterator[Optimizer]:
    """Yield the real optimizers inside any lists, containers and proxies, in their order."""
    given = unwrap_optimizer(given)
    members = _members(given)
    if members is not None:
        for member in members:
            yield from each_optimizer(member)
    elif isinstance(given, Optimizer):
        yield given
    else:
        raise ValueError(f"Expected a torch.optim.Optimizer, not a {type(given).__name__}.")


def with_proxies(given: object) -> Iterator[object]:
    """Yield the real optimizers in `given`, and each container or proxy that the user may hold."""
    if not isinstance(given, list | tuple):
        yield given
    unwrapped = unwrap_optimizer(given)
    if unwrapped is not given:
        yield unwrapped
    members = _members(unwrapped)
    if members:
        for member in members:
            yield from with_proxies(member)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizers_of_averaged_parameters(
    average: Average, optimizers: Sequence[object]
) -> list[object]:
    """Return the `optimizers` that train a parameter which is averaged, or will be if unfrozen."""
    averaged_ids = {id(tensor) for tensor in average.live_tensors_to_average()}
    return [optimizer for optimizer in optimizers if _holds_any(optimizer, averaged_ids)]


def _holds_any(given: object, parameter_ids: set[int]) -> bool:
    """Return whether a real optimizer in `given` holds a parameter with one of these ids."""
    for optimizer in each_optimizer(given):
        if any(id(parameter) in parameter_ids for parameter in parameters_of(optimizer)):
            return True
    return False
