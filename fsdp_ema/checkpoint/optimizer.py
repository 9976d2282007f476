"""Optimizers' state as a value of a checkpoint, by parameter name.

    {"state": {name: the optimizer's own mapping}, "settings": {name: Settings}}

Nothing goes by position, so pipeline stages do not collide and layers may be frozen or unfrozen
between runs.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from .. import internals, sharding
from ..attachment import unwrap_optimizer
from ..ema import TopLevelOnly
from ..errors import EMAError
from ..tracking import Model, Scan, parts_of

# Whether the parameter has been stepped, its group's options, and the state that belongs to no
# parameter. DCP stores a tuple in one piece, so its keys need not be known before it is read.
Settings = tuple[bool, dict[str, Any], dict[Any, Any]]

_MEMBERS = ("params", "param_names")


def group_options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value.cpu() if isinstance(value, Tensor) else value
        for key, value in group.items()
        if key not in _MEMBERS
    }


def blank_state(optimizer: Optimizer, group: Mapping[str, Any], parameter: Tensor) -> Any:
    """State with the shapes and placements that a first step gives, for DCP to load into.

    Torch steps the optimizer itself to get them, which fires hooks and moves Adam's count. This
    steps a twin on a copy.
    """
    with torch.inference_mode(False):
        stand_in = nn.Parameter(sharding.clone(parameter))
        stand_in.grad = torch.zeros_like(stand_in)
        twin = internals.blank_twin(optimizer, {**group, "params": [stand_in]})
        device = sharding.local(parameter).device
        with torch.random.fork_rng([] if device.type == "cpu" else [device]):
            twin.step()
    return twin.state_dict()["state"].get(0, {})


class OptimizerState(TopLevelOnly, Stateful):
    """The state of one optimizer or several. Saving leaves a fresh optimizer fresh."""

    def __init__(
        self, model: Model, optimizer: Optimizer | Sequence[Optimizer], *more: Optimizer
    ) -> None:
        self._parts = parts_of(model)
        given = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        self._optimizers = [unwrap_optimizer(each) for each in (*given, *more)]

    def _names(self) -> dict[int, str]:
        """The name of each optimized parameter, by its identity."""
        known = {id(entry.tensor): entry.name for entry in Scan(self._parts).entries}
        names: dict[int, str] = {}
        for optimizer in self._optimizers:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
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
        return names

    def _members(self) -> Iterator[tuple[str, Tensor, dict[str, Any], Optimizer, Any, Settings]]:
        """Each parameter's name, itself, its group, its optimizer, its state and its settings."""
        names = self._names()
        for optimizer in self._optimizers:
            packed = optimizer.state_dict()
            shared = {key: v for key, v in packed["state"].items() if not isinstance(key, int)}
            for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
                options = group_options(numbered)
                for parameter, number in zip(group["params"], numbered["params"], strict=True):
                    own = dict(packed["state"].get(number, {}))
                    settings = bool(own), options, shared
                    yield names[id(parameter)], parameter, group, optimizer, own, settings
                    shared = {}

    def state_dict(self) -> dict[str, Any]:
        """Parameters that were never stepped get placeholders, which loading ignores."""
        state: dict[str, Any] = {"state": {}, "settings": {}}
        for name, parameter, group, optimizer, own, settings in self._members():
            if not own and parameter.requires_grad:
                own = blank_state(optimizer, group, parameter)
            state["state"][name], state["settings"][name] = own, settings
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Parameters that `state` lacks start fresh. A group of only those keeps its options."""
        names = self._names()
        for optimizer in self._optimizers:
            packed = {**optimizer.state_dict(), "state": {}}
            for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
                saved_options: dict[str, Any] = {}
                for parameter, number in zip(group["params"], numbered["params"], strict=True):
                    name = names[id(parameter)]
                    stepped, options, shared = state["settings"].get(name, (False, {}, {}))
                    saved_options = saved_options or options
                    packed["state"].update(shared)
                    if stepped:
                        packed["state"][number] = state["state"][name]
                for key, value in saved_options.items():
                    on_device = isinstance(value, Tensor) and isinstance(group.get(key), Tensor)
                    numbered[key] = value.to(group[key].device) if on_device else value
            optimizer.load_state_dict(packed)
