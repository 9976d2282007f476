"""Which tensors a model has: bare names, ties and filters, kept current as the model changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, nn

from . import internals, sharding
from .errors import EMAError, listing

Model = nn.Module | Sequence[nn.Module]
Filter = str | Sequence[str] | Callable[[str, Tensor], bool]

_requires_grad = attrgetter("requires_grad")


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
        sharding.refuse_other_sharding(self.modules)
        self.fsdp = sharding.fsdp_modules(self.modules)
        sharding.reshard(self.fsdp)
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
            yield part, state, {key: _bare_key(part, key) for key in state}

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
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return None
    shard = sharding.local(value)
    return (shard.data_ptr(), value.shape, shard.stride(), shard.dtype) if shard.numel() else None


class Watch:
    """Hands out the local shards of some entries, for as long as the model is as scanned.

    This runs at every update, so each loop over all tensors is a `map` or a comparison inside the
    interpreter's C code. Python loops would cost more than the arithmetic on small tensors.
    """

    def __init__(self, scan: Scan, entries: Sequence[Entry], frozen: Sequence[Entry] = ()) -> None:
        slots = [(entry, *slot) for entry in entries for slot in entry.slots]
        slots.sort(key=lambda slot: sharding.is_sharded(slot[0].tensor), reverse=True)
        self.index = {entry.name: index for index, (entry, _, _) in enumerate(slots)}
        self._tables = [table for _, table, _ in slots]
        self._keys = [key for _, _, key in slots]
        self._sharded = sum(sharding.is_sharded(entry.tensor) for entry, _, _ in slots)
        self._frozen = [[entry.slots[0][side] for entry in frozen] for side in (0, 1)]
        self._children = [table for m in scan.modules if (table := internals.children(m))]
        self._known_children = [dict(table) for table in self._children]
        self._parameters = [table for m in scan.modules if (table := internals.parameters(m))]
        self._known = self._signature(self._fetch())

    def _fetch(self) -> list[Tensor]:
        shards = list(map(getitem, self._tables, self._keys))
        shards[: self._sharded] = map(sharding.local_of_dtensor, shards[: self._sharded])
        return shards

    def _signature(self, shards: list[Tensor]) -> tuple[Any, ...]:
        return (
            list(map(Tensor.data_ptr, shards)),
            # A cast gives new addresses. Only two casts in a row could bring the old ones back.
            [shard.dtype for shard in shards[:1]],
            sum(map(len, self._parameters)),
        )

    def shards(self) -> list[Tensor] | None:
        """The shards, at the positions in `index`; or None if the model needs a new scan."""
        try:
            shards = self._fetch()
            unchanged = (
                self._signature(shards) == self._known
                and self._children == self._known_children
                and not any(map(_requires_grad, map(getitem, *self._frozen)))
            )
        except (AttributeError, KeyError, TypeError, RuntimeError):
            return None  # a slot is gone, or holds another kind of tensor
        return shards if unchanged else None


class _Matcher:
    def __init__(self, argument: str, given: Filter | None) -> None:
        self.argument = argument
        self.test = given if callable(given) else None
        globs = (
            [] if given is None or callable(given) else [given] if isinstance(given, str) else given
        )
        if not isinstance(globs, Sequence) or not all(isinstance(glob, str) for glob in globs):
            raise ValueError(
                f'{argument} must be a glob such as "blocks.*", a list of globs, or a function '
                f"(name, tensor) -> bool, not {given!r}."
            )
        self.globs = list(globs)

    def __call__(self, entry: Entry) -> bool:
        if self.test:
            return any(self.test(name, entry.tensor) for name in entry.names)
        return any(fnmatchcase(name, glob) for name in entry.names for glob in self.globs)

    def require_matches(self, entries: Iterable[Entry], kind: str) -> None:
        names = [name for entry in entries for name in entry.names]
        for glob in self.globs:
            if not any(fnmatchcase(name, glob) for name in names):
                raise ValueError(
                    f"{self.argument}={glob!r} matches no {kind}. A glob must match a whole name "
                    f"of the bare model, whose names are: {listing(names)}."
                )


class Selection:
    """Which of a model's tensors the filters pick."""

    def __init__(
        self, include: Filter | None, exclude: Filter | None, buffers: Filter | None
    ) -> None:
        self._by_grad = include is None
        self._include = _Matcher("include", include)
        self._exclude = _Matcher("exclude", exclude)
        self._buffers = _Matcher("buffers", buffers)

    def allows(self, entry: Entry) -> bool:
        """Whether `entry` is picked, or would be if it were not frozen."""
        if not (entry.tensor.is_floating_point() or entry.tensor.is_complex()):
            return False
        if entry.is_buffer:
            picked = entry.persistent and self._buffers(entry)
        else:
            picked = self._by_grad or self._include(entry)
        return picked and not self._exclude(entry)

    def held_back(self, entry: Entry) -> bool:
        """Whether `entry` waits to be unfrozen."""
        return self._by_grad and not entry.is_buffer and not entry.tensor.requires_grad

    def picks(self, entry: Entry) -> bool:
        return not self.held_back(entry) and self.allows(entry)

    def require_matches(self, scan: Scan) -> None:
        entries = scan.entries
        self._include.require_matches((e for e in entries if not e.is_buffer), "parameter")
        self._exclude.require_matches(entries, "parameter or buffer")
        self._buffers.require_matches(
            (e for e in entries if e.is_buffer and e.persistent), "persistent buffer"
        )
        if not any(map(self.picks, entries)):
            raise ValueError(
                "There is nothing to average: no floating-point parameter requires grad and "
                'passes the filters. Pass include="*" to take frozen parameters too.'
            )


def require_values(entry: Entry) -> None:
    if nn.parameter.is_lazy(entry.tensor):
        raise EMAError(f"{entry.name} is lazy and has no values yet. Run one forward pass first.")
    if sharding.local(entry.tensor).is_meta:
        raise EMAError(
            f"{entry.name} is on the meta device and has no values. "
            "Call to_empty() and initialise or load the weights first."
        )
