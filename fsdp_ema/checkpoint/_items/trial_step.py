"""Making an optimizer's state to load into, without stepping the optimizer itself."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.torch import dtensor
from ..._process.random_state import same_random_state
from . import torch_internals
from .group_options import IMPLEMENTATION, GroupOptions


def blank_state(optimizer: Optimizer, group: GroupOptions, parameter: Tensor) -> dict[Any, Any]:
    """State with the shapes, classes and placements that a first step gives.

    Torch steps the optimizer itself to get them, which fires hooks and moves Adam's count. This
    steps a twin on a copy. It is empty for one that cannot step so, such as LBFGS.
    """
    with torch.inference_mode(False):
        stand_in = nn.Parameter(dtensor.clone(parameter))
        stand_in.grad = torch.zeros_like(stand_in)
        twin = torch_internals.blank_twin(optimizer, {**group, "params": [stand_in]})
        with (
            same_random_state(dtensor.local(parameter).device),
            torch_internals.no_process_wide_step_hooks(),
        ):
            try:
                twin.step()
            except torch.OutOfMemoryError:
                raise
            except Exception:  # any optimizer's own code
                return {}
    return twin.state_dict()["state"].get(0, {})


def blank_state_on_host(
    optimizer: Optimizer, group: GroupOptions, parameter: Tensor
) -> dict[Any, Any]:
    """As `blank_state`, with zeros on the host, and no memory taken on the parameter's device.

    The step is tried without values, so this is only for an optimizer whose state is plain tensors.
    It is empty if the step needs values.
    """
    plain_group = {**group, **dict.fromkeys(group.keys() & IMPLEMENTATION, False)}
    state = blank_state(optimizer, plain_group, dtensor.empty_like(parameter, device="meta"))
    for key, value in state.items():
        if isinstance(value, Tensor) and dtensor.local(value).is_meta:
            state[key] = dtensor.empty_like(value, device="cpu")
            dtensor.local(state[key]).zero_()
    return state
