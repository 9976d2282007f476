"""One optimized parameter, and planning the load of its optimizer state."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._base.messages import listing
from ..._core.torch import dtensor
from ...errors import EMAError
from .._format import tree
from .._format.contents import StoredSpec
from . import zero_redundancy
from .plan import LoadPlan
from .trial_step import blank_state


class ParameterSettings(NamedTuple):
    """What is stored beside one parameter's state.

    It is stored as a plain tuple. DCP keeps a tuple in one piece, so the keys of the options need
    not be known before they are read.
    """

    stepped: bool  # if not, the stored state is a placeholder
    options: dict[str, Any]  # of the parameter's group
    shared: dict[Any, Any]  # state of no parameter; only an optimizer's first parameter has it


class Member(NamedTuple):
    """One optimized parameter."""

    name: str
    parameter: Tensor
    group: dict[str, Any]
    optimizer: Optimizer
    state: dict[Any, Any]
    settings: ParameterSettings


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def _needs_a_trial_step(key: str, member: Member, is_same_kind: bool, plan: LoadPlan) -> bool:
    """Tell whether only a trial step can show what to load the stored state into.

    A trial is avoided where it can be, since the step of an optimizer may wait for other ranks.
    """
    reader, parameter = plan.reader, member.parameter
    tensor_keys = list(filter(reader.spec, reader.under(f"{key}.state.{member.name}").values()))
    if is_torchs(member.optimizer):
        # Their state is plain tensors. If each is a step count or is like the parameter, a trial
        # step could tell nothing more.
        usual = StoredSpec(parameter.shape, parameter.dtype), StoredSpec((), torch.float32)
        return any(reader.spec(each) not in usual for each in tensor_keys)
    layout_is_known = not dtensor.is_sharded(parameter) or key in plan.by_rank.split_optimizers
    return not (is_same_kind and layout_is_known and all(map(reader.is_plain, tensor_keys)))


def _state_of_a_trial_step(member: Member, options: dict[str, Any]) -> dict[Any, Any]:
    group = dict(member.group)
    for key, value in options.items():
        group[key] = tree.placed_like(value, member.group.get(key))
    return blank_state(zero_redundancy.local_optimizer(member.optimizer), group, member.parameter)


def plan_state(
    key: str, member: Member, options: dict[str, Any], is_same_kind: bool, plan: LoadPlan
) -> Any:
    """One parameter's state, with tensors that the plan is going to fill."""
    reader, prefix = plan.reader, f"{key}.state.{member.name}"
    expected = member.state  # the state to load into, which may stay empty
    if not expected and _needs_a_trial_step(key, member, is_same_kind, plan):
        expected = _state_of_a_trial_step(member, options)
    whole_key = f"{key}.whole.{member.name}"
    whole = reader.value(whole_key) if whole_key in reader else ()
    saved = reader.children(prefix)
    needed = [name for name, value in expected.items() if isinstance(value, Tensor)]
    lacking = [name for name in needed if str(name) not in saved]
    if lacking:
        raise EMAError(
            f"The saved state of {member.name} has {listing(saved)}, but this "
            f"{type(member.optimizer).__name__} also needs {listing(lacking)}. Use the optimizer "
            "and options of the saved run, or leave it out of the state to start it fresh."
        )

    def plan_value(key: str) -> Any:
        spec = reader.spec(key)
        if spec is None:
            return plan.read(key)
        tensor = expected.get(key.removeprefix(f"{prefix}."))
        if not isinstance(tensor, Tensor):
            tensor = _new_state(key, spec, member, was_whole=key in whole)
        plan.read_later(key, tensor)
        return tensor

    return tree.build(reader.outline(prefix) or reader.guessed_outline(prefix), plan_value)


def _new_state(key: str, spec: StoredSpec, member: Member, was_whole: bool) -> Tensor:
    """`was_whole` says that the tensor was not sharded, though its parameter was."""
    (shape, dtype), parameter = spec, member.parameter
    if shape == parameter.shape and not key.endswith(".step") and not was_whole:
        return dtensor.empty_like(parameter, dtype)
    if shape and dtensor.is_sharded(parameter) and not was_whole:
        raise EMAError(
            f"{key} has shape {shape}, and {member.name} has {tuple(parameter.shape)}, so it is "
            "not known how to shard it. Use the optimizer and model of the saved run."
        )
    return torch.empty(shape, dtype=dtype, device=parameter.device if shape else "cpu")
