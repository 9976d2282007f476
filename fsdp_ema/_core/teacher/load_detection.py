"""Noticing that weights were loaded into a teacher in place, as by `dcp.load` or through `.data`.

[Note: the teacher]
The *teacher* is the module that was given as `target=`. A *load* is any write of weights into the
teacher that is not ours. A *fill* is a load that writes the tensors in place, with no
`load_state_dict`. A *fingerprint* is a hash of a tensor's values.

A teacher's parameters hold the average. A separate shadow only adds precision. So weights that
anyone loads into the teacher become the average. We learn of a load in three ways:

- `load_state_dict` calls a hook, which reports the loaded tensors. See `LoadHooks`.
- A fill such as that of `dcp.load` raises a parameter's version counter. The counter does not
  depend on the values, so all ranks come to the same verdict.
- A write through `.data` raises no counter. We find it by comparing the parameter with a
  fingerprint of what we last wrote. We look for such a write only until the first step, because in
  that time we would otherwise overwrite it with the model's weights.

A forward pass writes buffers, and that is not a load. So the average of a buffer is never stored in
the teacher, and a fill of buffers counts only together with a fill of parameters.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..model.pairs import Pair
from ..model.scan import Entry, SlotId
from ..torch import comparing, dtensor
from .copy_plan import CopyPlan


class Fingerprint(NamedTuple):
    """A hash of the values of one shard."""

    # The shard's dtype, device and shape. Two digests can be compared only if these are equal.
    metadata: tuple[object, ...]
    digest: int


def fingerprint_parameters(entries: Iterable[Entry]) -> dict[SlotId, Fingerprint]:
    """Hash this rank's shard of each unquantized parameter among `entries` that has values."""
    shards: dict[SlotId, Tensor] = {}
    for entry in entries:
        if entry.is_buffer:
            continue
        tensor = entry.tensor_or_none
        if tensor is not None and not dtensor.is_quantized(tensor):
            shards[entry.slot_id] = dtensor.local(tensor)

    digests = comparing.fingerprints(list(shards.values()))
    fingerprints = {}
    for (slot_id, shard), digest in zip(shards.items(), digests, strict=True):
        fingerprints[slot_id] = Fingerprint((shard.dtype, shard.device, shard.shape), digest)
    return fingerprints


class LoadDetector:
    """Finds the teacher's tensors that were filled in place. See [Note: the teacher]."""

    def __init__(self) -> None:
        # Until the first step: the fingerprint of what we last wrote into each teacher parameter.
        self._fingerprints: dict[SlotId, Fingerprint] = {}
        # The teacher's tensors that were checked during the present load of the model, and that
        # this load has not reached yet.
        self._checked_not_written: set[SlotId] = set()

    def remember(self, entries: Iterable[Entry]) -> None:
        """Take fingerprints of these tensors of the teacher, which we have just written."""
        self._fingerprints |= fingerprint_parameters(entries)

    def remembers(self, entry: Entry) -> bool:
        """Return whether there is a fingerprint of this tensor of the teacher."""
        return entry.slot_id in self._fingerprints

    def forget(self, entry: Entry) -> None:
        self._fingerprints.pop(entry.slot_id, None)

    def forget_all(self) -> None:
        self._fingerprints = {}
        self._checked_not_written = set()

    def scope_before_writing(self, plan: CopyPlan, pairs: list[Pair]) -> list[Pair] | None:
        """Return the pairs to check for loads before we overwrite `pairs`. None means all pairs.

        A load of the model is reported module by module, and we copy each module into the teacher.
        To keep the cost linear, the whole teacher is checked for the first module only. For each
        later module, only its own `pairs` are checked. A tensor that comes up a second time marks
        the beginning of the next load.
        """
        slot_ids = {pair.copy.slot_id for pair in pairs}
        continues_load = slot_ids <= self._checked_not_written
        if continues_load:
            self._checked_not_written -= slot_ids
            return pairs

        all_slot_ids = {pair.copy.slot_id for pair in plan.pairs}
        self._checked_not_written = all_slot_ids - slot_ids
        return None

    def find_loaded(
        self, plan: CopyPlan, by_fingerprint: bool, among: Sequence[Pair] | None
    ) -> list[Pair]:
        """Return the pairs whose teacher tensors a fill has written.

        If any parameter was filled, all of the teacher's buffers are returned too.

        Args:
            plan: The teacher's plan, which has the version counters.
            by_fingerprint: Whether to compare fingerprints as well as version counters. Only the
                fingerprints make the host wait for the device.
            among: The pairs to check. None means all pairs.
        """
        filled = plan.filled_parameters(among)
        if by_fingerprint:
            checked = plan.parameter_pairs if among is None else among
            with_same_version = set(checked).difference(filled)
            # If any parameter changed, treat the whole teacher as loaded. An unchanged one, such as
            # a zero bias, may have been loaded too.
            if self._any_fingerprint_changed(with_same_version):
                filled = plan.parameter_pairs
        if not filled:
            return []
        buffer_pairs = [pair for pair in plan.pairs if pair.copy.is_buffer]
        return filled + buffer_pairs

    def _any_fingerprint_changed(self, pairs: Iterable[Pair]) -> bool:
        """Return whether any of these teacher tensors differs from what we last wrote into it."""
        remembered = (pair.copy for pair in pairs if self.remembers(pair.copy))
        for slot_id, now in fingerprint_parameters(remembered).items():
            before = self._fingerprints[slot_id]
            if now.metadata == before.metadata and now.digest != before.digest:
                return True
        return False
