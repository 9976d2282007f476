"""Noticing, at each update, that a model's tensors were replaced or unfrozen.

A scan is too slow for every update. A `Watch` remembers enough of one scan to tell quickly whether
that scan still describes the model.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter, getitem, is_

from torch import Tensor, nn

from ..torch import dtensor, module_internals
from .scan import Entry, Scan, Slot, Table

_requires_grad = attrgetter("requires_grad")
_is_none = partial(is_, None)


class _Slots:
    """A list of slots, kept as a list of tables and a list of keys so that `map` can read them."""

    def __init__(self) -> None:
        self.tables: list[Table] = []
        self.keys: list[str] = []

    def add(self, slots: Iterable[Slot]) -> None:
        for table, key in slots:
            self.tables.append(table)
            self.keys.append(key)

    def read(self) -> Iterator[Tensor]:
        """Return what each slot holds now. A slot that is gone raises KeyError."""
        return map(getitem, self.tables, self.keys)


class Watch:
    """Hands out the local shards of some entries, for as long as the model is as it was scanned.

    `shards()` is a hot path, which runs at every update. So each of its loops over all tensors is a
    `map` or a comparison, which runs in the interpreter's C code. Python loops would cost more than
    the arithmetic on small tensors.

    Args:
        scan: The scan of the model. Any new module, parameter or buffer counts as a change.
        entries: The entries whose shards are handed out. Replacing one counts as a change.
        frozen: Entries that do not require grad. Unfreezing one counts as a change.

    Attributes:
        index: The position of each entry's shard in the result of `shards()`, by the entry's name.
    """

    def __init__(self, scan: Scan, entries: Sequence[Entry], frozen: Sequence[Entry] = ()) -> None:
        # DTensors come first, so that one slice of the list covers all of them.
        sharded = [entry for entry in entries if dtensor.is_dtensor(entry.tensor)]
        plain = [entry for entry in entries if not dtensor.is_dtensor(entry.tensor)]
        self._dtensor_count = sum(len(entry.slots) for entry in sharded)
        self.index: dict[str, int] = {}
        self._watched_slots = _Slots()
        for entry in (*sharded, *plain):
            self.index[entry.name] = len(self._watched_slots.keys)
            self._watched_slots.add(entry.slots)

        # The positions whose memory is behind a tensor subclass other than DTensor.
        self._wrapped_positions = [
            position
            for position, tensor in enumerate(self._watched_slots.read())
            if dtensor.is_wrapped(tensor)
        ]

        self._frozen_slots = _Slots()
        for entry in frozen:
            self._frozen_slots.add(entry.slots)

        # The modules' own dictionaries, which change when the model gains or loses something.
        self._tensor_tables: list[Table] = []
        self._child_tables: list[dict[str, nn.Module | None]] = []
        self._empty_tables: list[Table] = []  # such as the children of an empty `ModuleDict`
        self._none_slots = _Slots()  # such as the bias of a layer that has none
        for module in scan.modules:
            self._add_tables_of(module)

        self._expected_child_tables = [dict(children) for children in self._child_tables]
        self._expected_signature = self._signature(self._read_shards())

    def _add_tables_of(self, module: nn.Module) -> None:
        """Watch the dictionaries in which `module` keeps its children, parameters and buffers."""
        children = module_internals.children(module)
        if children:
            self._child_tables.append(children)
        else:
            self._empty_tables.append(children)

        for table in (module_internals.parameters(module), module_internals.buffers(module)):
            if table:
                self._tensor_tables.append(table)
                self._none_slots.add((table, key) for key in table if table[key] is None)
            else:
                self._empty_tables.append(table)

    def _read_shards(self) -> list[Tensor]:
        """Return the local shard of the tensor that each watched slot holds now."""
        shards = list(self._watched_slots.read())
        count = self._dtensor_count
        shards[:count] = map(dtensor.shard_of_dtensor, shards[:count])
        for position in self._wrapped_positions:
            shards[position] = dtensor.local(shards[position])
        return shards

    def _signature(self, shards: list[Tensor]) -> tuple[object, ...]:
        """Return a value that changes with a replaced, resized or cast shard, or a new slot."""
        addresses = list(map(Tensor.data_ptr, shards))
        # Count the values, because a plain tensor that shrinks in place keeps its address. A
        # DTensor cannot shrink in place.
        value_count = sum(map(Tensor.numel, shards[self._dtensor_count :]))
        # A cast gives new addresses. Only two casts in a row could bring the old addresses back,
        # and one dtype is compared for that case.
        first_dtype = shards[0].dtype if shards else None
        slot_count = sum(map(len, self._tensor_tables))
        return addresses, value_count, first_dtype, slot_count

    def shards(self) -> list[Tensor] | None:
        """Return the shards at the positions in `index`, or None if the model needs a new scan."""
        try:
            shards = self._read_shards()
            is_unchanged = (
                self._signature(shards) == self._expected_signature
                and self._child_tables == self._expected_child_tables
                and not any(self._empty_tables)
                and not any(map(_requires_grad, self._frozen_slots.read()))
                and all(map(_is_none, self._none_slots.read()))
            )
        except (AttributeError, KeyError, TypeError, RuntimeError):
            return None  # A slot is gone, or holds another kind of tensor.
        return shards if is_unchanged else None
