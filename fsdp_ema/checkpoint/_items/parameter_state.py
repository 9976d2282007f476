"""The optimizer state of one parameter: what a save stores, and the tensors that a load fills."""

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
from .trial_step import blank_state, blank_state_on_host

# The state that an optimizer keeps for one parameter, such as Adam's `step` and `exp_avg`.
ParameterState = dict[Any, Any]


class ParameterSettings(NamedTuple):
    """The record that a checkpoint has for one parameter, in addition to its optimizer state.

    It is stored as a plain tuple. DCP keeps a tuple in one piece, so the keys of the options need
    not be known before they are read.

    Attributes:
        stepped: Whether the optimizer had state for the parameter. If not, any stored state is a
            placeholder.
        options: The options of the parameter's group.
        shared: The optimizer's state that belongs to no parameter. It is stored with the
            optimizer's first parameter, and is empty for the others.
    """

    stepped: bool
    options: dict[str, Any]
    shared: dict[Any, Any]


class OptimizedParameter(NamedTuple):
    """One parameter of an optimizer, with what the optimizer has for it now."""

    name: str  # in the bare model
    tensor: Tensor
    group: dict[str, Any]
    optimizer: Optimizer
    state: ParameterState  # empty before the parameter's first step
    settings: ParameterSettings


def is_torch_optimizer(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's class is one of `torch.optim`, and not a subclass of one."""
    return type(optimizer).__module__.startswith("torch.optim")


def state_or_placeholders(parameter: OptimizedParameter) -> ParameterState:
    """Return the parameter's state, or placeholders on its device, for an optimizer of any class.

    A frozen parameter gets no placeholders.
    """
    if parameter.state or not parameter.tensor.requires_grad:
        return parameter.state
    return blank_state(parameter.optimizer, parameter.group, parameter.tensor)


def state_to_save(parameter: OptimizedParameter) -> ParameterState:
    """Return the parameter's state, or placeholders if it is trainable and has no state yet.

    With placeholders, `dcp.load` opens the checkpoint too. Making them takes a trial step, so only
    an optimizer whose `step` is torch's gets them. Any other `step` may wait for ranks that take
    none. See [Note: trial steps].
    """
    optimizer = parameter.optimizer
    uses_torch_step = type(optimizer).step.__module__.startswith("torch.optim")
    if parameter.state or not parameter.tensor.requires_grad or not uses_torch_step:
        return parameter.state
    # Placeholders are made on the host if possible, so that they take no memory on the device.
    if is_torch_optimizer(optimizer) and not dtensor.local(parameter.tensor).is_cpu:
        placeholders = blank_state_on_host(optimizer, parameter.group, parameter.tensor)
        if placeholders is not None:
            return placeholders
    return state_or_placeholders(parameter)


def plan_state(
    key: str,
    parameter: OptimizedParameter,
    saved_options: dict[str, Any],
    is_same_kind: bool,
    plan: LoadPlan,
) -> ParameterState:
    """Return the state to load for one parameter, with tensors that `plan` is going to fill.

    Args:
        key: The key of the optimizer's item.
        parameter: The parameter, which had state when it was saved.
        saved_options: The options that the parameter's group had.
        is_same_kind: Whether the saved optimizers and the present ones have a class in common.
        plan: The plan to add the reads to.
    """
    reader = plan.reader
    prefix = f"{key}.state.{parameter.name}"
    # The template has the tensors to load into. Where it has none, `_new_tensor` makes them.
    template = parameter.state
    if not template and _needs_a_trial_step(key, parameter, is_same_kind, plan):
        template = _state_of_a_trial_step(parameter, saved_options)
    whole_key = f"{key}.whole.{parameter.name}"
    unsharded_keys = reader.value(whole_key) if whole_key in reader else ()
    _require_saved_tensors(parameter, template, reader.children(prefix))

    def plan_leaf(flat_key: str) -> object:
        """Return a value that is no tensor, or the tensor that the plan is going to fill."""
        spec = reader.spec(flat_key)
        if spec is None:
            return plan.read(flat_key)
        tensor = template.get(flat_key.removeprefix(f"{prefix}."))
        if not isinstance(tensor, Tensor):
            was_unsharded = flat_key in unsharded_keys
            tensor = _new_tensor(flat_key, spec, parameter, was_unsharded)
        plan.read_later(flat_key, tensor)
        return tensor

    outline = reader.outline(prefix) or reader.guessed_outline(prefix)
    return tree.build(outline, plan_leaf)


def _needs_a_trial_step(
    key: str, parameter: OptimizedParameter, is_same_kind: bool, plan: LoadPlan
) -> bool:
    """Return whether only a trial step can show which tensors to load the stored state into.

    A trial is avoided where it can be, since the step of an optimizer may wait for other ranks. See
    [Note: trial steps].
    """
    reader = plan.reader
    state_keys = reader.under(f"{key}.state.{parameter.name}").values()
    tensor_keys = [flat_key for flat_key in state_keys if reader.spec(flat_key)]

    if is_torch_optimizer(parameter.optimizer):
        # torch's optimizers keep plain tensors. If each stored tensor is like the parameter or is a
        # step count, a trial step could tell nothing more.
        like_parameter = StoredSpec(parameter.tensor.shape, parameter.tensor.dtype)
        step_count = StoredSpec((), torch.float32)
        usual_specs = (like_parameter, step_count)
        return any(reader.spec(flat_key) not in usual_specs for flat_key in tensor_keys)

    # Any other optimizer goes without a trial only if it is of the saved class, it is known how its
    # state is sharded, and no stored tensor is a subclass.
    is_split = key in plan.by_rank.split_optimizers
    layout_is_known = not dtensor.is_dtensor(parameter.tensor) or is_split
    if not is_same_kind or not layout_is_known:
        return True
    return not all(reader.all_pieces_known_plain(flat_key) for flat_key in tensor_keys)


def _state_of_a_trial_step(
    parameter: OptimizedParameter, saved_options: dict[str, Any]
) -> ParameterState:
    """Return the state that a first step would make for the parameter, under the saved options."""
    group = dict(parameter.group)
    for option, value in saved_options.items():
        group[option] = tree.to_devices_of(value, parameter.group.get(option))
    optimizer = zero_redundancy.local_optimizer(parameter.optimizer)
    return blank_state(optimizer, group, parameter.tensor)


def _require_saved_tensors(
    parameter: OptimizedParameter, template: ParameterState, saved: dict[str | int, str]
) -> None:
    """Raise if the optimizer keeps a tensor in `template` whose name the `saved` state lacks."""
    needed = [name for name, value in template.items() if isinstance(value, Tensor)]
    missing = [name for name in needed if str(name) not in saved]
    if missing:
        raise EMAError(
            f"The saved state of {parameter.name} has {listing(saved)}, but this "
            f"{type(parameter.optimizer).__name__} also needs {listing(missing)}. Use the "
            "optimizer and options of the saved run, or leave it out of the state to start it "
            "fresh."
        )


def _new_tensor(
    key: str, spec: StoredSpec, parameter: OptimizedParameter, was_unsharded: bool
) -> Tensor:
    """Return an empty tensor to load the state tensor at the flat key `key` into.

    `was_unsharded` says that the saved tensor was not sharded, although its parameter was.
    """
    shape, dtype = spec
    # A tensor of the parameter's shape is laid out as the parameter is. A step count is not, even
    # if the parameter is a scalar too.
    if shape == parameter.tensor.shape and not key.endswith(".step") and not was_unsharded:
        return dtensor.empty_like(parameter.tensor, dtype)
    if not shape:  # a scalar
        return torch.empty(shape, dtype=dtype, device="cpu")
    if dtensor.is_dtensor(parameter.tensor) and not was_unsharded:
        raise EMAError(
            f"{key} has shape {shape}, and {parameter.name} has {tuple(parameter.tensor.shape)}, "
            "so it is not known how to shard it. Use the optimizer and model of the saved run."
        )
    return torch.empty(shape, dtype=dtype, device=parameter.tensor.device)
