"""Which tensors a model has now, under the names of the bare model, with their ties."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

from .._base import fsdp, internals, sharding
from ..errors import EMAError

_MAY_BE_WRAPPED = re.compile("|".join(["module", *internals.WRAPPER_NAMES])).search

Model = nn.Module | Sequence[nn.Module]


def unwrap(module: nn.Module) -> nn.Module:
    while child := internals.wrapped_child(module):
        module = getattr(module, child)
    return module


def parts_of(model: Model) -> list[nn.Module]:
    parts = [model] if isinstance(model, nn.Module) else model
    if (
        not isinstance(parts, Sequence)
        or not parts
        or not all(isinstance(p, nn.Module) for p in parts)
    ):
        raise ValueError(
            "model must be an nn.Module, or a list of this rank's pipeline parts, but it is a "
            f"{type(model).__name__}. Pass the module itself, and not its parameters."
        )
    return [unwrap(part) for part in parts]


@dataclass(eq=False)
class Entry:
    """One parameter or buffer, with all of its names.

    It holds the places where modules keep the tensor and never the tensor, which `to()` replaces.
    """

    names: list[str]
    slots: list[tuple[dict[str, Any], str]]
    owners: list[nn.Module]
    is_buffer: bool
    persistent: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> Tensor:
        return getitem(*self.slots[0])

    @property
    def present(self) -> Tensor | None:
        """The tensor, unless it is gone or has no values. The next scan says what is wrong then."""
        table, key = self.slots[0]
        tensor: Tensor | None = table.get(key)
        return None if tensor is None or sharding.local(tensor).is_meta else tensor

    @property
    def place(self) -> tuple[int, str]:
        """The same for every scan that finds this tensor, from whichever ancestor."""
        return id(self.slots[0][0]), self.slots[0][1]


def _walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    module = unwrap(module)
    yield prefix, module
    for name, child in internals.children(module).items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def _bare_key(module: Any, key: str) -> str:
    """Strip wrappers by type: a string replace would also eat a user's own `module.` child."""
    kept = []
    for word in key.split("."):
        if word != internals.wrapped_child(module):
            kept.append(word)
            module = unwrap(module)
        module = None if module is None else internals.children(module).get(word)
    return ".".join(kept)


class Scan:
    """A model's tensors as they stand now. Scanning reshards the model."""

    def __init__(self, model: Model) -> None:
        self.parts = parts_of(model)
        self.modules = [module for part in self.parts for module in part.modules()]
        fsdp.refuse_other_sharding(self.modules)
        self.fsdp = fsdp.sharded_modules(self.modules)
        fsdp.reshard(self.fsdp)
        self.by_name: dict[str, Entry] = {}
        by_identity: dict[int, Entry] = {}
        for prefix, module in (found for part in self.parts for found in _walk(part)):
            for table in (internals.parameters(module), internals.buffers(module)):
                is_buffer = table is internals.buffers(module)
                for key, tensor in table.items():
                    if tensor is None:
                        continue
                    if prefix + key in self.by_name:
                        raise ValueError(
                            f"{prefix + key} is in two of the modules given. A list is for "
                            "pipeline parts; put separate networks in an nn.ModuleDict."
                        )
                    entry = by_identity.setdefault(id(tensor), Entry([], [], [], is_buffer))
                    entry.names.append(prefix + key)
                    entry.slots.append((table, key))
                    entry.owners.append(module)
                    entry.persistent |= internals.is_persistent(module, key)
                    self.by_name[prefix + key] = entry
        self.entries = list(by_identity.values())

    def state_dicts(self) -> Iterator[tuple[nn.Module, dict[str, Any], dict[str, str]]]:
        """Each part, its own `state_dict()`, and the bare form of each of its keys."""
        for part in self.parts:
            with torch.no_grad():
                state = part.state_dict(keep_vars=True)
            bare = {key: _bare_key(part, key) if _MAY_BE_WRAPPED(key) else key for key in state}
            yield part, state, bare

    def state_dict(self) -> dict[str, Any]:
        """The bare model's `state_dict()`, hooks honoured, holding the tensors themselves."""
        return {
            bare[key]: value
            for _, state, bare in self.state_dicts()
            for key, value in state.items()
        }

    def origins(self, state: Mapping[str, Any]) -> dict[str, Entry | None]:
        """The tensor behind each key of a state dict; None where a hook computed the value."""
        by_identity = {id(entry.tensor): entry for entry in self.entries}
        if all(id(value) in by_identity for value in state.values()):
            return {key: by_identity[id(value)] for key, value in state.items()}
        by_memory = {_memory(entry.tensor): entry for entry in self.entries}
        by_memory.pop(None, None)
        return {
            key: by_identity.get(id(value)) or by_memory.get(_memory(value))
            for key, value in state.items()
        }

    def sources(self, state: Mapping[str, Any]) -> dict[str, str | None]:
        """As `origins`, by name, for a reader with no model. Extra state is left out."""
        return {
            key: entry.name if entry else None
            for key, entry in self.origins(state).items()
            if not is_extra_state(key)
        }

    @contextmanager
    def substituted(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Let the modules hold `values`, by name, for state-dict hooks to see. Not for forward."""
        held = [
            (table, key, table[key], values[entry.name])
            for entry in self.entries
            if entry.name in values
            for table, key in entry.slots
        ]
        try:
            for table, key, _, value in held:
                table[key] = value
            yield
        finally:
            for table, key, original, _ in held:
                table[key] = original


def is_extra_state(key: str) -> bool:
    """Whether a key of a state dict holds what a module's `get_extra_state()` gave."""
    return key.rpartition(".")[2] == "_extra_state"


def _memory(value: Any) -> Any:
    """What a tensor shares with its `detach()`, and with no other tensor."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or sharding.is_encoded(value):
        return None
    shard = sharding.local(value)
    return (shard.data_ptr(), value.shape, shard.stride(), shard.dtype) if shard.numel() else None


def require_values(entry: Entry) -> None:
    if nn.parameter.is_lazy(entry.tensor):
        raise EMAError(f"{entry.name} is lazy and has no values yet. Run one forward pass first.")
    if sharding.local(entry.tensor).is_meta:
        raise EMAError(
            f"{entry.name} is on the meta device and has no values. "
            "Call to_empty() and initialise or load the weights first."
        )
