"""Listing a model's tensors as they are now, under the bare model's names and with their ties.

The *bare model* is the model without its wrappers: DDP, `DataParallel`, DeepSpeed's engine,
`torch.compile` and activation checkpointing. A *part* is one of the modules that a rank holds in a
pipeline. Any other model has one part.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import EMAError
from ..torch import aliasing, dtensor, fsdp, module_internals, overwriting
from ..torch.fsdp import FSDPOwners
from .eval_caches import ModuleModes

# A module, or the list of this rank's pipeline parts.
Model = nn.Module | Sequence[nn.Module]
# The dictionary in which a module keeps its own parameters, or its own buffers. The values are
# tensors or None. They are typed `Any`, so that reading an entry's slot needs no check for None.
Table = dict[str, Any]
# A table and a key in it: the place where a module keeps one tensor.
Slot = tuple[Table, str]
# The hashable form of a slot: the `id` of the table, and the key.
SlotId = tuple[int, str]

# A key of a state dict can have a wrapper's name in it only if this pattern is found in the key.
_WRAPPER_NAME_PATTERN = re.compile("|".join(["module", *module_internals.WRAPPER_NAMES]))


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside all wrappers around `module`, or `module` if it is no wrapper."""
    while child_name := module_internals.wrapped_child(module):
        module = getattr(module, child_name)
    return module


def parts_of(model: Model) -> list[nn.Module]:
    """Return the model's parts, unwrapped. Raise if it is not a module or a list of modules."""
    parts = [model] if isinstance(model, nn.Module) else model
    if (
        not isinstance(parts, Sequence)
        or not parts
        or not all(isinstance(part, nn.Module) for part in parts)
    ):
        raise ValueError(
            "model must be an nn.Module, or a list of this rank's pipeline parts, but it is a "
            f"{type(model).__name__}. Pass the module itself, and not its parameters."
        )
    return [unwrap(part) for part in parts]


@dataclass(eq=False)
class Entry:
    """One parameter or buffer, with all of its tied names.

    An entry holds the slots in which modules keep the tensor. It never holds the tensor itself,
    because `to()` may replace that object.

    Attributes:
        names: The tensor's names in the bare model. A tied tensor has several.
        slots: The slot for each name.
        owners: The module that has the slot, for each name.
        is_buffer: Whether the tensor is a buffer under all of its names.
        persistent: False only for a buffer that is left out of the state dict under every name.
        statistic_of: For the running mean or variance of a normalization layer, the parameters of
            that layer. If the layer has none, the parameters of the nearest module above it that
            has some. Empty for any other tensor.
    """

    names: list[str]
    slots: list[Slot]
    owners: list[nn.Module]
    is_buffer: bool
    persistent: bool = False
    statistic_of: Sequence["Entry"] = ()

    @property
    def name(self) -> str:
        """The first of the tensor's names."""
        return self.names[0]

    @property
    def tensor(self) -> Tensor:
        """The tensor that is in the first slot now."""
        table, key = self.slots[0]
        return table[key]

    @property
    def tensors(self) -> list[Tensor]:
        """The tensor under each name. Tied tensors may be several objects over one memory."""
        return [table[key] for table, key in self.slots]

    @property
    def requires_grad(self) -> bool:
        """True if the tensor requires grad under any of its names."""
        return any(tensor.requires_grad for tensor in self.tensors)

    @property
    def tensor_or_none(self) -> Tensor | None:
        """The tensor, or None if it has been removed or is on the meta device.

        A caller may skip such an entry, because the next scan reports what is wrong.
        """
        table, key = self.slots[0]
        tensor: Tensor | None = table.get(key)
        if tensor is None or dtensor.local(tensor).is_meta:
            return None
        return tensor

    @property
    def slot_ids(self) -> list[SlotId]:
        return [(id(table), key) for table, key in self.slots]

    @property
    def slot_id(self) -> SlotId:
        """The first slot's id. Unlike a name, it is the same in a scan of any ancestor module."""
        table, key = self.slots[0]
        return id(table), key


class PartState(NamedTuple):
    """One part of a model, with the state dict that the part gives."""

    part: nn.Module
    state: dict[str, Any]  # its keys may have the names of wrappers in them
    bare_keys: dict[str, str]  # for each of those keys, the key without the wrappers


class Scan:
    """A list of a model's tensors as they are now. Making a scan reshards the model.

    Attributes:
        parts: The model's parts, unwrapped.
        modules: All modules of all parts, each parent before its children.
        fsdp: The FSDP2 modules that own the model's parameters.
        entries: Each parameter and buffer once, however many names it has.
        by_name: The same entries, a tied entry under each of its names.
    """

    def __init__(self, model: Model) -> None:
        self.parts = parts_of(model)
        self.modules = [module for part in self.parts for module in part.modules()]
        fsdp.refuse_other_sharding(self.modules)
        self.fsdp = FSDPOwners(self.modules)
        self.fsdp.reshard()

        self.by_name: dict[str, Entry] = {}
        self._by_tie_key: dict[object, Entry] = {}
        for part in self.parts:
            for prefix, module in _bare_modules(part):
                parameters = module_internals.parameters(module)
                self._add_table(prefix, module, parameters, is_buffer=False)
                self._add_table(prefix, module, module_internals.buffers(module), is_buffer=True)
        self.entries = list(self._by_tie_key.values())
        self._link_statistics()

    def _add_table(self, prefix: str, module: nn.Module, table: Table, is_buffer: bool) -> None:
        """Add a module's own parameters or buffers. A tied tensor joins its existing entry."""
        for key, tensor in table.items():
            if tensor is None:
                continue
            name = prefix + key
            if name in self.by_name:
                raise ValueError(
                    f"{name} is in two of the modules given. A list is for pipeline parts; put "
                    "separate networks in an nn.ModuleDict."
                )
            entry = self._by_tie_key.setdefault(_tie_key(tensor), Entry([], [], [], is_buffer))
            entry.is_buffer &= is_buffer
            entry.names.append(name)
            entry.slots.append((table, key))
            entry.owners.append(module)
            entry.persistent |= module_internals.is_persistent(module, key)
            self.by_name[name] = entry

    def _link_statistics(self) -> None:
        """Set `statistic_of` in the entry of each running mean and variance."""
        statistics = list(filter(_is_running_statistic, self.entries))
        if not statistics:
            return

        # For each module's name: the parameters of that module and of all modules below it.
        parameters_below: dict[str, list[Entry]] = defaultdict(list)
        for name, entry in self.by_name.items():
            if entry.is_buffer:
                continue
            ancestor = name
            while ancestor:
                ancestor = _parent_name(ancestor)
                parameters_below[ancestor].append(entry)

        for entry in statistics:
            ancestor = _parent_name(entry.name)
            while ancestor and ancestor not in parameters_below:
                ancestor = _parent_name(ancestor)
            entry.statistic_of = parameters_below[ancestor]

    def prepare_to_overwrite(self, tensors: Iterable[Tensor]) -> None:
        """Make it safe to write the model's `tensors`. Call `fsdp.after_write` after the write."""
        overwriting.prepare_to_overwrite(tensors)
        # Autocast caches its casts of the weights, and would go on using the old weights until the
        # outermost autocast block ends.
        torch.clear_autocast_cache()

    @cached_property
    def modes(self) -> ModuleModes:
        """The train or eval modes of the model's modules."""
        return ModuleModes(self.modules)

    @contextmanager
    def rewriting(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Surround a write into the model's `tensors`, so that the next forward pass sees it.

        Inside the block, modules that derive values in eval mode are in train mode. See
        [Note: derived weights].
        """
        self.prepare_to_overwrite(tensors)
        modes_before = self.modes.current() if self.modes.any_derived() else None
        try:
            self.modes.drop_derived()
            yield
        finally:
            if modes_before:
                self.modes.switch_to(modes_before)
            self.fsdp.after_write()

    def state_dicts(self) -> Iterator[PartState]:
        """Yield each part with its own `state_dict()`, which holds the tensors themselves."""
        for part in self.parts:
            with torch.no_grad():
                state = part.state_dict(keep_vars=True)
            bare_keys = {key: _bare_key(part, key) for key in state}
            yield PartState(part, state, bare_keys)

    def state_dict(self) -> dict[str, Any]:
        """Return the bare model's `state_dict()`, with the tensors themselves. Its hooks run."""
        bare_state = {}
        for _, state, bare_keys in self.state_dicts():
            for key, value in state.items():
                bare_state[bare_keys[key]] = value
        return bare_state

    def entries_by_key(self, state: Mapping[str, object]) -> dict[str, Entry | None]:
        """Return the entry behind each key of a state dict, or None if a hook made the value."""
        by_identity = {id(entry.tensor): entry for entry in self.entries}
        if all(id(value) in by_identity for value in state.values()):
            return {key: by_identity[id(value)] for key, value in state.items()}

        # A value may also be another object over an entry's memory, as after `detach()`.
        by_memory = {aliasing.key_of(entry.tensor): entry for entry in self.entries}
        found: dict[str, Entry | None] = {}
        for key, value in state.items():
            if id(value) in by_identity:
                found[key] = by_identity[id(value)]
            else:
                found[key] = by_memory.get(aliasing.key_of(value))
        return found

    def entry_names_by_key(self, state: Mapping[str, object]) -> dict[str, str | None]:
        """Return the name of the entry behind each key of a state dict, or None if there is none.

        This is `entries_by_key` for a reader that has no model. Extra state is left out.
        """
        names: dict[str, str | None] = {}
        for key, entry in self.entries_by_key(state).items():
            if not is_extra_state(key):
                names[key] = None if entry is None else entry.name
        return names

    @contextmanager
    def substituted(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Put `values`, which are by entry name, into the modules' slots inside the block.

        This lets state-dict hooks see the values. It is not meant for a forward pass.
        """
        substitutions = []
        for entry in self.entries:
            if entry.name in values:
                for table, key in entry.slots:
                    substitutions.append(_Substitution(table, key, table[key], values[entry.name]))
        try:
            for table, key, _, substitute in substitutions:
                table[key] = substitute
            yield
        finally:
            for table, key, original, _ in substitutions:
                table[key] = original


class _Substitution(NamedTuple):
    """A slot, the tensor that it holds, and the tensor that it is to hold for a while."""

    table: Table
    key: str
    original: Tensor
    substitute: Tensor


def is_extra_state(key: str) -> bool:
    """Return whether a key of a state dict holds what a module's `get_extra_state()` gave."""
    return key.rpartition(".")[2] == "_extra_state"


def require_values(entry: Entry) -> None:
    """Raise if the entry's tensor has no values, because it is lazy or on the meta device."""
    if nn.parameter.is_lazy(entry.tensor):
        raise EMAError(f"{entry.name} is lazy and has no values yet. Run one forward pass first.")
    if dtensor.local(entry.tensor).is_meta:
        raise EMAError(
            f"{entry.name} is on the meta device and has no values. "
            "Call to_empty() and initialise or load the weights first."
        )


def _bare_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each module of the bare model, after the prefix of its tensors' names.

    A module that is registered in several places is yielded once for each place.
    """
    module = unwrap(module)
    yield prefix, module
    for name, child in module_internals.children(module).items():
        if child is not None:
            yield from _bare_modules(child, f"{prefix}{name}.")


def _bare_key(part: nn.Module, key: str) -> str:
    """Return a key of the part's state dict without the names that wrappers have added to it.

    The key is followed down through the modules, to see which of them are wrappers. A string
    replacement would also remove a child that the user has named `module`.
    """
    if not _WRAPPER_NAME_PATTERN.search(key):
        return key

    kept_words = []
    module: nn.Module | None = part  # None once the key has left the tree of modules
    for word in key.split("."):
        is_added_by_wrapper = word == module_internals.wrapped_child(module)
        if not is_added_by_wrapper:
            kept_words.append(word)
        if module is not None:
            parent = module if is_added_by_wrapper else unwrap(module)
            module = module_internals.children(parent).get(word)
    return ".".join(kept_words)


def _parent_name(name: str) -> str:
    """Return the name of the module that holds `name`. The root module's name is empty."""
    return name.rpartition(".")[0]


def _tie_key(tensor: Tensor) -> object:
    """Return a dictionary key that is equal for tied tensors.

    Plain tensors are tied if they are the same memory, as after `a.data = b.data`. DTensors are
    tied only if they are one object: FSDP2 moves uneven shards to padded memory on just some ranks,
    and all ranks have to find the same ties.
    """
    return id(tensor) if dtensor.is_dtensor(tensor) else aliasing.key_of(tensor)


def _is_running_statistic(entry: Entry) -> bool:
    """Return whether `entry` is the running mean or variance of a layer that updates it."""
    if not entry.is_buffer:
        return False
    _, key = entry.slots[0]
    if key not in ("running_mean", "running_var"):
        return False
    # A layer such as FrozenBatchNorm2d has these buffers too, but no parameter and no momentum.
    layer = entry.owners[0]
    return bool(module_internals.parameters(layer)) or hasattr(layer, "momentum")
