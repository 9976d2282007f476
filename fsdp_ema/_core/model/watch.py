"""Noticing, at each update, that a model's tensors were replaced or unfrozen."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter, getitem, is_

from torch import Tensor

from ..torch import dtensor, module_internals
from .scan import Entry, Scan, Table

_requires_grad = attrgetter("requires_grad")
_is_none = partial(is_, None)


class _Slots:
    """Slots in which modules keep tensors, as two lists for `map`."""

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
        sharded = [entry for entry in entries if dtensor.is_sharded(entry.tensor)]
        plain = [entry for entry in entries if not dtensor.is_sharded(entry.tensor)]
        self._sharded_count = sum(len(entry.slots) for entry in sharded)
        self.index: dict[str, int] = {}
        self._watched = _Slots()
        for entry in (*sharded, *plain):
            self.index[entry.name] = len(self._watched.keys)
            self._watched.add(entry.slots)
        self._wrapped = [at for at, t in enumerate(self._watched.read()) if dtensor.is_wrapped(t)]

        self._frozen = _Slots()
        for entry in frozen:
            self._frozen.add(entry.slots)

        self._tables: list[Table] = []
        self._children: list[Table] = []
        self._empty_tables: list[Table] = []  # such as the children of an empty `ModuleDict`
        self._unset = _Slots()  # such as the bias of a layer that has none
        for module in scan.modules:
            children = module_internals.children(module)
            (self._children if children else self._empty_tables).append(children)
            for table in (module_internals.parameters(module), module_internals.buffers(module)):
                (self._tables if table else self._empty_tables).append(table)
                self._unset.add((table, key) for key in table if table[key] is None)
        self._known_children = [dict(table) for table in self._children]
        self._known = self._signature(self._fetch())

    def _fetch(self) -> list[Tensor]:
        shards = list(self._watched.read())
        count = self._sharded_count
        shards[:count] = map(dtensor.shard_of_dtensor, shards[:count])
        for at in self._wrapped:
            shards[at] = dtensor.local(shards[at])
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
                and not any(self._empty_tables)
                and not any(map(_requires_grad, self._frozen.read()))
                and all(map(_is_none, self._unset.read()))
            )
        except (AttributeError, KeyError, TypeError, RuntimeError):
            return None  # a slot is gone, or holds another kind of tensor
        return shards if unchanged else None
