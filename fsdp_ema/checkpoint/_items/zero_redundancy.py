"""Taking and loading the state that one rank has of torch's `ZeroRedundancyOptimizer`.

That *outer* optimizer lists all parameters, but each rank steps only its share of them, with a
*local* optimizer. The outer `state_dict()` gives only what `consolidate_state_dict()` has last
gathered, which may be stale. So these functions go to the local optimizer, and translate between
the numbers that the two optimizers give to a parameter. For an optimizer of any other class, they
call the optimizer's own methods.
"""

from typing import Any

from torch.optim import Optimizer

from ..._core.hooks.optimizers import parameters_of
from ..._export.huggingface.model_info import is_library_class
from ...errors import EMAError


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that holds this rank's state. For other classes, that is `optimizer`."""
    if not is_library_class(optimizer, "torch", "ZeroRedundancyOptimizer"):
        return optimizer
    local = getattr(optimizer, "optim", None)
    if not isinstance(local, Optimizer):
        raise EMAError(
            "With overlap_with_ddp=True, a ZeroRedundancyOptimizer has no state that could be "
            "saved or loaded. Turn that option off, or leave the optimizer out of the state."
        )
    return local


def _outer_numbers(optimizer: Optimizer, local: Optimizer) -> dict[int, int]:
    """Map the number of each parameter in the `local` optimizer to its number in the outer one."""
    outer_number_by_id = {}
    for outer_number, parameter in enumerate(parameters_of(optimizer)):
        outer_number_by_id[id(parameter)] = outer_number
    outer_numbers = {}
    for local_number, parameter in enumerate(parameters_of(local)):
        outer_numbers[local_number] = outer_number_by_id[id(parameter)]
    return outer_numbers


def state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """Return a state dict that lists all parameters, with only the state that this rank has."""
    local = local_optimizer(optimizer)
    packed = local.state_dict()
    if local is optimizer:
        return packed
    outer_numbers = _outer_numbers(optimizer, local)
    # A key that is not a number belongs to no parameter, and stays as it is.
    state = {outer_numbers.get(key, key): value for key, value in packed["state"].items()}
    # Take the outer groups. A scheduler changes those, and the local groups follow only at the next
    # step.
    groups = Optimizer.state_dict(optimizer)["param_groups"]
    return packed | {"state": state, "param_groups": groups}


def load_state_dict(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """Load what `state_dict` gave. The state of other ranks' parameters is left out."""
    local = local_optimizer(optimizer)
    if local is optimizer:
        optimizer.load_state_dict(packed)
        return
    # The local optimizer gets the state that belongs to no parameter, and that of its parameters.
    state = {key: value for key, value in packed["state"].items() if not isinstance(key, int)}
    for local_number, outer_number in _outer_numbers(optimizer, local).items():
        if outer_number in packed["state"]:
            state[local_number] = packed["state"][outer_number]
    # Each local group gets the saved options, and keeps its own parameters.
    local_groups = local.state_dict()["param_groups"]
    groups = []
    for local_group, saved_group in zip(local_groups, packed["param_groups"], strict=True):
        groups.append(local_group | saved_group | {"params": local_group["params"]})
    local.load_state_dict(packed | {"state": state, "param_groups": groups})
    # The outer optimizer gets only the options.
    Optimizer.load_state_dict(optimizer, {"state": {}, "param_groups": packed["param_groups"]})
