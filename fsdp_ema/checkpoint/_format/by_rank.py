"""The keys and the record with which a checkpoint stores values that differ between the ranks.

[Note: values that differ by rank]
DCP assumes that a value which is no DTensor is the same on every rank, and stores it once. A save
of ours compares each such value across the ranks that have it, and each outline too (see
[Note: outlines]). If the ranks differ, the value's `Role`, in `_items/roles.py`, decides whether
the save refuses, stores the lowest rank's value alone, or stores every rank's value.

In the last case, the checkpoint has:
- the lowest rank's value under the usual flat key, where `dcp.load` finds it;
- the value of every rank but rank 0 under `key_for_rank(rank, flat key)`;
- one `ByRank` record under `KEY`, which lists what differed.

At the world size of the save, each rank of a load puts its stored values in place of the usual ones
before it reads anything else. `ByRank` says what happens at another world size.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .tree import OUTLINES

# The flat key of the `ByRank` record. A checkpoint has it only if some value differs by rank.
KEY = OUTLINES + "__differing__"


class ByRank(NamedTuple):
    """The record of what differed between the ranks of a save. It is stored as a plain tuple.

    In format 2, the record has only the first two fields.

    Attributes:
        world_size: The number of ranks of the save.
        values: The keys of plain values that differed. At another world size, every rank gets the
            value of rank 0, or else of the lowest rank that had one.
        split_optimizers: The keys of optimizers that load only at this world size. See
            [Note: split optimizers].
        pipeline_values: The keys of values in which the ranks had different weights, as pipeline
            stages do. At another world size, each rank loads the leaves that its value has now.
    """

    world_size: int
    values: Sequence[str] = ()
    split_optimizers: Sequence[str] = ()
    pipeline_values: Sequence[str] = ()


def groups_key(rank: int, optimizer_key: str) -> str:
    """Return the flat key under which a rank stores the hash of a split optimizer's groups."""
    return f"{OUTLINES}__groups{rank}__.{optimizer_key}"


def key_for_rank(rank: int, key: str) -> str:
    """Return the flat key under which `rank` stores its value of the flat key `key`."""
    return f"{OUTLINES}__rank{rank}__.{key}"
