"""Noticing what happens to a model: tensors that are replaced or unfrozen, and loads."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter, getitem, is_
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._base import internals, sharding
from .scan import Entry, Place, Scan, Table

# Noticing, at each update, that a model's tensors were replaced or unfrozen.


_requires_grad = attrgetter("requires_grad")
_is_none = partial(is_, None)


class _Slots:
    """Places in which modules keep tensors, as two lists for `map`."""

    def __init__(self) -> None:
        self.tables: list[Table] = []
        self.keys: list[str] = []

    def add(self, slots: Iterable[tuple[Table, str]]) -> None:
        for table, key in slots:
            self.tables.append(table)
            self.keys.append(key)

    def read(self) -> Iterator[Tensor]:
        return map(getitem, self.tables, self.keys)


class Watch:
    """Hands out the local shards of some entries, for as long as the model is as scanned.

    It also notices when one of the `frozen` entries begins to require grad.

    This runs at every update, so each loop over all tensors is a `map` or a comparison inside the
    interpreter's C code. Python loops would cost more than the arithmetic on small tensors.
    """

    def __init__(self, scan: Scan, entries: Sequence[Entry], frozen: Sequence[Entry] = ()) -> None:
        # DTensors come first, so that one slice of the list takes all their shards.
        sharded = [entry for entry in entries if sharding.is_sharded(entry.tensor)]
        plain = [entry for entry in entries if not sharding.is_sharded(entry.tensor)]
        self._sharded_count = sum(len(entry.slots) for entry in sharded)
        self.index: dict[str, int] = {}
        self._watched = _Slots()
        for entry in (*sharded, *plain):
            self.index[entry.name] = len(self._watched.keys)
            self._watched.add(entry.slots)
        self._wrapped = [at for at, t in enumerate(self._watched.read()) if sharding.is_wrapped(t)]

        self._frozen = _Slots()
        for entry in frozen:
            self._frozen.add(entry.slots)

        self._tables: list[Table] = []
        self._unset = _Slots()  # such as the bias of a layer that has none
        self._children: list[Table] = []
        for module in scan.modules:
            children = internals.children(module)
            parameters = internals.parameters(module)
            self._tables += filter(None, (parameters, internals.buffers(module)))
            self._unset.add((parameters, key) for key in parameters if parameters[key] is None)
            if children:
                self._children.append(children)
        self._known_children = [dict(table) for table in self._children]
        self._known = self._signature(self._fetch())

    def _fetch(self) -> list[Tensor]:
        shards = list(self._watched.read())
        count = self._sharded_count
        shards[:count] = map(sharding.shard_of_dtensor, shards[:count])
        for at in self._wrapped:
            shards[at] = sharding.local(shards[at])
        return shards

    def _signature(self, shards: list[Tensor]) -> tuple[object, ...]:
        addresses = list(map(Tensor.data_ptr, shards))
        # A tensor that shrinks in place keeps its address. A DTensor cannot do that.
        value_count = sum(map(Tensor.numel, shards[self._sharded_count :]))
        # A cast gives new addresses. Only two casts in a row could bring the old ones back.
        first_dtype = shards[0].dtype if shards else None
        return addresses, value_count, first_dtype, sum(map(len, self._tables))

    def shards(self) -> list[Tensor] | None:
        """The shards, at the positions in `index`; or None if the model needs a new scan."""
        try:
            shards = self._fetch()
            unchanged = (
                self._signature(shards) == self._known
                and self._children == self._known_children
                and not any(map(_requires_grad, self._frozen.read()))
                and all(map(_is_none, self._unset.read()))
            )
        except (AttributeError, KeyError, TypeError, RuntimeError):
            return None  # a slot is gone, or holds another kind of tensor
        return shards if unchanged else None


# Hearing of loads into some modules, also of loads that begin at a module above them.
#
# The hooks do not keep their listener alive, and a copy or a pickle of the model does not need it.


class _Hook:
    def __init__(self, method: Callable[..., None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, *arguments: object) -> None:
        if method := self._method():
            method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model gets a call that takes anything, does nothing, and is Python's own.
        return partial, (().__init__,)  # type: ignore[misc]


class LoadHooks:
    """Until `remove()`, tells `on_load` of the tensors that a `load_state_dict` has named.

    It also makes a fill in place of the modules' `state_dict()`, as `dcp.load` does it, show in the
    version counters of their tensors.
    """

    def __init__(
        self, modules: Iterable[nn.Module], on_load: Callable[[nn.Module, list[Place]], None]
    ) -> None:
        self._on_load = weakref.WeakMethod(on_load)
        self._named: dict[int, list[Place]] = {}
        handles: list[RemovableHandle] = []
        for module in dict.fromkeys(modules):
            handles.append(module.register_load_state_dict_pre_hook(_Hook(self._before_load)))
            handles.append(module.register_load_state_dict_post_hook(_Hook(self._after_load)))
            handles.append(module.register_state_dict_post_hook(_Hook(self._after_state_dict)))
        self.remove = weakref.finalize(self, _remove_all, handles)

    def _before_load(
        self, module: nn.Module, state: Mapping[str, object], prefix: str, *_: object
    ) -> None:
        # With strict=False, torch also calls the hooks of modules that get nothing.
        tables = internals.parameters(module), internals.buffers(module)
        named = [(id(table), key) for table in tables for key in table if prefix + key in state]
        self._named[id(module)] = named

    def _after_load(self, module: nn.Module, incompatible_keys: object) -> None:
        named, listener = self._named.pop(id(module), None), self._on_load()
        if named and listener:
            listener(module, named)

    def _after_state_dict(
        self, module: nn.Module, state: Mapping[str, object], prefix: str, *_: object
    ) -> None:
        for key, parameter in internals.parameters(module).items():
            sharding.share_version(state.get(prefix + key), parameter)


def _remove_all(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
