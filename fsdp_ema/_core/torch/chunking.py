"""Which chunks of a whole tensor a rank holds, and cutting them out, also for uneven shards."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from ...errors import EMAError
from .dtensor import empty_like, local
from .layouts import (
    checkpointable_attributes,
    layout,
    mesh_dimensions,
    position,
    require_known_sharding,
)


class Chunk(NamedTuple):
    """A box within a whole tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Chunk":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    def overlap(self, other: "Chunk") -> "Chunk | None":
        offsets, sizes = [], []
        for a, m, b, n in zip(*self, *other, strict=True):
            start, end = max(a, b), min(a + m, b + n)
            if end <= start:
                return None
            offsets.append(start)
            sizes.append(end - start)
        return Chunk(tuple(offsets), tuple(sizes))

    def cut(self, values: Tensor, outer: "Chunk") -> Tensor:
        """This chunk's view of `values`, which are those of the chunk `outer` around it."""
        for dim, (at, size, start, full) in enumerate(zip(*self, *outer, strict=True)):
            if size != full:
                values = values.narrow(dim, at - start, size)
        return values


def _chunk_bounds(length: int, count: int, index: int) -> tuple[int, int]:
    """Where `torch.chunk` starts and ends its `index`-th part."""
    size = -(-length // count)
    return min(size * index, length), min(size * (index + 1), length)


def _pick(spans: list[range], start: int, end: int) -> list[range]:
    """Positions `start` to `end` of the indices in `spans`."""
    picked = []
    for span in spans:
        picked += [part] if (part := span[max(start, 0) : max(end, 0)]) else []
        start, end = start - len(span), end - len(span)
    return picked


def _spans(length: int, cuts: list[tuple[int, int, int]]) -> list[range]:
    """The indices that this rank holds of one dimension, after each (stride, ranks, index) cut."""
    if cuts and cuts[0][0] > 1 and cuts[0][0] == prod(count for _, count, _ in cuts[1:]):
        # FSDP over tensor parallel: the stride only says that FSDP's cut came last.
        cuts = [*cuts[1:], (1, *cuts[0][1:])]
        return _spans(length, cuts)
    spans = [range(length)]
    for stride, count, index in cuts:
        groups = (_chunk_bounds(sum(map(len, spans)), stride, group) for group in range(stride))
        own = [(start, _chunk_bounds(end - start, count, index)) for start, end in groups]
        spans = [span for at, (start, end) in own for span in _pick(spans, at + start, at + end)]
    return spans


@lru_cache(maxsize=4096)
def _geometry(
    shape: tuple[int, ...], cuts: tuple[tuple[int, int, int, int], ...]
) -> tuple[Chunk, list[tuple[Chunk, Chunk]]]:
    """The shard that these (dimension, stride, ranks, index) cuts leave, and its boxes.

    Each box is given twice: within the whole tensor, and within the shard.
    """
    spans = [_spans(n, [cut[1:] for cut in cuts if cut[0] == dim]) for dim, n in enumerate(shape)]
    found = []
    for picks in product(*map(enumerate, spans)):
        sizes = tuple(len(span) for _, span in picks)
        inside = tuple(sum(map(len, own[:n])) for own, (n, _) in zip(spans, picks, strict=True))
        found.append((Chunk(tuple(span.start for _, span in picks), sizes), Chunk(inside, sizes)))
    return Chunk.whole([sum(map(len, own)) for own in spans]), found


def chunks(name: str, tensor: Tensor) -> list[tuple[Chunk, Tensor]]:
    """Each box of the whole tensor that this rank holds, with a view of its values.

    That is one box, or none for an empty shard, or several for interleaved shards.
    """
    require_known_sharding(name, tensor)
    shard, shape = local(tensor).detach(), tuple(tensor.shape)
    if not isinstance(tensor, DTensor) or 0 in shape:
        return [(Chunk.whole(shape), shard)]
    cuts = []
    for placement, count, index in mesh_dimensions(tensor):
        if hasattr(placement, "dim"):
            cuts.append((placement.dim, int(getattr(placement, "split_factor", 1)), count, index))
        elif not placement.is_replicate():
            raise EMAError(f"{name} has {layout(tensor)}. Redistribute it to Shard or Replicate.")
    expected, found = _geometry(shape, tuple(cuts))
    if expected.sizes != shard.shape and (expected.numel or shard.numel()):
        raise EMAError(
            f"{name} has {layout(tensor)}, which gives this rank {expected.sizes}, but its shard "
            f"is {tuple(shard.shape)}. Cut uneven shards as torch.chunk does."
        )
    return [(chunk, inside.cut(shard, expected)) for chunk, inside in found]


def shard_of(name: str, given: Tensor, like: Tensor) -> Tensor:
    """The part of `given`, whole or sharded alike, that matches this rank's part of `like`."""
    if checkpointable_attributes(given) and layout(given) == layout(like):
        return local(given).detach()
    require_known_sharding(name, given)
    require_known_sharding(name, like)
    if given.shape != like.shape:
        raise EMAError(
            f"{name} has shape {tuple(given.shape)} in the given weights, but "
            f"{tuple(like.shape)} in the model. Load weights of the same model."
        )
    values = local(given).detach()
    if values.shape != given.shape:
        if layout(given) != layout(like):
            raise EMAError(
                f"{name} is given with {layout(given)}, but the model's has {layout(like)}. "
                "Pass whole tensors, or go through fsdp_ema.checkpoint, which reshards."
            )
        if position(given) != position(like):
            raise EMAError(
                f"{name} is given as another rank's shard: one rank pickled a sharded state. "
                'Save through fsdp_ema.checkpoint, or use mode="full" with torch.save.'
            )
        return values
    everything, own = Chunk.whole(like.shape), chunks(name, like)
    if len(own) == 1:
        return own[0][0].cut(values, everything)
    joined = empty_like(like, values.dtype, values.device)
    for chunk, into in chunks(name, joined):
        into.copy_(chunk.cut(values, everything))
    return local(joined)
