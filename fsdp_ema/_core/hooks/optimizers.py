"""Finding the real optimizers inside lists, containers and the proxies of trainers."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..average.average import Average


def unwrap_optimizer(optimizer: object) -> Any:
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
    given = unwrap_optimizer(given)
    if (members := _members(given)) is not None:
        for member in members:
            yield from each_optimizer(member)
    elif isinstance(given, Optimizer):
        yield given
    else:
        raise ValueError(f"Expected a torch.optim.Optimizer, not a {type(given).__name__}.")


def with_proxies(given: object) -> Iterator[object]:
    """Every object through which the user may reach these optimizers."""
    if not isinstance(given, list | tuple):
        yield given
    inner = unwrap_optimizer(given)
    if inner is not given:
        yield inner
    for member in _members(inner) or ():
        yield from with_proxies(member)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def holding_averaged(average: Average, optimizers: Sequence[Any]) -> list[Any]:
    """Those of `optimizers` that train a parameter which is averaged, or will be once unfrozen."""
    averaged = set(map(id, average.live_tensors_to_average()))
    return [
        optimizer
        for optimizer in optimizers
        if any(id(p) in averaged for each in each_optimizer(optimizer) for p in parameters_of(each))
    ]
