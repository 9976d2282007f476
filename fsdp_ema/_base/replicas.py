"""Choosing the one rank that writes each chunk which several hold, and checking that they agree."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from ..errors import EMAError, listing
from . import sharding, tensors
from .collective import Ranks

Name = TypeVar("Name", bound=Hashable)


# A chunk's offsets and sizes, as a plain tuple, which is less to send. None stands for a value that
# is no tensor.
Box = tuple[tuple[int, ...], tuple[int, ...]] | None


class Claims(NamedTuple):
    """What a rank holds of one value: its chunks, each with a hash if ranks must be compared."""

    shape: tuple[int, ...] | None
    chunks: dict[Box, int | None]


@dataclass
class Assignment(Generic[Name]):
    """Which rank writes or sends each chunk."""

    own: dict[Name, list[Box]]
    by_rank: list[dict[Name, list[Box]]]  # on rank 0; empty on the others
    differing: dict[Name, int]  # the first rank whose values differ, for each such name


def claims(
    ranks: Ranks, tensor: Tensor, chunks: Iterable[tuple[sharding.Chunk, Tensor]], compare: bool
) -> Claims:
    """Replicas within one mesh are torch's to keep equal, so only the first is claimed."""
    may_be_on_other_meshes = sharding.mesh_size(tensor) < ranks.size
    needs_hash = compare and may_be_on_other_meshes and not sharding.is_encoded(tensor)
    claimed = Claims(tuple(tensor.shape), {})
    if sharding.is_first_replica(tensor):
        for chunk, values in chunks:
            digest = tensors.fingerprint(values) if needs_hash else None
            claimed.chunks[chunk.offsets, chunk.sizes] = digest
    return claimed


def assign(ranks: Ranks, held: Mapping[Name, Claims]) -> Assignment[Name]:
    """Collective. Give each chunk to the lowest rank that claims it."""
    shapes: dict[Name, tuple[int, ...] | None] = {}
    hashes: dict[tuple[Name, Box], int | None] = {}
    differing: dict[Name, int] = {}
    by_rank: list[dict[Name, list[Box]]] = []
    for rank, claimed in enumerate(ranks.gather(held)):
        granted: dict[Name, list[Box]] = {}
        for name, (shape, chunks) in claimed.items():
            if shapes.setdefault(name, shape) != shape:
                differing.setdefault(name, rank)
                continue
            for box, digest in chunks.items():
                if (name, box) not in hashes:
                    hashes[name, box] = digest
                    granted.setdefault(name, []).append(box)
                elif hashes[name, box] != digest:
                    differing.setdefault(name, rank)
        by_rank.append(granted)
    own, differing = ranks.scatter([(granted, differing) for granted in by_rank])
    return Assignment(own, by_rank, differing)


def refuse_differing(differing: Mapping[str, int]) -> None:
    if differing:
        raise EMAError(
            f"The ranks hold different values under one name: {listing(differing)} (first on rank "
            f"{min(differing.values())}). Only one rank's would be stored. Make experts and "
            "optimizer state DTensors over all the ranks that hold them, or give them their own "
            "names; keep replicas in step with DDP or fully_shard."
        )
