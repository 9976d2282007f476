"""Whether saved optimizer state fits the optimizer at hand, and what it has to be loaded into."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._base import internals, sharding
from ...errors import EMAError, listing

_MEMBERS = ("params", "param_names")
# These choose an implementation, and not the algorithm. A load leaves them as the run has them.
IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_HARMLESS = (*IMPLEMENTATION, "train_mode")


def group_options(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings, with tensors on the host, so that they open on any machine."""

    def on_host(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(on_host, value))
        return value.cpu() if isinstance(value, Tensor) else value

    return {key: on_host(value) for key, value in group.items() if key not in _MEMBERS}


def may_be_infinite(key: str) -> bool:
    """Whether an optimizer can go on with infinity in this state, as in Adam's `exp_avg_sq`."""
    return bool(re.search(r"sq|sum|var|min|max|inf|best", key.rpartition(".")[2]))


def blank_state(
    optimizer: Optimizer, group: Mapping[str, Any], parameter: Tensor
) -> dict[Any, Any]:
    """State with the shapes, classes and placements that a first step gives.

    Torch steps the optimizer itself to get them, which fires hooks and moves Adam's count. This
    steps a twin on a copy. It is empty for one that cannot step so, such as LBFGS.
    """
    with torch.inference_mode(False):
        stand_in = nn.Parameter(sharding.clone(parameter))
        stand_in.grad = torch.zeros_like(stand_in)
        twin = internals.blank_twin(optimizer, {**group, "params": [stand_in]})
        device = sharding.local(parameter).device
        others = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(others, device_type=device.type if others else "cuda"):
            try:
                twin.step()
            except torch.OutOfMemoryError:
                raise
            except Exception:  # any optimizer's own code
                return {}
    return twin.state_dict()["state"].get(0, {})


def _differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    return [key for key in one if key in other and repr(one[key]) != repr(other[key])]


def _shown(options: Mapping[str, Any], keys: Sequence[str]) -> str:
    return listing((f"{key}={options[key]}" for key in keys), 10)


def check_options(
    optimizer: Optimizer,
    groups: Sequence[tuple[Mapping[str, Any], Mapping[str, Mapping[str, Any]]]],
) -> None:
    """`groups` has the options of each group, and the saved ones of each of its parameters."""
    kind = type(optimizer).__name__
    taken: list[tuple[str, Mapping[str, Any], Mapping[str, Any]]] = []
    for options, by_name in groups:
        if not by_name:
            continue
        (name, saved), *others = by_name.items()
        lacking = [key for key in optimizer.defaults if key not in saved and key not in _HARMLESS]
        foreign = [key for key in saved if key not in options and not key.endswith("_lr")]
        if lacking and foreign:
            raise EMAError(
                f"The saved state of {name} is another optimizer's: it has "
                f"{_shown(saved, foreign)}, where this {kind} has {_shown(options, lacking)}. Use "
                "the optimizer of the saved run, or leave it out of the state to start it fresh."
            )
        switches = [
            key
            for key in _differences(saved, options)
            if isinstance(options[key], bool) and key not in _HARMLESS
        ]
        if switches:
            _warn(f"{name} was saved with {_shown(saved, switches)}", _shown(options, switches))
        for other_name, other in others:
            if keys := _differences(other, saved):
                warnings.warn(
                    f"{other_name} was saved with {_shown(other, keys)}, but is now in one group "
                    f"with {name}, and goes on with its {_shown(saved, keys)}.",
                    stacklevel=2,
                )
                break
        for first_name, first_options, first_saved in taken:
            split = [key for key in _differences(options, first_options) if key in saved]
            if split and not _differences(saved, first_saved):
                what = (
                    f"{name} was saved in one group with {first_name}, with {_shown(saved, split)}"
                )
                _warn(what, f"{_shown(first_options, split)} and {_shown(options, split)}")
                break
        taken.append((name, options, saved))


def _warn(saved: str, in_code: str) -> None:
    warnings.warn(
        f"{saved}, where the code has {in_code}. The saved options hold; to use others, set them "
        "in optimizer.param_groups after loading.",
        stacklevel=2,
    )
