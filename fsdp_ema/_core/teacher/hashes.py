"""Hashes of a teacher's parameters, by which a write through `.data` is noticed as a load."""

from collections.abc import Iterable
from typing import NamedTuple

from ..model.scan import Entry, SlotId
from ..torch import comparing, dtensor


class ShardHash(NamedTuple):
    kind: object  # hashes of different kinds say nothing of each other
    digest: int


def hash_parameters(entries: Iterable[Entry]) -> dict[SlotId, ShardHash]:
    """Hash this rank's shard of each unquantized parameter among `entries`."""
    present = ((entry.slot_id, entry.present) for entry in entries if not entry.is_buffer)
    shards = {
        at: dtensor.local(t) for at, t in present if t is not None and not dtensor.is_quantized(t)
    }
    digests = comparing.fingerprints(list(shards.values()))
    return {
        slot_id: ShardHash((shard.dtype, shard.device, shard.shape), digest)
        for (slot_id, shard), digest in zip(shards.items(), digests, strict=True)
    }
