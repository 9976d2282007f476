"""Choosing the one rank that writes each chunk which several hold, and checking that they agree."""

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

Name = TypeVar("Name", bound=Hashable)


class Held(NamedTuple):
    tensor: Tensor
    chunks: Mapping[Chunk, Tensor]  # those that this rank offers
    compare: bool  # whether it matters that other ranks have the same values


class Claims(NamedTuple):
    """What a rank holds of one value: its chunks, each with a hash if ranks must be compared."""

    form: tuple[tuple[int, ...], torch.dtype] | None  # a tensor's shape and dtype
    chunks: dict[Chunk | None, int | None]  # the chunk None is a value that is no tensor


@dataclass
class Assignment(Generic[Name]):
    """Which rank writes or sends each chunk."""

    own: dict[Name, list[Chunk | None]]
    by_rank: list[dict[Name, list[Chunk | None]]]  # on rank 0; empty on the others
    differing: dict[Name, int]  # the first rank whose values differ, for each such name


def chosen_replica(name: str, tensor: Tensor) -> bool:
    """Whether this rank writes its shard. The replicas in a mesh take the tensors in turn."""
    index, count = layouts.replica(tensor)
    return index == zlib.crc32(name.encode()) % count


def claims(ranks: Ranks, held: Mapping[Name, Held]) -> dict[Name, Claims]:
    """Replicas within one mesh are torch's to keep equal. Others get a hash to be compared by."""
    found, to_hash = {}, []
    for name, (tensor, chunks, compare) in held.items():
        found[name] = Claims((tuple(tensor.shape), tensor.dtype), dict.fromkeys(chunks))
        may_be_on_other_meshes = layouts.mesh_size(tensor) < ranks.size
        if compare and may_be_on_other_meshes and not dtensor.is_quantized(tensor):
            to_hash += [(name, chunk, values) for chunk, values in chunks.items()]
    digests = comparing.fingerprints([values for _, _, values in to_hash])
    for (name, chunk, _), digest in zip(to_hash, digests, strict=True):
        found[name].chunks[chunk] = digest
    return found


def assign(ranks: Ranks, held: Mapping[Name, Claims], shares: bool = False) -> Assignment[Name]:
    """Collective. Give each chunk to the lowest rank that claims it. With `shares`, the ranks that
    are known to hold equal values take the chunks in turn."""
    forms: dict[Name, object] = {}
    # For each chunk: the first claimant's hash, and all the ranks that claim it.
    claimants: dict[tuple[Name, Chunk | None], tuple[int | None, list[int]]] = {}
    differing: dict[Name, int] = {}
    gathered = ranks.gather(held)
    for rank, claimed in enumerate(gathered):
        for name, (form, chunks) in claimed.items():
            if forms.setdefault(name, form) != form:
                differing.setdefault(name, rank)
                continue
            for chunk, digest in chunks.items():
                first_digest, holders = claimants.setdefault((name, chunk), (digest, []))
                holders.append(rank)
                if digest != first_digest:
                    differing.setdefault(name, rank)
    by_rank: list[dict[Name, list[Chunk | None]]] = [{} for _ in gathered]
    loads = [0] * len(gathered)
    for (name, chunk), (digest, holders) in claimants.items():
        rank = holders[0]
        if shares and chunk and digest is not None and name not in differing:
            rank = min(holders, key=loads.__getitem__)
            loads[rank] += chunk.numel
        by_rank[rank].setdefault(name, []).append(chunk)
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
