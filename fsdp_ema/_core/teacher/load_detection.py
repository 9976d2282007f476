"""Noticing that weights were loaded into a teacher in place, as by `dcp.load` or through `.data`.

[Note: the teacher]
A teacher's parameters hold the average; a shadow beside them only adds precision. So weights that
anyone loads into the teacher become the average. We learn of a load in three ways:

- `load_state_dict` has a hook, which names the tensors to `Teacher`.
- A fill in place, as by `dcp.load`, raises a parameter's version counter. That does not depend on
  the values, so all ranks come to the same verdict.
- A write through `.data` raises no counter. It is looked for only until the first step, when we
  would otherwise overwrite it with the model's weights, by a fingerprint of what we last
  wrote.

A forward pass writes buffers, and is no load. So buffers are never stored in the teacher, and a
fill of them counts only together with a fill of parameters.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ..model.pairs import Pair
from ..model.scan import Entry, SlotId
from ..torch import comparing, dtensor
from .copy_plan import CopyPlan


class Fingerprint(NamedTuple):
    kind: object  # hashes of different kinds say nothing of each other
    digest: int


def fingerprint_parameters(entries: Iterable[Entry]) -> dict[SlotId, Fingerprint]:
    """Hash this rank's shard of each unquantized parameter among `entries`."""
    present = ((entry.slot_id, entry.present) for entry in entries if not entry.is_buffer)
    shards = {
        at: dtensor.local(t) for at, t in present if t is not None and not dtensor.is_quantized(t)
    }
    digests = comparing.fingerprints(list(shards.values()))
    return {
        slot_id: Fingerprint((shard.dtype, shard.device, shard.shape), digest)
        for (slot_id, shard), digest in zip(shards.items(), digests, strict=True)
    }


class LoadDetector:
    """Finds the teacher's tensors that were filled in place. See [Note: the teacher]."""

    def __init__(self) -> None:
        self._written: dict[SlotId, Fingerprint] = {}  # what we wrote, until the first step
        self._unwritten: set[SlotId] = set()  # checked during the present load of the model

    def remember(self, entries: Iterable[Entry]) -> None:
        """Note what we have just written into these tensors."""
        self._written |= fingerprint_parameters(entries)

    def remembers(self, entry: Entry) -> bool:
        return entry.slot_id in self._written

    def forget(self, entry: Entry) -> None:
        self._written.pop(entry.slot_id, None)

    def forget_all(self) -> None:
        self._written, self._unwritten = {}, set()

    def scope_before_writing(self, plan: CopyPlan, pairs: list[Pair]) -> list[Pair] | None:
        """Return the pairs to check for loads before we overwrite `pairs`. None is all.

        A load of the model comes module by module. To keep its cost linear, the whole teacher is
        checked for the first module only. A tensor that comes again marks the next load.
        """
        slot_ids = {pair.copy.slot_id for pair in pairs}
        is_same_load = slot_ids <= self._unwritten
        if not is_same_load:
            self._unwritten = {pair.copy.slot_id for pair in plan.pairs}
        self._unwritten -= slot_ids
        return pairs if is_same_load else None

    def find_loaded(
        self, plan: CopyPlan, by_fingerprint: bool, among: Iterable[Pair] | None
    ) -> list[Pair]:
        """Return the pairs that a fill has written. Only `by_fingerprint` makes the host wait."""
        filled = plan.filled(among)
        if by_fingerprint:
            others = set(plan.parameters if among is None else among).difference(filled)
            # If any parameter changed, treat the whole teacher as loaded. An unchanged one, such as
            # a zero bias, may have been loaded too.
            if self._any_changed(others):
                filled = plan.parameters
        if not filled:
            return []
        return [*filled, *(pair for pair in plan.pairs if pair.copy.is_buffer)]

    def _any_changed(self, pairs: Iterable[Pair]) -> bool:
        remembered = (pair.copy for pair in pairs if self.remembers(pair.copy))
        for slot_id, now in fingerprint_parameters(remembered).items():
            before = self._written[slot_id]
            if now.kind == before.kind and now != before:
                return True
        return False
