"""The options of an optimizer's parameter groups, such as `lr`, and whether saved options fit."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._base.messages import listing
from ...errors import EMAError

# The keys of a group that list its parameters, and so are no options.
_PARAMETER_KEYS = ("params", "param_names")
# Options that choose an implementation, not the algorithm. A load leaves them as the run has them.
IMPLEMENTATION_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
# Options that a saved group may lack without that being a sign of another kind of optimizer.
_MAY_BE_MISSING = (*IMPLEMENTATION_OPTIONS, "train_mode")

GroupOptions = Mapping[str, Any]


def _on_host(value: object) -> object:
    """Return `value` with its tensors on the CPU, also those inside lists and tuples."""
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_on_host, value))
    if isinstance(value, Tensor):
        return value.cpu()
    return value


def group_options(group: GroupOptions) -> dict[str, Any]:
    """Return a group's options, with tensors on the CPU so that they open on any machine."""
    return {key: _on_host(value) for key, value in group.items() if key not in _PARAMETER_KEYS}


def _differing_keys(first: GroupOptions, second: GroupOptions) -> list[str]:
    """Return the options that both groups have, with values that print differently."""
    return [key for key in first if key in second and repr(first[key]) != repr(second[key])]


def _describe(options: GroupOptions, keys: Sequence[str]) -> str:
    return listing((f"{key}={options[key]}" for key in keys), 10)


def check_options(
    optimizer: Optimizer, options: GroupOptions, saved_by_name: Mapping[str, GroupOptions]
) -> None:
    """Raise if the saved options do not fit one parameter group of `optimizer`.

    A load gives the group the saved options of its first parameter. So those options have to be of
    this kind of optimizer, and the saved options of the group's other parameters have to agree.

    Args:
        optimizer: The optimizer that has the group.
        options: The group's present options.
        saved_by_name: The saved options of each parameter that is in the group now. Not empty.
    """
    first_name, saved = next(iter(saved_by_name.items()))

    # A new release of a library may add options to its optimizer, and a scheduler adds rates such
    # as `initial_lr`. So the optimizers count as different only if each has options that the other
    # lacks.
    defaults = getattr(optimizer, "defaults", {})  # torch's PostLocalSGDOptimizer has none
    only_present = [key for key in defaults if key not in saved and key not in _MAY_BE_MISSING]
    only_saved = [key for key in saved if key not in options and not key.endswith("_lr")]
    if only_present and only_saved:
        raise EMAError(
            f"The saved state of {first_name} is another optimizer's: it has "
            f"{_describe(saved, only_saved)}, where this {type(optimizer).__name__} has "
            f"{_describe(options, only_present)}. Use the optimizer of the saved run, or leave it "
            "out of the state to start it fresh."
        )

    for name, saved_of_name in saved_by_name.items():
        keys = _differing_keys(saved_of_name, saved)
        if keys:
            raise EMAError(
                f"{name} was saved with {_describe(saved_of_name, keys)}, but is now in one group "
                f"with {first_name}, which had {_describe(saved, keys)}. Load into the groups of "
                "the saved run."
            )
