"""How a checkpoint stores values that differ between the ranks.

[Note: values that differ by rank]
A save compares each value that is no DTensor across the ranks that have it, and each outline too.
If they differ, the lowest rank's value is stored under the usual flat key, where `dcp.load` finds
it. Every rank but rank 0 also stores its own under `own_key`. At the world size of the save, a load
puts a rank's own values in place of the usual ones before it reads anything.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .tree import OUTLINES

KEY = OUTLINES + "__differing__"  # of the `ByRank` record, if any value differs


class ByRank(NamedTuple):
    """What differed between the ranks of a save. It is stored as a plain tuple.

    Format 2 has only the first two fields.
    """

    world_size: int
    values: Sequence[str] = ()  # at another world size, all ranks get rank 0's
    split_optimizers: Sequence[str] = ()  # they load only at this world size
    pipeline_values: Sequence[str] = ()  # each rank had other weights in them


def groups_key(rank: int, optimizer_key: str) -> str:
    """Return where a rank stores a hash of a split optimizer's classes and groups."""
    return f"{OUTLINES}__groups{rank}__.{optimizer_key}"


def own_key(rank: int, key: str) -> str:
    """Return where a rank stores its own value of the flat key `key`."""
    return f"{OUTLINES}__rank{rank}__.{key}"
