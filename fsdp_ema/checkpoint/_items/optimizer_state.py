"""Optimizers' state as a value of a checkpoint, by parameter name.

    {"state": {name: the optimizer's own mapping}, "settings": {name: Settings}}

Nothing goes by position, so pipeline stages do not collide and layers may be frozen or unfrozen
between runs.

An optimizer is *split* if its state differs between ranks that hold the same parameter. Distributed
Muon and `ZeroRedundancyOptimizer` keep each parameter's state on one rank. Only the optimizer knows
which rank that is, so each rank gets its own state back, and nothing may change in between.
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
from .group_options import IMPLEMENTATION, check_options, group_options
from .item import Item
from .parameter_state import Member, ParameterSettings, is_torchs, plan_state
from .plan import LoadPlan
from .roles import Role
from .trial_step import blank_state, blank_state_on_host


def may_be_infinite(key: str) -> bool:
    """Whether an optimizer can go on with infinity in this state, as in Adam's `exp_avg_sq`."""
    return bool(re.search(r"sq|sum|var|min|max|inf|best", key.rpartition(".")[2]))


# torch's key for a state value that belongs to no parameter is any key that is no number. Under
# this one we put the further top-level keys that some optimizers add to their `state_dict()`.
_FURTHER = "__further_keys__"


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

    def _names(self) -> dict[int, str]:
        """The name of each optimized parameter, by its identity."""
        known: dict[int, str] = {}
        for entry in Scan(self._parts).entries:
            for name, tensor in zip(entry.names, entry.tensors, strict=True):
                known.setdefault(id(tensor), name)
        names: dict[int, str] = {}
        for parameter in chain.from_iterable(map(parameters_of, self._optimizers)):
            if id(parameter) not in known:
                raise EMAError(
                    f"The optimizer has a parameter of shape {tuple(parameter.shape)} that is "
                    "not in the model. Create the optimizer after fully_shard(); if it trains "
                    "several networks, pass them in one nn.ModuleDict."
                )
            if id(parameter) in names:
                raise EMAError(
                    f"{names[id(parameter)]} is optimized twice. Give each of its optimizers "
                    "an OptimizerState of its own."
                )
            names[id(parameter)] = known[id(parameter)]
            layouts.require_known_sharding(names[id(parameter)], parameter)
        return names

    def _members(self) -> Iterator[Member]:
        names = self._names()
        for optimizer in self._optimizers:
            packed = zero_redundancy.state_dict(optimizer)
            shared = _state_of_no_parameter(packed)
            for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
                options = group_options(numbered)
                for parameter, number in zip(group["params"], numbered["params"], strict=True):
                    own = dict(packed["state"].get(number, {}))
                    settings = ParameterSettings(bool(own), options, shared)
                    yield Member(names[id(parameter)], parameter, group, optimizer, own, settings)
                    shared = {}

    @staticmethod
    def _state_or_blank(member: Member) -> dict[Any, Any]:
        if member.state or not member.parameter.requires_grad:
            return member.state
        return blank_state(member.optimizer, member.group, member.parameter)

    @classmethod
    def _state_to_save(cls, member: Member) -> dict[Any, Any]:
        """Return the state, or placeholders if one of torch's own optimizers has none yet.

        With placeholders, `dcp.load` opens the checkpoint too. They take a trial step, and the step
        of any other optimizer may wait for ranks that do not take one.
        """
        parameter, optimizer = member.parameter, member.optimizer
        has_torchs_step = type(optimizer).step.__module__.startswith("torch.optim")
        if member.state or not parameter.requires_grad or not has_torchs_step:
            return member.state
        # Placeholders are made on the host if possible, so that they take no memory on the device.
        if is_torchs(optimizer) and not dtensor.local(parameter).is_cpu:
            on_host = blank_state_on_host(optimizer, member.group, parameter)
            if on_host is not None:
                return on_host
        return cls._state_or_blank(member)

    def state_dict(self) -> dict[str, Any]:
        """Give the state, for plain DCP, which cannot store that of a split optimizer.

        Returns:
            The state by parameter name. Parameters that were never stepped get placeholders, which
            loading ignores.

        Raises:
            EMAError: An optimized parameter is not in the model, or is optimized twice; or the
                optimizer is a `ZeroRedundancyOptimizer`.
        """
        if any(zero_redundancy.local_optimizer(each) is not each for each in self._optimizers):
            raise EMAError(
                "A ZeroRedundancyOptimizer has other state on each rank, of which plain DCP would "
                "store one rank's. Use checkpoint.save()."
            )
        members = list(self._members())
        return {
            "state": {member.name: self._state_or_blank(member) for member in members},
            "settings": {member.name: tuple(member.settings) for member in members},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state into the optimizers.

        Args:
            state: What `state_dict()` gave. Parameters that it lacks start fresh, and a group of
                only those keeps its options.

        Raises:
            EMAError: It is the state of another kind of optimizer.
        """
        settings = {name: ParameterSettings(*stored) for name, stored in state["settings"].items()}
        self._check_options(list(self._members()), settings)
        self._load(state["state"], settings)

    def _check_options(
        self, members: list[Member], settings: Mapping[str, ParameterSettings]
    ) -> None:
        for optimizer in self._optimizers:
            saved: dict[int, dict[str, Any]] = {id(group): {} for group in optimizer.param_groups}
            for member in members:
                if member.optimizer is optimizer and member.name in settings:
                    saved[id(member.group)][member.name] = settings[member.name].options
            for group in optimizer.param_groups:
                if saved[id(group)]:
                    check_options(optimizer, group_options(group), saved[id(group)])

    def _load(self, state: Mapping[str, Any], settings: Mapping[str, ParameterSettings]) -> None:
        """Turn the state by name into torch's state by position, and load that."""
        names = self._names()
        for optimizer in self._optimizers:
            packed = {**zero_redundancy.state_dict(optimizer), "state": {}}
            loaded = {}
            for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
                group_had: dict[str, Any] = {}  # the options of its first saved parameter
                for parameter, number in zip(group["params"], numbered["params"], strict=True):
                    name = names[id(parameter)]
                    if name not in settings:
                        continue
                    group_had = group_had or settings[name].options
                    packed["state"].update(settings[name].shared)
                    if settings[name].stepped:
                        packed["state"][number] = state[name]
                        loaded[parameter] = state[name]
                for key, value in group_had.items():
                    if key not in IMPLEMENTATION:
                        numbered[key] = tree.placed_like(value, group.get(key))
            further = packed["state"].pop(_FURTHER, {})
            packed |= tree.placed_like(dict(further), packed)
            zero_redundancy.load_state_dict(optimizer, packed)
            local = zero_redundancy.local_optimizer(optimizer)
            if not is_torchs(local):
                _undo_casts(local, loaded)

    def capture(self, key: str, capture: Capture) -> None:
        """Store this rank's part of the state. For `save` to call."""
        for member in self._members():
            path, is_sharded = (key, "state", member.name), dtensor.is_sharded(member.parameter)
            role = Role.SHARD_STATE if is_sharded else Role.OPTIMIZER_STATE
            capture.add_optimizer_state(path, self._state_to_save(member), role)
            for name in member.state:  # placeholders are never loaded, and may be anything
                flat = tree.flat((*path, str(name)))
                capture.may_be_infinite[flat] = may_be_infinite(flat)
            capture.add((key, "settings", member.name), tuple(member.settings), Role.PLAIN)
            if is_sharded and (whole := _whole_tensors(path, member.state)):
                capture.add((key, "whole", member.name), whole, Role.PLAIN)
        capture.add((key, "kinds"), self._kinds(), Role.UNCHECKED)
        capture.optimizer_groups[key] = self._hash_of_groups()

    def _kinds(self) -> list[str]:
        return sorted({type(optimizer).__name__ for optimizer in self._optimizers})

    def _hash_of_groups(self) -> int:
        """Hash what decides the owner of each parameter: the classes, the groups and the order."""
        names, described = self._names(), []
        for optimizer in self._optimizers:
            classes = [optimizer, zero_redundancy.local_optimizer(optimizer)]
            described.append([type(each).__name__ for each in classes])
            for group in optimizer.param_groups:
                described.append([names[id(parameter)] for parameter in group["params"]])
        return xxhash.xxh3_64_intdigest(repr(described).encode())

    def _require_same_split(self, key: str, plan: LoadPlan) -> None:
        size, groups_key = plan.by_rank.world_size, by_rank.groups_key(plan.ranks.rank, key)
        was_on_this_rank = plan.has_own_values and groups_key in plan.reader
        if not was_on_this_rank or plan.reader.value(groups_key) != self._hash_of_groups():
            raise EMAError(
                f"The optimizer {key!r} had different state on the {size} ranks that saved it. It "
                f"loads only on {size} ranks, into the same class with the same parameter groups. "
                "Resume that way, or leave it out of the state to start it fresh."
            )

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Check that the stored state fits. For `load` to call."""
        reader, members = plan.reader, list(self._members())
        if not reader.under(f"{key}.settings") and not reader.under(f"{key}.param_groups"):
            raise plan.lacks(f"the optimizer {key!r}", "Check the key, or name it in optional=.")
        reader.prefetch(key)
        settings = _read_settings(key, members, plan)
        kinds = plan.read(f"{key}.kinds") if f"{key}.kinds" in reader else self._kinds()
        is_same_kind = not set(kinds).isdisjoint(self._kinds())
        if key in plan.by_rank.split_optimizers:
            self._require_same_split(key, plan)
        self._check_options(members, settings)
        if not is_same_kind:
            plan.differences.append(
                f"The state of {listing(kinds)} is loaded into {listing(self._kinds())}. To start "
                "that fresh, leave it out of the state."
            )
        state = {}
        for member in members:
            if member.name not in settings:
                continue  # it was frozen then, and starts fresh
            saved, prefix = settings[member.name], f"{key}.state.{member.name}"
            if saved.stepped:
                state[member.name] = plan_state(key, member, saved.options, is_same_kind, plan)
            else:
                plan.claim(reader.under(prefix).values())
        plan.watch(f"{key}.state")
        plan.steps.append(lambda: self._load(state, settings))


def _whole_tensors(path: KeyPath, state: dict[Any, Any]) -> list[str]:
    """Return the flat keys of the tensors in `state` that are neither sharded nor scalars."""
    keys = []
    for inner, value in tree.stored_values(state, path):
        if isinstance(value, Tensor) and value.dim() and not dtensor.is_sharded(value):
            keys.append(tree.flat(inner))
    return keys


def _state_of_no_parameter(packed: dict[str, Any]) -> dict[Any, Any]:
    """What torch's `state_dict()` has beyond the groups and each parameter's own state."""
    shared = {key: value for key, value in packed["state"].items() if not isinstance(key, int)}
    further = {key: packed[key] for key in packed if key not in ("state", "param_groups")}
    if further:
        shared[_FURTHER] = further
    return shared


def _undo_casts(optimizer: Optimizer, loaded: Mapping[Tensor, Mapping[Any, Any]]) -> None:
    """`load_state_dict` casts all state to the parameter's dtype, float32 master weights too."""
    for parameter, saved_state in loaded.items():
        for key, cast in optimizer.state.get(parameter, {}).items():
            saved = saved_state.get(key)
            if isinstance(saved, Tensor) and key != "step" and saved.dtype != cast.dtype:
                optimizer.state[parameter][key] = saved.to(cast.device)


def _read_settings(key: str, members: list[Member], plan: LoadPlan) -> dict[str, ParameterSettings]:
    reader, settings = plan.reader, {}
    # A run that adopts this package has what torch's get_optimizer_state_dict() gave: groups that
    # list their parameters by name.
    for group in reader.subtree(f"{key}.param_groups"):
        for name in group["params"]:
            stepped = bool(reader.under(f"{key}.state.{name}"))
            settings[name] = ParameterSettings(stepped, group_options(group), {})
    stored_keys = reader.under(f"{key}.settings")
    for member in members:
        if member.name in stored_keys:
            settings[member.name] = ParameterSettings(*plan.read(stored_keys[member.name]))
    return settings
