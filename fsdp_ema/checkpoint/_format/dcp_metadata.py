"""DCP's `.metadata` file. It is a pickle, which is read here without running any code."""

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

_MOST_CUT_DIMENSIONS = 8


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """With a thousand ranks the metadata has millions of objects, and none of them is garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_garbage_collection()
def parse_metadata(parts: Sequence[bytes], is_bounded: bool) -> metadata.Metadata:
    """Merge the metadata files in `parts`. There are several if each rank wrote its own."""
    merged = metadata.Metadata({}, {}, {})
    for data in parts:
        found = unpickle_metadata(data, is_bounded)
        if not isinstance(found, metadata.Metadata) or not isinstance(found.storage_data, dict):
            raise ValueError("it is not DCP's metadata")
        merged.planner_data.update(found.planner_data or {})
        merged.storage_data.update(found.storage_data)
        for key, item in found.state_dict_metadata.items():
            known = merged.state_dict_metadata.setdefault(key, item)
            if known is not item and isinstance(item, metadata.TensorStorageMetadata):
                assert isinstance(known, metadata.TensorStorageMetadata)
                known.chunks = known.chunks + [
                    chunk for chunk in item.chunks if chunk not in known.chunks
                ]
    return merged


def file_ends(described: metadata.Metadata) -> dict[str, int]:
    """How long each data file has to be. It refuses a tensor that has too few bytes to be real."""
    ends: dict[str, int] = {}
    stored_bytes: Counter[str] = Counter()
    for item, byte_range in described.storage_data.items():
        if min(byte_range.offset, byte_range.length) < 0:
            raise ValueError(f"{item.fqn} has a negative offset or length")
        file = byte_range.relative_path
        ends[file] = max(ends.get(file, 0), byte_range.offset + byte_range.length)
        stored_bytes[item.fqn] += byte_range.length
    for key, item in described.state_dict_metadata.items():
        if isinstance(item, metadata.TensorStorageMetadata):
            limits.check_tensor_size(key, math.prod(item.size), stored_bytes[key])
    return ends


def is_tiled(shape: tuple[int, ...], chunks: Sequence[Chunk]) -> bool:
    """Whether `chunks` have each value of a tensor exactly once.

    Give each corner of a box the sign of a term in inclusion and exclusion. Boxes tile another one
    exactly if their signed corners add up to its own, which takes linear time to check.
    """
    if any(len(each) != len(shape) or min(each, default=0) < 0 for b in chunks for each in b):
        return False
    cut = [dim for dim, size in enumerate(shape) if any(b.sizes[dim] != size for b in chunks)]
    if len(cut) > _MOST_CUT_DIMENSIONS:
        return False
    corners: Counter[tuple[int, ...]] = Counter()
    for chunk, sign in [(Chunk.whole(shape), -1), *((each, 1) for each in chunks)]:
        for at_end in product((0, 1), repeat=len(cut)) if chunk.numel else ():
            corner = list(chunk.offsets)
            for dim, is_end in zip(cut, at_end, strict=True):
                corner[dim] += is_end * chunk.sizes[dim]
            corners[tuple(corner)] += sign * (-1) ** sum(at_end)
    return not any(corners.values())
