"""Noticing, at each update, that a model's tensors were replaced or unfrozen."""

from collections.abc import Sequence
from operator import attrgetter, getitem
from typing import Any

from torch import Tensor

from .._base import internals, sharding
from .scan import Entry, Scan

_requires_grad = attrgetter("requires_grad")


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
        self._wrapped = [at for at, slot in enumerate(slots) if sharding.is_wrapped(slot[0].tensor)]
        self._frozen = [[entry.slots[0][side] for entry in frozen] for side in (0, 1)]
        self._children = [table for m in scan.modules if (table := internals.children(m))]
        self._known_children = [dict(table) for table in self._children]
        self._parameters = [table for m in scan.modules if (table := internals.parameters(m))]
        self._known = self._signature(self._fetch())

    def _fetch(self) -> list[Tensor]:
        shards = list(map(getitem, self._tables, self._keys))
        shards[: self._sharded] = map(sharding.shard_of_dtensor, shards[: self._sharded])
        for at in self._wrapped:
            shards[at] = sharding.local(shards[at])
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
