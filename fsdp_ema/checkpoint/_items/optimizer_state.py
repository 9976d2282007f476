"""`OptimizerState`: the state of optimizers as an item of a checkpoint, by parameter name.

Under the item's key, a checkpoint has:

    state.<name>      the optimizer's own mapping for the parameter
    settings.<name>   the parameter's `ParameterSettings`, as a plain tuple
    whole.<name>      the flat keys of unsharded state tensors of a sharded parameter, if it has any
    kinds             the class names of the optimizers

`state_dict()` has only the first two. Nothing goes by position, so pipeline stages do not collide,
and layers may be frozen or unfrozen between runs. torch's own `Optimizer.state_dict()` does go by
position: it gives each parameter a *number*. The code below calls such a dict *packed*.

[Note: split optimizers]
An optimizer is *split* if its state differs between ranks that hold the same parameter. Distributed
Muon and `ZeroRedundancyOptimizer` are split: they keep each parameter's state on one rank. A save
finds that out by comparing the ranks, and then stores every rank's state. See
[Note: values that differ by rank].

Only the optimizer knows which rank owns which parameter. So each rank gets its own state back, and
nothing that decides the owners may change between the save and the load: the world size, the
optimizer's class, its groups, or the order of its parameters. Each rank stores a hash of the last
three, and a load refuses any change.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import xxhash
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from ..._base.messages import listing
from ..._core.hooks.optimizers import each_optimizer, parameters_of
from ..._core.model.scan import Model, Scan, parts_of
from ..._core.torch import dtensor, layouts
from ...errors import EMAError
from .._format import by_rank, tree
from .._format.tree import KeyPath
from . import zero_redundancy
from .capture import Capture
from .group_options import IMPLEMENTATION_OPTIONS, GroupOptions, check_options, group_options
from .item import Item
from .parameter_state import (
    OptimizedParameter,
    ParameterSettings,
    ParameterState,
    is_torch_optimizer,
    plan_state,
    state_or_placeholders,
    state_to_save,
)
from .plan import LoadPlan
from .roles import Role

# Some optimizers add top-level keys to their `state_dict()`, next to "state" and "param_groups".
# Those entries are stored under this key, with the state that belongs to no parameter.
_FURTHER_KEYS = "__further_keys__"


def may_be_infinite(key: str) -> bool:
    """Return whether an optimizer can go on with infinity in the state tensor at this flat key.

    Adam can with an infinite `exp_avg_sq`, for example. The answer goes by the tensor's name.
    """
    state_name = key.rpartition(".")[2]
    return bool(re.search(r"sq|sum|var|min|max|inf|best", state_name))


class OptimizerState(Item, Stateful):
    """The state of one optimizer or several. Saving leaves a fresh optimizer fresh.

    Args:
        model: The model that has all the optimized parameters, or a list of pipeline parts.
        optimizer: An optimizer, a list of them, or a container with a list `optimizers`.
        *more: Further optimizers.

    Raises:
        ValueError: An argument is none of these.
    """

    def __init__(
        self, model: Model, optimizer: Optimizer | Sequence[Optimizer], *more: Optimizer
    ) -> None:
        self._parts = parts_of(model)
        self._optimizers = list(each_optimizer([optimizer, *more]))

    def _names_by_id(self) -> dict[int, str]:
        """Return the model's name of each optimized parameter, by the parameter's id."""
        model_names: dict[int, str] = {}
        for entry in Scan(self._parts).entries:
            for name, tensor in zip(entry.names, entry.tensors, strict=True):
                model_names.setdefault(id(tensor), name)  # a tied tensor goes by its first name

        names: dict[int, str] = {}
        for parameter in chain.from_iterable(map(parameters_of, self._optimizers)):
            if id(parameter) not in model_names:
                raise EMAError(
                    f"The optimizer has a parameter of shape {tuple(parameter.shape)} that is "
                    "not in the model. Create the optimizer after fully_shard(); if it trains "
                    "several networks, pass them in one nn.ModuleDict."
                )
            name = model_names[id(parameter)]
            if id(parameter) in names:
                raise EMAError(
                    f"{name} is optimized twice. Give each of its optimizers "
                    "an OptimizerState of its own."
                )
            names[id(parameter)] = name
            layouts.require_known_sharding(name, parameter)
        return names

    def _optimized_parameters(self) -> Iterator[OptimizedParameter]:
        """Yield each parameter of each optimizer, with its present state and settings."""
        names = self._names_by_id()
        for optimizer in self._optimizers:
            packed = zero_redundancy.state_dict(optimizer)
            shared = _state_of_no_parameter(packed)
            groups = zip(optimizer.param_groups, packed["param_groups"], strict=True)
            for group, packed_group in groups:
                options = group_options(packed_group)
                for tensor, number in zip(group["params"], packed_group["params"], strict=True):
                    state = dict(packed["state"].get(number, {}))
                    settings = ParameterSettings(bool(state), options, shared)
                    name = names[id(tensor)]
                    yield OptimizedParameter(name, tensor, group, optimizer, state, settings)
                    shared = {}  # only the optimizer's first parameter carries the shared state

    def _class_names(self) -> list[str]:
        return sorted({type(optimizer).__name__ for optimizer in self._optimizers})

    def _hash_of_groups(self) -> int:
        """Hash what decides each parameter's owner in a split optimizer.

        That is the optimizers' classes, their groups, and the order of the parameters. The hash is
        stored, so the hashed text must not change.
        """
        names = self._names_by_id()
        description = []
        for optimizer in self._optimizers:
            local_optimizer = zero_redundancy.local_optimizer(optimizer)
            description.append([type(optimizer).__name__, type(local_optimizer).__name__])
            for group in optimizer.param_groups:
                description.append([names[id(parameter)] for parameter in group["params"]])
        return xxhash.xxh3_64_intdigest(repr(description).encode())

    def state_dict(self) -> dict[str, Any]:
        """Return the state for plain DCP, which cannot store the state of a split optimizer.

        Returns:
            The state by parameter name. Parameters that were never stepped get placeholders, which
            loading ignores.

        Raises:
            EMAError: An optimized parameter is not in the model, or is optimized twice; or the
                optimizer is a `ZeroRedundancyOptimizer`.
        """
        for optimizer in self._optimizers:
            if zero_redundancy.local_optimizer(optimizer) is not optimizer:
                raise EMAError(
                    "A ZeroRedundancyOptimizer has other state on each rank, of which plain DCP "
                    "would store one rank's. Use checkpoint.save()."
                )
        parameters = list(self._optimized_parameters())
        state = {parameter.name: state_or_placeholders(parameter) for parameter in parameters}
        settings = {parameter.name: tuple(parameter.settings) for parameter in parameters}
        return {"state": state, "settings": settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state into the optimizers.

        Args:
            state: What `state_dict()` gave. Parameters that it lacks start fresh. A group that has
                only such parameters keeps its present options.

        Raises:
            EMAError: It is the state of another kind of optimizer.
        """
        settings = {name: ParameterSettings(*stored) for name, stored in state["settings"].items()}
        self._check_options(list(self._optimized_parameters()), settings)
        self._load(state["state"], settings)

    def _check_options(
        self, parameters: list[OptimizedParameter], settings: Mapping[str, ParameterSettings]
    ) -> None:
        """Raise if the options in the saved `settings` do not fit some parameter group."""
        for optimizer in self._optimizers:
            # For each group, by its id: the saved options of its parameters, by their names.
            saved_by_group: dict[int, dict[str, GroupOptions]] = {
                id(group): {} for group in optimizer.param_groups
            }
            for parameter in parameters:
                if parameter.optimizer is optimizer and parameter.name in settings:
                    saved_by_name = saved_by_group[id(parameter.group)]
                    saved_by_name[parameter.name] = settings[parameter.name].options
            for group in optimizer.param_groups:
                if saved_by_group[id(group)]:
                    check_options(optimizer, group_options(group), saved_by_group[id(group)])

    def _load(
        self, state: Mapping[str, ParameterState], settings: Mapping[str, ParameterSettings]
    ) -> None:
        """Load the saved `state` and `settings`, both by parameter name, into the optimizers."""
        names = self._names_by_id()
        for optimizer in self._optimizers:
            _load_optimizer(optimizer, names, state, settings)

    def capture(self, key: str, capture: Capture) -> None:
        """Add this rank's part of the state to `capture`. For `save` to call."""
        for parameter in self._optimized_parameters():
            _capture_parameter(key, parameter, capture)
        capture.add((key, "kinds"), self._class_names(), Role.UNCHECKED)
        capture.optimizer_groups[key] = self._hash_of_groups()

    def _require_same_split(self, key: str, plan: LoadPlan) -> None:
        """Raise unless this rank owns the parameters that it did. See [Note: split optimizers]."""
        size = plan.by_rank.world_size
        groups_key = by_rank.groups_key(plan.ranks.rank, key)
        was_on_this_rank = plan.is_saved_world_size and groups_key in plan.reader
        if not was_on_this_rank or plan.reader.value(groups_key) != self._hash_of_groups():
            raise EMAError(
                f"The optimizer {key!r} had different state on the {size} ranks that saved it. It "
                f"loads only on {size} ranks, into the same class with the same parameter groups. "
                "Resume that way, or leave it out of the state to start it fresh."
            )

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Check that the stored state fits, and plan the load. For `load` to call."""
        reader = plan.reader
        parameters = list(self._optimized_parameters())
        # Our checkpoints have "settings". A state from torch's own functions has "param_groups".
        if not reader.under(f"{key}.settings") and not reader.under(f"{key}.param_groups"):
            raise plan.missing_error(
                f"the optimizer {key!r}", "Check the key, or name it in optional=."
            )
        reader.prefetch(key)
        settings = _read_settings(key, parameters, plan)
        classes = self._class_names()
        saved_classes = plan.read(f"{key}.kinds") if f"{key}.kinds" in reader else classes
        is_same_kind = not set(saved_classes).isdisjoint(classes)

        if key in plan.by_rank.split_optimizers:
            self._require_same_split(key, plan)
        self._check_options(parameters, settings)
        if not is_same_kind:
            plan.differences.append(
                f"The state of {listing(saved_classes)} is loaded into {listing(classes)}. To "
                "start that fresh, leave it out of the state."
            )

        state = {}
        for parameter in parameters:
            if parameter.name not in settings:
                continue  # the parameter was frozen in the saved run, and starts fresh
            saved = settings[parameter.name]
            if saved.stepped:
                state[parameter.name] = plan_state(
                    key, parameter, saved.options, is_same_kind, plan
                )
            else:  # any stored state is a placeholder, which is not loaded
                plan.mark_used(reader.under(f"{key}.state.{parameter.name}").values())
        plan.report_unused_keys(f"{key}.state")
        plan.steps.append(lambda: self._load(state, settings))


def _state_of_no_parameter(packed: dict[str, Any]) -> dict[Any, Any]:
    """Return all that a packed state dict has besides its groups and each parameter's state."""
    # In torch's "state", any key that is not a number belongs to no parameter.
    shared = {key: value for key, value in packed["state"].items() if not isinstance(key, int)}
    further = {key: packed[key] for key in packed if key not in ("state", "param_groups")}
    if further:
        shared[_FURTHER_KEYS] = further
    return shared


def _capture_parameter(key: str, parameter: OptimizedParameter, capture: Capture) -> None:
    """Add one parameter's state and settings to `capture`. `key` is that of the optimizer item."""
    path = (key, "state", parameter.name)
    is_sharded = dtensor.is_dtensor(parameter.tensor)
    role = Role.SHARD_STATE if is_sharded else Role.OPTIMIZER_STATE
    capture.add_optimizer_state(path, state_to_save(parameter), role)

    # Only real state is checked for divergence. Placeholders are never loaded, and may be anything.
    for state_name in parameter.state:
        flat_key = tree.flat((*path, str(state_name)))
        capture.divergence_checks[flat_key] = may_be_infinite(flat_key)

    capture.add((key, "settings", parameter.name), tuple(parameter.settings), Role.PLAIN)
    if is_sharded:
        # A load that has to make these tensors must know that they are not to be sharded.
        unsharded_keys = _unsharded_tensor_keys(path, parameter.state)
        if unsharded_keys:
            capture.add((key, "whole", parameter.name), unsharded_keys, Role.PLAIN)


def _unsharded_tensor_keys(path: KeyPath, state: ParameterState) -> list[str]:
    """Return the flat keys of the tensors in `state` that are neither sharded nor scalars."""
    keys = []
    for leaf_path, leaf in tree.stored_values(state, path):
        if isinstance(leaf, Tensor) and leaf.dim() > 0 and not dtensor.is_dtensor(leaf):
            keys.append(tree.flat(leaf_path))
    return keys


def _read_settings(
    key: str, parameters: list[OptimizedParameter], plan: LoadPlan
) -> dict[str, ParameterSettings]:
    """Return the saved settings by parameter name. A parameter that was not saved has none."""
    reader = plan.reader
    settings = {}
    # A run that adopts this package has saved what torch's `get_optimizer_state_dict()` gave:
    # groups that list their parameters by name. Our own checkpoints have no such groups.
    for group in reader.subtree(f"{key}.param_groups"):
        for name in group["params"]:
            stepped = bool(reader.under(f"{key}.state.{name}"))
            settings[name] = ParameterSettings(stepped, group_options(group), {})
    settings_keys = reader.under(f"{key}.settings")
    for parameter in parameters:
        if parameter.name in settings_keys:
            stored = plan.read(settings_keys[parameter.name])
            settings[parameter.name] = ParameterSettings(*stored)
    return settings


def _load_optimizer(
    optimizer: Optimizer,
    names: Mapping[int, str],
    state: Mapping[str, ParameterState],
    settings: Mapping[str, ParameterSettings],
) -> None:
    """Turn the saved state by name into a packed state dict, and load that into one optimizer.

    `names` has the name of each parameter, by the parameter's id.
    """
    # Start from the present groups, which give each parameter its number, and from no state.
    packed = {**zero_redundancy.state_dict(optimizer), "state": {}}
    saved_states = {}  # by parameter
    for group, packed_group in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        saved_options: dict[str, Any] = {}  # those of the group's first parameter that was saved
        for parameter, number in zip(group["params"], packed_group["params"], strict=True):
            name = names[id(parameter)]
            if name not in settings:
                continue
            if not saved_options:
                saved_options = settings[name].options
            packed["state"].update(settings[name].shared)
            if settings[name].stepped:
                packed["state"][number] = state[name]
                saved_states[parameter] = state[name]
        for option, value in saved_options.items():
            if option not in IMPLEMENTATION_OPTIONS:
                packed_group[option] = tree.to_devices_of(value, group.get(option))

    # The further top-level entries came with the shared state. Move them back to the top.
    further = packed["state"].pop(_FURTHER_KEYS, {})
    packed |= tree.to_devices_of(dict(further), packed)

    zero_redundancy.load_state_dict(optimizer, packed)
    local_optimizer = zero_redundancy.local_optimizer(optimizer)
    if not is_torch_optimizer(local_optimizer):  # torch's own optimizers rely on the casts
        _undo_casts(local_optimizer, saved_states)


def _undo_casts(optimizer: Optimizer, saved_states: Mapping[Tensor, ParameterState]) -> None:
    """Give each state tensor its saved dtype and values back, after a `load_state_dict`.

    torch's `load_state_dict` casts the state to the parameter's dtype, even the float32 master
    weights of a 16-bit parameter.
    """
    for parameter, saved_state in saved_states.items():
        for state_name, loaded in optimizer.state.get(parameter, {}).items():
            saved = saved_state.get(state_name)
            if isinstance(saved, Tensor) and state_name != "step" and saved.dtype != loaded.dtype:
                optimizer.state[parameter][state_name] = saved.to(loaded.device)
