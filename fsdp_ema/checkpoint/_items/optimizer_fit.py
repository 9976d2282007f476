"""Whether saved optimizer state fits the optimizer at hand, and what it has to be loaded into."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._base import internals, sharding
from ..._base.internals import same_random_state
from ...errors import EMAError, listing

_MEMBERS = ("params", "param_names")
# These choose an implementation, and not the algorithm. A load leaves them as the run has them.
IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_HARMLESS = (*IMPLEMENTATION, "train_mode")

Options = Mapping[str, Any]  # a parameter group's, such as `lr`


def group_options(group: Options) -> dict[str, Any]:
    """A group's settings, with tensors on the host, so that they open on any machine."""

    def on_host(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(on_host, value))
        return value.cpu() if isinstance(value, Tensor) else value

    return {key: on_host(value) for key, value in group.items() if key not in _MEMBERS}


def may_be_infinite(key: str) -> bool:
    """Whether an optimizer can go on with infinity in this state, as in Adam's `exp_avg_sq`."""
    return bool(re.search(r"sq|sum|var|min|max|inf|best", key.rpartition(".")[2]))


def blank_state(optimizer: Optimizer, group: Options, parameter: Tensor) -> dict[Any, Any]:
    """State with the shapes, classes and placements that a first step gives.

    Torch steps the optimizer itself to get them, which fires hooks and moves Adam's count. This
    steps a twin on a copy. It is empty for one that cannot step so, such as LBFGS.
    """
    with torch.inference_mode(False):
        stand_in = nn.Parameter(sharding.clone(parameter))
        stand_in.grad = torch.zeros_like(stand_in)
        twin = internals.blank_twin(optimizer, {**group, "params": [stand_in]})
        with (
            same_random_state(sharding.local(parameter).device),
            internals.no_process_wide_step_hooks(),
        ):
            try:
                twin.step()
            except torch.OutOfMemoryError:
                raise
            except Exception:  # any optimizer's own code
                return {}
    return twin.state_dict()["state"].get(0, {})


def _differences(one: Options, other: Options) -> list[str]:
    return [key for key in one if key in other and repr(one[key]) != repr(other[key])]


def _shown(options: Options, keys: Sequence[str]) -> str:
    return listing((f"{key}={options[key]}" for key in keys), 10)


def check_options(
    optimizer: Optimizer, options: Options, saved_by_name: Mapping[str, Options]
) -> None:
    """For one group, which a load gives the saved options of its first parameter."""
    name, saved = next(iter(saved_by_name.items()))
    # Releases add options and schedulers add rates, so it takes a difference on both sides.
    lacking = [key for key in optimizer.defaults if key not in saved and key not in _HARMLESS]
    foreign = [key for key in saved if key not in options and not key.endswith("_lr")]
    if lacking and foreign:
        raise EMAError(
            f"The saved state of {name} is another optimizer's: it has {_shown(saved, foreign)}, "
            f"where this {type(optimizer).__name__} has {_shown(options, lacking)}. Use the "
            "optimizer of the saved run, or leave it out of the state to start it fresh."
        )
    for other, its_saved in saved_by_name.items():
        if keys := _differences(its_saved, saved):
            raise EMAError(
                f"{other} was saved with {_shown(its_saved, keys)}, but is now in one group with "
                f"{name}, which had {_shown(saved, keys)}. Load into the groups of the saved run."
            )
