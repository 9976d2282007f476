"""Whether saved optimizer state fits the optimizer at hand, and what it has to be loaded into."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._base import internals, sharding
from ..._base.randomness import same_random_state
from ...errors import EMAError, listing, warn

_MEMBERS = ("params", "param_names")
# These choose an implementation, and not the algorithm. A load leaves them as the run has them.
IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_HARMLESS = (*IMPLEMENTATION, "train_mode")

Options = Mapping[str, Any]  # a parameter group's, such as `lr`


class _Group(NamedTuple):
    """A parameter group. A load gives it the saved options of its first parameter."""

    name: str  # of that parameter
    options: Options  # as the code has them
    saved: Options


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
        with same_random_state(sharding.local(parameter).device):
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
    optimizer: Optimizer, groups: Sequence[tuple[Options, Mapping[str, Options]]]
) -> None:
    """`groups` has the options of each group, and the saved ones of each of its parameters."""
    earlier: list[_Group] = []
    for options, saved_by_name in groups:
        if not saved_by_name:
            continue
        first_name = next(iter(saved_by_name))
        group = _Group(first_name, options, saved_by_name[first_name])
        _require_same_optimizer(optimizer, group)
        _warn_of_switches(group)
        _warn_of_joined_groups(group, saved_by_name)
        _warn_of_split_group(group, earlier)
        earlier.append(group)


def _require_same_optimizer(optimizer: Optimizer, group: _Group) -> None:
    """Releases add options and schedulers add rates, so it takes a difference on both sides."""
    name, options, saved = group
    lacking = [key for key in optimizer.defaults if key not in saved and key not in _HARMLESS]
    foreign = [key for key in saved if key not in options and not key.endswith("_lr")]
    if lacking and foreign:
        raise EMAError(
            f"The saved state of {name} is another optimizer's: it has {_shown(saved, foreign)}, "
            f"where this {type(optimizer).__name__} has {_shown(options, lacking)}. Use the "
            "optimizer of the saved run, or leave it out of the state to start it fresh."
        )


def _warn_of_switches(group: _Group) -> None:
    """A number such as `lr` differs by right on a resume. A switch such as `amsgrad` does not."""
    name, options, saved = group
    differing = _differences(saved, options)
    switches = [key for key in differing if isinstance(options[key], bool) and key not in _HARMLESS]
    if switches:
        _warn(f"{name} was saved with {_shown(saved, switches)}", _shown(options, switches))


def _warn_of_joined_groups(group: _Group, saved_by_name: Mapping[str, Options]) -> None:
    for name, saved in saved_by_name.items():
        if keys := _differences(saved, group.saved):
            warn(
                f"{name} was saved with {_shown(saved, keys)}, but is now in one group with "
                f"{group.name}, and goes on with its {_shown(group.saved, keys)}."
            )
            return


def _warn_of_split_group(group: _Group, earlier: Sequence[_Group]) -> None:
    name, options, saved = group
    for other in earlier:
        keys = [key for key in _differences(options, other.options) if key in saved]
        if keys and not _differences(saved, other.saved):
            _warn(
                f"{name} was saved in one group with {other.name}, with {_shown(saved, keys)}",
                f"{_shown(other.options, keys)} and {_shown(options, keys)}",
            )
            return


def _warn(saved: str, in_code: str) -> None:
    warn(
        f"{saved}, where the code has {in_code}. The saved options hold; to use others, set them "
        "in optimizer.param_groups after loading."
    )
