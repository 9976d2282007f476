"""Listing a model's tensors as they are now, under the bare model's names and with their ties."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import EMAError
from ..torch import aliasing, dtensor, fsdp, module_internals, overwriting
from ..torch.fsdp import FSDPOwners
from .eval_caches import ModuleModes

_MAY_BE_WRAPPED = re.compile("|".join(["module", *module_internals.WRAPPER_NAMES])).search

Model = nn.Module | Sequence[nn.Module]
# A module's own dictionary of parameters, or of buffers.
Table = dict[str, Any]
# The identity of such a table, and a key in it.
SlotId = tuple[int, str]


def unwrap(module: nn.Module) -> nn.Module:
    while child := module_internals.wrapped_child(module):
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

    It holds the slots in which modules keep the tensor and never the tensor, which `to()` replaces.
    """

    names: list[str]
    slots: list[tuple[Table, str]]
    owners: list[nn.Module]
    is_buffer: bool
    persistent: bool = False
    # For the running mean or variance of a normalization layer: the parameters of that layer. If it
    # has none, those of the nearest module above it that has some.
    statistic_of: Sequence["Entry"] = ()

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> Tensor:
        return getitem(*self.slots[0])

    @property
    def tensors(self) -> list[Tensor]:
        """The tensor under each name. They may be several objects over one memory."""
        return [table[key] for table, key in self.slots]

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors)

    @property
    def present(self) -> Tensor | None:
        """The tensor, unless it is gone or has no values. The next scan says what is wrong then."""
        table, key = self.slots[0]
        tensor: Tensor | None = table.get(key)
        return None if tensor is None or dtensor.local(tensor).is_meta else tensor

    @property
    def slot_ids(self) -> list[SlotId]:
        return [(id(table), key) for table, key in self.slots]

    @property
    def slot_id(self) -> SlotId:
        """The same for every scan that finds this tensor, from whichever ancestor."""
        return id(self.slots[0][0]), self.slots[0][1]


def _walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    module = unwrap(module)
    yield prefix, module
    for name, child in module_internals.children(module).items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def _bare_key(module: Any, key: str) -> str:
    """Strip wrappers by type: a string replace would also eat a user's own `module.` child."""
    kept = []
    for word in key.split("."):
        if word != module_internals.wrapped_child(module):
            kept.append(word)
            module = unwrap(module)
        module = None if module is None else module_internals.children(module).get(word)
    return ".".join(kept)


def _tie_key(tensor: Tensor) -> object:
    """What tied tensors have in common.

    Plain tensors are tied if they are the same memory, as after `a.data = b.data`. DTensors are
    tied only if they are one object: FSDP2 moves uneven shards to padded memory on just some ranks,
    and all ranks have to find the same ties.
    """
    return id(tensor) if dtensor.is_sharded(tensor) else aliasing.key_of(tensor)


def _is_statistic(entry: Entry) -> bool:
    """A layer such as FrozenBatchNorm2d has these buffers too, but no parameter or momentum."""
    if not entry.is_buffer or entry.slots[0][1] not in ("running_mean", "running_var"):
        return False
    return bool(module_internals.parameters(entry.owners[0])) or hasattr(
        entry.owners[0], "momentum"
    )


class Scan:
    """A model's tensors as they stand now. Scanning reshards the model."""

    def __init__(self, model: Model) -> None:
        self.parts = parts_of(model)
        self.modules = [module for part in self.parts for module in part.modules()]
        fsdp.refuse_other_sharding(self.modules)
        self.fsdp = FSDPOwners(self.modules)
        self.fsdp.reshard()
        self.by_name: dict[str, Entry] = {}
        self._by_tie: dict[object, Entry] = {}
        for part in self.parts:
            for prefix, module in _walk(part):
                self._add(prefix, module, module_internals.parameters(module), is_buffer=False)
                self._add(prefix, module, module_internals.buffers(module), is_buffer=True)
        self.entries = list(self._by_tie.values())
        self._link_statistics()

    def _link_statistics(self) -> None:
        statistics = list(filter(_is_statistic, self.entries))
        below: dict[str, list[Entry]] = defaultdict(list)  # the parameters, by a module's name
        for name, entry in self.by_name.items() if statistics else ():
            while name and not entry.is_buffer:
                name = name.rpartition(".")[0]
                below[name].append(entry)
        for entry in statistics:
            layer = entry.name.rpartition(".")[0]
            while layer and layer not in below:
                layer = layer.rpartition(".")[0]
            entry.statistic_of = below[layer]

    def _add(self, prefix: str, module: nn.Module, table: Table, is_buffer: bool) -> None:
        for key, tensor in table.items():
            if tensor is None:
                continue
            name = prefix + key
            if name in self.by_name:
                raise ValueError(
                    f"{name} is in two of the modules given. A list is for pipeline parts; put "
                    "separate networks in an nn.ModuleDict."
                )
            entry = self._by_tie.setdefault(_tie_key(tensor), Entry([], [], [], is_buffer))
            entry.is_buffer &= is_buffer
            entry.names.append(name)
            entry.slots.append((table, key))
            entry.owners.append(module)
            entry.persistent |= module_internals.is_persistent(module, key)
            self.by_name[name] = entry

    def prepare_to_overwrite(self, tensors: Iterable[Tensor]) -> None:
        """Call this before a write into the model's `tensors`, and `fsdp.after_write` after it."""
        overwriting.prepare_to_overwrite(tensors)
        # Until the outermost autocast ends, it would go on using its casts of the old weights.
        torch.clear_autocast_cache()

    @cached_property
    def modes(self) -> ModuleModes:
        return ModuleModes(self.modules)

    @contextmanager
    def rewriting(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Around a write of weights. See [Note: derived weights]."""
        self.prepare_to_overwrite(tensors)
        modes = self.modes.get() if self.modes.any_derived() else None
        try:
            self.modes.drop_derived()
            yield
        finally:
            if modes:
                self.modes.set(modes)
            self.fsdp.after_write()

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

    def entries_by_key(self, state: Mapping[str, Any]) -> dict[str, Entry | None]:
        """The tensor behind each key of a state dict; None where a hook computed the value."""
        by_identity = {id(entry.tensor): entry for entry in self.entries}
        if all(id(value) in by_identity for value in state.values()):
            return {key: by_identity[id(value)] for key, value in state.items()}
        by_memory = {aliasing.key_of(entry.tensor): entry for entry in self.entries}
        return {
            key: by_identity.get(id(value)) or by_memory.get(aliasing.key_of(value))
            for key, value in state.items()
        }

    def sources(self, state: Mapping[str, Any]) -> dict[str, str | None]:
        """As `entries_by_key`, by name, for a reader with no model. Extra state is left out."""
        return {
            key: entry.name if entry else None
            for key, entry in self.entries_by_key(state).items()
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


def require_values(entry: Entry) -> None:
    if nn.parameter.is_lazy(entry.tensor):
        raise EMAError(f"{entry.name} is lazy and has no values yet. Run one forward pass first.")
    if dtensor.local(entry.tensor).is_meta:
        raise EMAError(
            f"{entry.name} is on the meta device and has no values. "
            "Call to_empty() and initialise or load the weights first."
        )
