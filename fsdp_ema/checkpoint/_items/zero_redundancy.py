"""Taking and loading the state that one rank has of torch's `ZeroRedundancyOptimizer`.

Each rank steps its share of the parameters with a local optimizer. The outer `state_dict()` gives
only what `consolidate_state_dict()` has last gathered, which may be stale. So these functions go to
the local optimizer. For any other optimizer, they make its own calls.
"""

from typing import Any

from torch.optim import Optimizer

from ..._core.hooks.optimizers import parameters_of
from ..._export.huggingface.model_info import is_library_class
from ...errors import EMAError


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that holds this rank's state."""
    if not is_library_class(optimizer, "torch", "ZeroRedundancyOptimizer"):
        return optimizer
    local = getattr(optimizer, "optim", None)
    if not isinstance(local, Optimizer):
        raise EMAError(
            "With overlap_with_ddp=True, a ZeroRedundancyOptimizer has no state that could be "
            "saved or loaded. Turn that option off, or leave the optimizer out of the state."
        )
    return local


def _outer_numbers(optimizer: Optimizer, local: Optimizer) -> list[int]:
    """Return the position that each of the local optimizer's parameters has in the outer one."""
    numbers = {id(parameter): number for number, parameter in enumerate(parameters_of(optimizer))}
    return [numbers[id(parameter)] for parameter in parameters_of(local)]


def state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """Return the state dict for all parameters, with the state that this rank has."""
    local = local_optimizer(optimizer)
    packed = local.state_dict()
    if local is optimizer:
        return packed
    outer_number = dict(enumerate(_outer_numbers(optimizer, local)))
    state = {outer_number.get(key, key): value for key, value in packed["state"].items()}
    # A scheduler changes the outer groups, and the local ones follow only at the next step.
    groups = Optimizer.state_dict(optimizer)["param_groups"]
    return packed | {"state": state, "param_groups": groups}


def load_state_dict(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """Load what `state_dict` gave. The state of other ranks' parameters is left out."""
    local = local_optimizer(optimizer)
    if local is optimizer:
        optimizer.load_state_dict(packed)
        return
    state = {key: value for key, value in packed["state"].items() if not isinstance(key, int)}
    for number, outer_number in enumerate(_outer_numbers(optimizer, local)):
        if outer_number in packed["state"]:
            state[number] = packed["state"][outer_number]
    groups = []
    for own, saved in zip(local.state_dict()["param_groups"], packed["param_groups"], strict=True):
        groups.append(own | saved | {"params": own["params"]})
    local.load_state_dict(packed | {"state": state, "param_groups": groups})
    Optimizer.load_state_dict(optimizer, {"state": {}, "param_groups": packed["param_groups"]})
