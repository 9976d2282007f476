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
    return _state_after_a_trial(optimizer, group, parameter) or {}


def _state_after_a_trial(
    optimizer: Optimizer, group: GroupOptions, parameter: Tensor
) -> dict[Any, Any] | None:
    """The twin's state after one step, or None if that step fails."""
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
                return None
    return twin.state_dict()["state"].get(0, {})


def blank_state_on_host(
    optimizer: Optimizer, group: GroupOptions, parameter: Tensor
) -> dict[Any, Any] | None:
    """As `blank_state`, with zeros on the host, and no memory taken on the parameter's device.

    The step is tried without values, so this is only for an optimizer whose state is plain tensors.
    The result is None if the step needs values, as Adafactor's does.
    """
    plain_group = {**group, **dict.fromkeys(group.keys() & IMPLEMENTATION, False)}
    without_values = dtensor.empty_like(parameter, device="meta")
    state = _state_after_a_trial(optimizer, plain_group, without_values)
    if state is None:
        return None
    for key, value in state.items():
        if isinstance(value, Tensor) and dtensor.local(value).is_meta:
            state[key] = dtensor.empty_like(value, device="cpu")
            dtensor.local(state[key]).zero_()
    return state
