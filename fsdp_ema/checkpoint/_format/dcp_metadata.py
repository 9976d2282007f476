"""Parsing and checking DCP's `.metadata` file, a pickle that is read without running any code."""

import gc
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from torch.distributed.checkpoint import metadata

from ..._core.torch.chunking import Chunk
from ..._storage import limits
from .metadata_unpickler import unpickle_metadata

# `is_tiled` visits 2 ** n corners of each chunk of a tensor that is cut along n dimensions.
_MAX_CUT_DIMENSIONS = 8


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause Python's garbage collector while metadata is built or parsed.

    With a thousand ranks the metadata has millions of objects, and none of them is garbage.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_garbage_collection()
def parse_metadata(parts: Sequence[bytes], is_bounded: bool) -> metadata.Metadata:
    """Unpickle the metadata files in `parts`, and merge them.

    There are several files if each rank wrote its own. With `is_bounded`, the limits on an
    untrusted file hold.
    """
    merged = metadata.Metadata({}, {}, {})
    for data in parts:
        part = unpickle_metadata(data, is_bounded)
        if not isinstance(part, metadata.Metadata) or not isinstance(part.storage_data, dict):
            raise ValueError("it is not DCP's metadata")
        merged.planner_data.update(part.planner_data or {})
        merged.storage_data.update(part.storage_data)
        for key, stored in part.state_dict_metadata.items():
            first = merged.state_dict_metadata.setdefault(key, stored)
            if first is not stored and isinstance(stored, metadata.TensorStorageMetadata):
                # An earlier file has this tensor too. Each file lists its own rank's chunks.
                assert isinstance(first, metadata.TensorStorageMetadata)
                new_chunks = [chunk for chunk in stored.chunks if chunk not in first.chunks]
                first.chunks = first.chunks + new_chunks  # not `+=`: tensors may share a list
    return merged


def required_file_sizes(described: metadata.Metadata) -> dict[str, int]:
    """Return the size that each data file needs in order to hold all its pieces.

    Raises `ValueError` for a negative byte range, and for a tensor that claims more values than
    its stored bytes could hold.
    """
    ends: dict[str, int] = {}
    stored_bytes: Counter[str] = Counter()  # by flat key
    for index, byte_range in described.storage_data.items():
        if min(byte_range.offset, byte_range.length) < 0:
            raise ValueError(f"{index.fqn} has a negative offset or length")
        file = byte_range.relative_path
        ends[file] = max(ends.get(file, 0), byte_range.offset + byte_range.length)
        stored_bytes[index.fqn] += byte_range.length
    for key, stored in described.state_dict_metadata.items():
        if isinstance(stored, metadata.TensorStorageMetadata):
            limits.check_tensor_size(key, math.prod(stored.size), stored_bytes[key])
    return ends


def is_tiled(shape: tuple[int, ...], chunks: Sequence[Chunk]) -> bool:
    """Return whether `chunks` cover each value of a tensor of this shape exactly once.

    Comparing all pairs of chunks would take quadratic time. Counting corners takes linear time. In
    one dimension, a chunk counts +1 where it starts and -1 where it ends, so neighbours cancel
    where they meet. The chunks tile the tensor exactly if what remains is +1 at the tensor's start
    and -1 at its end. In more dimensions, a corner's sign is the product of these signs, as in
    inclusion and exclusion.

    The result is False for a tensor that is cut along more than `_MAX_CUT_DIMENSIONS` dimensions.
    """
    if not all(_is_well_formed(chunk, len(shape)) for chunk in chunks):
        return False
    cut_dims = []
    for dim, size in enumerate(shape):
        if any(chunk.sizes[dim] != size for chunk in chunks):
            cut_dims.append(dim)
    if len(cut_dims) > _MAX_CUT_DIMENSIONS:
        return False

    # Subtract the whole tensor's corners and add the chunks' corners. Every count must end as 0.
    counts: Counter[tuple[int, ...]] = Counter()
    _count_corners(counts, Chunk.whole(shape), cut_dims, weight=-1)
    for chunk in chunks:
        _count_corners(counts, chunk, cut_dims, weight=1)
    return not any(counts.values())


def _is_well_formed(chunk: Chunk, ndim: int) -> bool:
    """Return whether a chunk has `ndim` offsets and `ndim` sizes, of which none is negative."""
    for numbers in (chunk.offsets, chunk.sizes):
        if len(numbers) != ndim or min(numbers, default=0) < 0:
            return False
    return True


def _count_corners(
    counts: Counter[tuple[int, ...]], chunk: Chunk, cut_dims: Sequence[int], weight: int
) -> None:
    """Add `weight` times the sign of each corner of `chunk` to `counts`. See `is_tiled`."""
    if not chunk.numel:
        return
    # In each dimension that is cut, a corner lies at the chunk's start (0) or at its end (1).
    for at_end in product((0, 1), repeat=len(cut_dims)):
        corner = list(chunk.offsets)
        for dim, is_end in zip(cut_dims, at_end, strict=True):
            corner[dim] += is_end * chunk.sizes[dim]
        sign = (-1) ** sum(at_end)
        counts[tuple(corner)] += weight * sign
