"""Working out which chunks of a whole tensor a rank holds, and getting their values.

[Note: from placements to chunks]
- A *chunk* is a box within a whole tensor.
- A *cut* is what one dimension of the mesh does to the dimension of the tensor that it shards.
- A *span* is a run of consecutive indices along one dimension of the tensor.

A rank begins with every index of a dimension, and each cut in turn leaves it fewer. `Shard` divides
the remaining indices among the ranks as `torch.chunk` does, so the last ranks may get fewer or
none. `_StridedShard` first divides them into `split_factor` groups, and then divides each group
among the ranks. That can leave a rank several spans, which lie one after another in its shard. We
call such a shard *interleaved*.

Each way of taking one span from every dimension is one chunk.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...errors import EMAError
from .dtensor import empty_like, local
from .layouts import (
    checkpointable_attributes,
    layout,
    mesh_dimensions,
    require_known_sharding,
    shard_position,
)

# Before torch 2.10, DTensor itself divides a `_StridedShard` into all of its spans at once. If the
# tensor does not divide evenly, that is not where FSDP2 and tensor parallelism put the values.
_DTENSOR_MISPLACES_UNEVEN_STRIDES = torch.__version__ < "2.10"


class Chunk(NamedTuple):
    """A box within a whole tensor: its first index and its size in each dimension."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Chunk":
        """Return the chunk that covers all of a tensor of this shape."""
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return prod(self.sizes)

    def overlap(self, other: "Chunk") -> "Chunk | None":
        """Return the box that the two chunks have in common, or None if it is empty."""
        offsets = []
        sizes = []
        dimensions = zip(self.offsets, self.sizes, other.offsets, other.sizes, strict=True)
        for offset, size, other_offset, other_size in dimensions:
            start = max(offset, other_offset)
            end = min(offset + size, other_offset + other_size)
            if end <= start:
                return None
            offsets.append(start)
            sizes.append(end - start)
        return Chunk(tuple(offsets), tuple(sizes))

    def view_in(self, values: Tensor, outer: "Chunk") -> Tensor:
        """Return a view of this chunk's values. `values` holds `outer`, a chunk around this one."""
        dimensions = zip(self.offsets, self.sizes, outer.offsets, outer.sizes, strict=True)
        for dim, (offset, size, outer_offset, outer_size) in enumerate(dimensions):
            if size != outer_size:
                values = values.narrow(dim, offset - outer_offset, size)
        return values


class _Cut(NamedTuple):
    """The way that one dimension of the mesh shards a tensor."""

    dim: int  # the tensor's dimension
    split_factor: int  # of a `_StridedShard`; 1 for a `Shard`
    rank_count: int  # the size of the mesh's dimension
    coordinate: int  # this rank's index along the mesh's dimension


class _LocatedChunk(NamedTuple):
    """One box of values, with its offsets in the whole tensor and in this rank's shard."""

    in_whole: Chunk
    in_shard: Chunk


class _ShardGeometry(NamedTuple):
    """The shape that this rank's shard must have, and the chunks that make it up."""

    shard_shape: tuple[int, ...]
    chunks: list[_LocatedChunk]


def _part_of(positions: range, count: int, index: int) -> range:
    """Return the `index`-th of `count` parts of `positions`, divided as by `torch.chunk`."""
    part_size = -(-len(positions) // count)  # rounded up
    return positions[part_size * index : part_size * (index + 1)]


def _slice_spans(spans: list[range], positions: range) -> list[range]:
    """Return the indices that stand at `positions` when `spans` are laid end to end."""
    sliced = []
    span_position = 0
    for span in spans:
        start = max(positions.start - span_position, 0)
        stop = max(positions.stop - span_position, 0)
        part = span[start:stop]
        if part:
            sliced.append(part)
        span_position += len(span)
    return sliced


def _total_length(spans: list[range]) -> int:
    return sum(map(len, spans))


def _in_order_of_cutting(cuts: list[_Cut]) -> list[_Cut]:
    """Return the cuts of one dimension of a tensor, in the order in which they were made.

    FSDP shards what tensor parallel has already sharded, but its dimension comes first in the mesh.
    Its split factor is then the number of shards that the other cuts make, and only records that
    order. With 2 ranks of tensor parallel, `(_StridedShard(0, split_factor=2), Shard(0))` means a
    plain cut by the second mesh dimension, and then a plain cut by the first.
    """
    while cuts:
        first, *others = cuts
        shards_of_others = prod(cut.rank_count for cut in others)
        came_last = first.split_factor > 1 and first.split_factor == shards_of_others
        if not came_last:
            break
        cuts = [*others, first._replace(split_factor=1)]
    return cuts


def _held_spans(length: int, cuts: list[_Cut]) -> list[range]:
    """Return the indices that `cuts` leave this rank, of a dimension with `length` indices."""
    spans = [range(length)]
    for cut in _in_order_of_cutting(cuts):
        positions = range(_total_length(spans))
        kept = []
        for group_index in range(cut.split_factor):
            group = _part_of(positions, cut.split_factor, group_index)
            part_of_group = _part_of(group, cut.rank_count, cut.coordinate)
            kept += _slice_spans(spans, part_of_group)
        spans = kept
    return spans


@lru_cache(maxsize=4096)
def _shard_geometry(shape: tuple[int, ...], cuts: tuple[_Cut, ...]) -> _ShardGeometry:
    """Return the shard that `cuts` leave of a tensor. See [Note: from placements to chunks]."""
    spans_by_dim = []
    for dim, length in enumerate(shape):
        cuts_of_dim = [cut for cut in cuts if cut.dim == dim]
        spans_by_dim.append(_held_spans(length, cuts_of_dim))

    located = []
    span_choices = [range(len(spans)) for spans in spans_by_dim]
    for span_indices in product(*span_choices):
        offsets_in_whole = []
        offsets_in_shard = []
        sizes = []
        for spans, index in zip(spans_by_dim, span_indices, strict=True):
            offsets_in_whole.append(spans[index].start)
            offsets_in_shard.append(_total_length(spans[:index]))
            sizes.append(len(spans[index]))
        in_whole = Chunk(tuple(offsets_in_whole), tuple(sizes))
        in_shard = Chunk(tuple(offsets_in_shard), in_whole.sizes)
        located.append(_LocatedChunk(in_whole, in_shard))

    shard_shape = tuple(_total_length(spans) for spans in spans_by_dim)
    return _ShardGeometry(shard_shape, located)


def _cuts_of(name: str, tensor: DTensor) -> tuple[_Cut, ...]:
    """Return a cut for each placement that shards. Raise if one neither shards nor replicates."""
    cuts = []
    for placement, rank_count, coordinate in mesh_dimensions(tensor):
        if hasattr(placement, "dim"):
            split_factor = int(getattr(placement, "split_factor", 1))
            cuts.append(_Cut(placement.dim, split_factor, rank_count, coordinate))
        elif not placement.is_replicate():
            raise EMAError(f"{name} has {layout(tensor)}. Redistribute it to Shard or Replicate.")
    return tuple(cuts)


def may_be_gathered_wrongly(tensor: DTensor) -> bool:
    """Return whether this torch's `full_tensor()` may put the tensor's values in a wrong order."""
    if not _DTENSOR_MISPLACES_UNEVEN_STRIDES:
        return False
    return any(hasattr(placement, "split_factor") for placement in tensor.placements)


def _refuse_uneven_interleaving(name: str, tensor: DTensor, cuts: tuple[_Cut, ...]) -> None:
    """Raise for an uneven interleaved shard, whose values an older torch may place in two ways."""
    for dim, length in enumerate(tensor.shape):
        ordered_cuts = _in_order_of_cutting([cut for cut in cuts if cut.dim == dim])
        parts = 1
        for cut in ordered_cuts:
            parts *= cut.rank_count * cut.split_factor
            if cut.split_factor > 1 and length % parts:
                raise EMAError(
                    f"{name} has {layout(tensor)}, and does not divide evenly. torch "
                    f"{torch.__version__} has no single order for such shards. Use torch 2.10 or "
                    f"later, or a size that divides by {parts}."
                )


def chunks(name: str, tensor: Tensor) -> list[tuple[Chunk, Tensor]]:
    """Return each chunk of the whole tensor that this rank holds, with a view of its values.

    Most shards are one chunk. An empty shard has none, and an interleaved shard has several. A
    plain tensor, or a tensor with a 0 in its shape, is one whole chunk. `name` is for errors.
    """
    require_known_sharding(name, tensor)
    shard = local(tensor).detach()
    shape = tuple(tensor.shape)
    if not isinstance(tensor, DTensor) or 0 in shape:
        return [(Chunk.whole(shape), shard)]

    cuts = _cuts_of(name, tensor)
    if may_be_gathered_wrongly(tensor):
        _refuse_uneven_interleaving(name, tensor, cuts)
    expected_shape, located = _shard_geometry(shape, cuts)
    if expected_shape != shard.shape:
        both_are_empty = 0 in expected_shape and shard.numel() == 0
        if not both_are_empty:
            raise EMAError(
                f"{name} has {layout(tensor)}, which gives this rank {expected_shape}, but its "
                f"shard is {tuple(shard.shape)}. Cut uneven shards as torch.chunk does."
            )
    all_of_shard = Chunk.whole(expected_shape)
    return [(in_whole, in_shard.view_in(shard, all_of_shard)) for in_whole, in_shard in located]


def shard_of(name: str, given: Tensor, like: Tensor) -> Tensor:
    """Return the values of `given` that correspond to this rank's shard of `like`.

    `given` must be whole, or sharded as `like` is. The result may be a view of `given`. `name` is
    for errors.
    """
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
    is_whole = values.shape == given.shape
    if is_whole:
        return _cut_shard_from_whole(name, values, like)
    _require_same_shard(name, given, like)
    return values


def _require_same_shard(name: str, given: Tensor, like: Tensor) -> None:
    """Raise unless the two tensors hold the same shard of the same layout."""
    if layout(given) != layout(like):
        raise EMAError(
            f"{name} is given with {layout(given)}, but the model's has {layout(like)}. "
            "Pass whole tensors, or go through fsdp_ema.checkpoint, which reshards."
        )
    if shard_position(given) != shard_position(like):
        raise EMAError(
            f"{name} is given as another rank's shard: one rank pickled a sharded state. "
            'Save through fsdp_ema.checkpoint, or use mode="full" with torch.save.'
        )


def _cut_shard_from_whole(name: str, whole: Tensor, like: Tensor) -> Tensor:
    """Return this rank's shard of `whole`, sharded as `like`: a view if it is one chunk."""
    whole_chunk = Chunk.whole(like.shape)
    held = chunks(name, like)
    if len(held) == 1:
        chunk, _ = held[0]
        return chunk.view_in(whole, whole_chunk)
    joined = empty_like(like, whole.dtype, whole.device)
    for chunk, into in chunks(name, joined):
        into.copy_(chunk.view_in(whole, whole_chunk))
    return local(joined)
