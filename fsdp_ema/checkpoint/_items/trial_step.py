"""Making an optimizer's state to load into, without stepping the optimizer itself.

[Note: trial steps]
An optimizer makes a parameter's state in that parameter's first step. Before then, nothing shows
the shapes, classes and placements of the state's tensors. A load may need to know them, to have
tensors to fill. A save needs them for *placeholders*: tensors that are stored for a parameter with
no state yet, so that `dcp.load` finds the keys which it asks for. Our own load ignores them.

torch gets such state by stepping the optimizer itself, which fires its hooks and advances Adam's
step count. A *trial step* instead steps a stateless copy of the optimizer, on a copy of one
parameter with a zero gradient. It fires no hooks, and leaves the random generators as they were.
The state that it makes is called *blank*: only the form of its tensors matters, not their values.

The step of some optimizers waits for other ranks, which may not be taking a trial step. So
`parameter_state.py` avoids trial steps where it can.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.torch import dtensor
from ..._process.random_state import same_random_state
from . import torch_internals
from .group_options import IMPLEMENTATION_OPTIONS, GroupOptions


def blank_state(optimizer: Optimizer, group: GroupOptions, parameter: Tensor) -> dict[Any, Any]:
    """Return state for `parameter` with the shapes, classes and placements that a first step gives.

    The result is empty for an optimizer that cannot take a trial step, such as LBFGS.
    """
    return _take_trial_step(optimizer, group, parameter) or {}


def _take_trial_step(
    optimizer: Optimizer, group: GroupOptions, parameter: Tensor
) -> dict[Any, Any] | None:
    """Return the state that a trial step makes for `parameter`, or None if the step fails."""
    with torch.inference_mode(False):
        trial_parameter = nn.Parameter(dtensor.clone(parameter))
        trial_parameter.grad = torch.zeros_like(trial_parameter)
        trial_group = {**group, "params": [trial_parameter]}
        trial_optimizer = torch_internals.stateless_copy(optimizer, trial_group)
        with (
            same_random_state(dtensor.local(parameter).device),
            torch_internals.no_process_wide_step_hooks(),
        ):
            try:
                trial_optimizer.step()
            except torch.OutOfMemoryError:
                raise
            except Exception:  # an optimizer's own code can raise anything
                return None
    return trial_optimizer.state_dict()["state"].get(0, {})  # its only parameter has the number 0


def blank_state_on_host(
    optimizer: Optimizer, group: GroupOptions, parameter: Tensor
) -> dict[Any, Any] | None:
    """Return blank state with zeros on the host, and take no memory on the parameter's device.

    The trial step runs on the meta device, so this is only for an optimizer whose state is plain
    tensors. The result is None if the step needs values, as Adafactor's does.
    """
    plain_group = dict(group)
    for option in IMPLEMENTATION_OPTIONS:  # use the plain implementation, and not `fused` or such
        if option in plain_group:
            plain_group[option] = False
    meta_parameter = dtensor.empty_like(parameter, device="meta")
    state = _take_trial_step(optimizer, plain_group, meta_parameter)
    if state is None:
        return None
    for key, value in state.items():
        if isinstance(value, Tensor) and dtensor.local(value).is_meta:
            state[key] = dtensor.empty_like(value, device="cpu")
            dtensor.local(state[key]).zero_()
    return state
