"""Choosing the one rank that writes each block which several hold, and checking that they agree."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from torch import Tensor

from ..errors import EMAError, listing
from . import sharding, tensors
from .collective import Ranks

Name = TypeVar("Name", bound=Hashable)


class Claims(NamedTuple):
    """What a rank holds of one value: its blocks, each with a hash if ranks must be compared."""

    shape: tuple[int, ...] | None
    blocks: dict[tuple[tuple[int, ...], tuple[int, ...]] | None, int | None]


def claims(
    ranks: Ranks, tensor: Tensor, blocks: Iterable[tuple[sharding.Block, Tensor]], compare: bool
) -> Claims:
    """Replicas within one mesh are torch's to keep equal, so only the first is claimed."""
    compare = compare and sharding.mesh_size(tensor) < ranks.size
    compare = compare and not sharding.is_encoded(tensor)
    own = blocks if sharding.is_first_replica(tensor) else ()
    hashes = {(b.offsets, b.sizes): tensors.fingerprint(v) if compare else None for b, v in own}
    return Claims(tuple(tensor.shape), dict(hashes.items()))


def assign(
    ranks: Ranks, held: Mapping[Name, Claims]
) -> tuple[list[dict[Name, list]], dict[Name, list], dict[Name, int]]:
    """Collective. Give each block to the lowest rank that claims it.

    Returns every rank's blocks (on rank 0 only), this rank's, and for each name whose values
    differ, the first rank on which they do.
    """
    shapes: dict[Name, object] = {}
    hashes: dict[tuple[Name, object], int | None] = {}
    differing: dict[Name, int] = {}
    granted: list[dict[Name, list]] = []
    for rank, found in enumerate(ranks.gather(held)):
        granted.append({})
        for name, (shape, blocks) in found.items():
            if shapes.setdefault(name, shape) != shape:
                differing.setdefault(name, rank)
                continue
            for block, digest in blocks.items():
                if (name, block) not in hashes:
                    hashes[name, block] = digest
                    granted[rank].setdefault(name, []).append(block)
                elif hashes[name, block] != digest:
                    differing.setdefault(name, rank)
    return granted, *ranks.scatter([(own, differing) for own in granted])


def refuse_differing(differing: Mapping[str, int]) -> None:
    if differing:
        raise EMAError(
            f"The ranks hold different values under one name: {listing(differing)} (first on rank "
            f"{min(differing.values())}). Only one rank's would be stored. Make experts and "
            "optimizer state DTensors over all the ranks that hold them, or give them their own "
            "names; keep replicas in step with DDP or fully_shard."
        )
