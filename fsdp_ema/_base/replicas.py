"""Choosing the one rank that writes each chunk which several hold, and checking that they agree."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from torch import Tensor

from ..errors import EMAError, listing
from . import sharding, tensors
from .collective import Ranks

Name = TypeVar("Name", bound=Hashable)


class Claims(NamedTuple):
    """What a rank holds of one value: its chunks, each with a hash if ranks must be compared."""

    shape: tuple[int, ...] | None
    chunks: dict[tuple[tuple[int, ...], tuple[int, ...]] | None, int | None]


def claims(
    ranks: Ranks, tensor: Tensor, chunks: Iterable[tuple[sharding.Chunk, Tensor]], compare: bool
) -> Claims:
    """Replicas within one mesh are torch's to keep equal, so only the first is claimed."""
    compare = compare and sharding.mesh_size(tensor) < ranks.size
    compare = compare and not sharding.is_encoded(tensor)
    own = chunks if sharding.is_first_replica(tensor) else ()
    hashes = {(b.offsets, b.sizes): tensors.fingerprint(v) if compare else None for b, v in own}
    return Claims(tuple(tensor.shape), dict(hashes.items()))


def assign(
    ranks: Ranks, held: Mapping[Name, Claims]
) -> tuple[list[dict[Name, list]], dict[Name, list], dict[Name, int]]:
    """Collective. Give each chunk to the lowest rank that claims it.

    Returns every rank's chunks (on rank 0 only), this rank's, and for each name whose values
    differ, the first rank on which they do.
    """
    shapes: dict[Name, object] = {}
    hashes: dict[tuple[Name, object], int | None] = {}
    differing: dict[Name, int] = {}
    granted: list[dict[Name, list]] = []
    for rank, found in enumerate(ranks.gather(held)):
        granted.append({})
        for name, (shape, chunks) in found.items():
            if shapes.setdefault(name, shape) != shape:
                differing.setdefault(name, rank)
                continue
            for chunk, digest in chunks.items():
                if (name, chunk) not in hashes:
                    hashes[name, chunk] = digest
                    granted[rank].setdefault(name, []).append(chunk)
                elif hashes[name, chunk] != digest:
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
