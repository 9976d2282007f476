"""Choosing the one rank that writes each chunk which several hold, and checking that they agree.

[Note: who writes a chunk]
Several ranks can hold the same chunk in two ways.

Replicas within one mesh, as under HSDP, know of each other from the placements. They choose a
writer without communication, as in `is_chosen_replica`. Keeping them equal is torch's job.

Other ranks do not know of each other: each may have a plain tensor, as under DDP, or a DTensor on
a mesh of its own, under the same name. So each rank sends rank 0 a *claim* for each chunk that it
offers to write, with a hash of the values. In `assign`, rank 0 gives each chunk to one claimant,
and finds the names whose values differ between ranks.
"""

import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._base.messages import listing
from .._core.torch import comparing, dtensor, layouts
from .._core.torch.chunking import Chunk
from ..errors import EMAError
from .ranks import Ranks

# What identifies a value on all ranks: its key, or a number that stands for the key.
Name = TypeVar("Name", bound=Hashable)


class Held(NamedTuple):
    """A tensor of which this rank offers to write some chunks."""

    tensor: Tensor
    chunks: Mapping[Chunk, Tensor]  # each offered chunk, with its values
    compare: bool  # whether it matters that other ranks have the same values


class Claims(NamedTuple):
    """One rank's offer to write the chunks of one value, as it is sent to rank 0."""

    # A tensor's shape and dtype, or None for a value that is no tensor.
    form: tuple[tuple[int, ...], torch.dtype] | None
    # Each chunk with its hash, or with None if the ranks are not to be compared. A value that is
    # no tensor has the one chunk None.
    chunks: dict[Chunk | None, int | None]


@dataclass
class Assignment(Generic[Name]):
    """The result of `assign`: which rank writes or sends each chunk.

    Attributes:
        own: The chunks that this rank was given, by name.
        by_rank: On rank 0, the chunks of every rank. It is empty on the other ranks.
        differing: For each name whose values differ between ranks, the first rank that differs.
    """

    own: dict[Name, list[Chunk | None]]
    by_rank: list[dict[Name, list[Chunk | None]]]
    differing: dict[Name, int]


class _Claimants(NamedTuple):
    """The ranks that claim one chunk, lowest first, and the hash that the lowest gave."""

    digest: int | None
    ranks: list[int]


def is_chosen_replica(name: str, tensor: Tensor) -> bool:
    """Return whether this rank is the replica that writes its shard of the tensor `name`.

    A hash of the name decides, so that the replicas in a mesh share the tensors among them.
    """
    replica = layouts.replica(tensor)
    return replica.number == zlib.crc32(name.encode()) % replica.total


def claims(ranks: Ranks, held: Mapping[Name, Held]) -> dict[Name, Claims]:
    """Return this rank's claims for the `held` tensors. This does not communicate.

    A chunk gets a hash only if it is to be compared, is not quantized, and may also be held by a
    rank outside the tensor's mesh. See [Note: who writes a chunk].
    """
    claims_by_name = {}
    hashed_chunks = []
    values_to_hash = []
    for name, (tensor, chunks, compare) in held.items():
        form = (tuple(tensor.shape), tensor.dtype)
        claims_by_name[name] = Claims(form, dict.fromkeys(chunks))
        may_be_on_other_meshes = layouts.mesh_size(tensor) < ranks.size
        if compare and may_be_on_other_meshes and not dtensor.is_quantized(tensor):
            for chunk, values in chunks.items():
                hashed_chunks.append((name, chunk))
                values_to_hash.append(values)
    # Hash all chunks in one call, which waits only once for each device.
    digests = comparing.fingerprints(values_to_hash)
    for (name, chunk), digest in zip(hashed_chunks, digests, strict=True):
        claims_by_name[name].chunks[chunk] = digest
    return claims_by_name


class _ClaimTable(Generic[Name]):
    """The claims of all ranks, as rank 0 has gathered them, grouped by chunk.

    Attributes:
        differing: For each name, the first rank whose form or hash differs from a lower rank's.
    """

    def __init__(self, claims_by_rank: list[Mapping[Name, Claims]]) -> None:
        self.differing: dict[Name, int] = {}
        self._rank_count = len(claims_by_rank)
        self._first_forms: dict[Name, object] = {}
        self._claimants: dict[tuple[Name, Chunk | None], _Claimants] = {}
        for rank, claims_of_rank in enumerate(claims_by_rank):
            self._add(rank, claims_of_rank)

    def _add(self, rank: int, claims_of_rank: Mapping[Name, Claims]) -> None:
        """Enter one rank's claims, and compare them with the claims of the lower ranks."""
        for name, (form, chunks) in claims_of_rank.items():
            first_form = self._first_forms.setdefault(name, form)
            if form != first_form:
                self.differing.setdefault(name, rank)
                continue
            for chunk, digest in chunks.items():
                claimants = self._claimants.get((name, chunk))
                if claimants is None:
                    claimants = _Claimants(digest, [])
                    self._claimants[name, chunk] = claimants
                claimants.ranks.append(rank)
                if digest != claimants.digest:
                    self.differing.setdefault(name, rank)

    def chunks_by_rank(self, balanced: bool) -> list[dict[Name, list[Chunk | None]]]:
        """Return the chunks that each rank is to write. `assign` explains `balanced`."""
        by_rank: list[dict[Name, list[Chunk | None]]] = [{} for _ in range(self._rank_count)]
        shared_numel = [0] * self._rank_count  # the values that sharing has given to each rank
        for (name, chunk), claimants in self._claimants.items():
            are_known_equal = claimants.digest is not None and name not in self.differing
            if balanced and chunk is not None and are_known_equal:
                writer = min(claimants.ranks, key=shared_numel.__getitem__)
                shared_numel[writer] += chunk.numel
            else:
                writer = claimants.ranks[0]
            by_rank[writer].setdefault(name, []).append(chunk)
        return by_rank


def assign(
    ranks: Ranks, own_claims: Mapping[Name, Claims], balanced: bool = False
) -> Assignment[Name]:
    """Collective. Give each chunk to one of the ranks that claim it.

    A chunk goes to its lowest claimant. If `balanced`, the claimants of a tensor's chunk share the
    work if their hashes are equal: the chunk goes to the claimant that has got the least so far.
    """
    # Only rank 0 gathers any claims. On the other ranks, the table and `by_rank` are empty.
    table = _ClaimTable(ranks.gather(own_claims))
    by_rank = table.chunks_by_rank(balanced)
    replies = [(chunks_of_rank, table.differing) for chunks_of_rank in by_rank]
    chunks_of_this_rank, differing = ranks.scatter(replies)
    return Assignment(chunks_of_this_rank, by_rank, differing)


def refuse_differing(differing: Mapping[str, int]) -> None:
    """Raise if `assign` found any name whose values differ between ranks."""
    if differing:
        raise EMAError(
            f"The ranks hold different values under one name: {listing(differing)} (first on rank "
            f"{min(differing.values())}). Only one rank's would be stored. Make experts and "
            "optimizer state DTensors over all the ranks that hold them, or give them their own "
            "names; keep replicas in step with DDP or fully_shard."
        )
