"""The options of an optimizer's parameter groups, such as `lr`, and whether saved ones fit."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._base.messages import listing
from ...errors import EMAError

_MEMBERS = ("params", "param_names")
# These choose an implementation, and not the algorithm. A load leaves them as the run has them.
IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_HARMLESS = (*IMPLEMENTATION, "train_mode")

GroupOptions = Mapping[str, Any]  # a parameter group's, such as `lr`


def group_options(group: GroupOptions) -> dict[str, Any]:
    """A group's settings, with tensors on the host, so that they open on any machine."""

    def on_host(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(on_host, value))
        return value.cpu() if isinstance(value, Tensor) else value

    return {key: on_host(value) for key, value in group.items() if key not in _MEMBERS}


def _differences(one: GroupOptions, other: GroupOptions) -> list[str]:
    return [key for key in one if key in other and repr(one[key]) != repr(other[key])]


def _shown(options: GroupOptions, keys: Sequence[str]) -> str:
    return listing((f"{key}={options[key]}" for key in keys), 10)


def check_options(
    optimizer: Optimizer, options: GroupOptions, saved_by_name: Mapping[str, GroupOptions]
) -> None:
    """For one group, which a load gives the saved options of its first parameter."""
    name, saved = next(iter(saved_by_name.items()))
    # Releases add options and schedulers add rates, so it takes a difference on both sides.
    defaults = getattr(optimizer, "defaults", {})  # torch's PostLocalSGDOptimizer has none
    lacking = [key for key in defaults if key not in saved and key not in _HARMLESS]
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
