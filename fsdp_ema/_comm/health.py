"""`EMA.health()`: the distance of the average from the live weights, over all ranks."""

import math
from collections import Counter, defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.average.average import Average, Use
from .._core.model import swap
from .._core.torch import dtensor, foreach, layouts, tensors
from .._core.torch.tensors import widest, zip_segments
from .._core.update import batching
from .._core.update.batching import Batches, Scratch
from .agreement import scan_together
from .ranks import Ranks


def squared_distance(shadow_tensor: Tensor, live: Tensor, is_buffer: bool) -> Tensor:
    """Return the squared norms of the difference, of `live` and of `shadow_tensor`, in one tensor.

    Where a buffer has the same infinity in both, it is a mask, and is left out.
    """
    total = torch.zeros(3, dtype=torch.float64, device=live.device)
    for pair in zip_segments(shadow_tensor, live):
        ours, theirs = (segment.to(live.device).to(widest(live)) for segment in pair)
        if is_buffer:
            mask = ours.isinf() & (ours == theirs)
            ours, theirs = ours.masked_fill(mask, 0), theirs.masked_fill(mask, 0)
        norms = [torch.linalg.vector_norm(each) for each in (ours - theirs, theirs, ours)]
        total += torch.stack(norms).square()
    return total


def _batched_squared_distance(pairs: list[tuple[Tensor, Tensor]], is_buffer: bool) -> Tensor:
    """`squared_distance` over all `(shadow tensor, live tensor)` pairs, in a few large calls."""
    shadow_tensors, lives = zip(*pairs, strict=True)
    scratch, dtype = Scratch(lives[0].device), torch.result_type(shadow_tensors[0], lives[0])
    batches = Batches(lives, scratch.limit(dtype, 1))
    rows = scratch.take(dtype, 2, batches.largest)
    total = torch.zeros(3, dtype=torch.float64, device=scratch.device)
    for both in zip(batches.of(shadow_tensors), batches.of(lives), strict=True):
        for row, batch in zip(rows, both, strict=True):
            foreach.foreach_copy(batching.lay_out(row, batch), batch)
        shadow_tensor, live = rows[:, : sum(segment.numel() for segment in both[0])]
        total += squared_distance(shadow_tensor, live, is_buffer)
    return total


def health(ranks: Ranks, average: Average) -> dict[str, float]:
    """Collective."""
    scan = scan_together(ranks, average, "measure the average")
    tracked = [entry for entry in scan.entries if entry.name in average.tensors]
    entries = [entry for entry in tracked if layouts.is_held(entry.tensor)]
    holders: Counter[str] = Counter()
    for some, names in ranks.distinct([entry.name for entry in entries]):
        holders.update(dict.fromkeys(names, len(some)))

    def sums() -> list[float]:
        lives, shadow_tensors = swap.unswapped(scan), average.shards(scan, Use.READ)
        alike: dict[tuple[float, bool, object], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for entry in entries:
            live = dtensor.local(lives[entry.name]).detach()
            shadow_tensor = dtensor.local(shadow_tensors[entry.name]).detach()
            # Each shard counts once, however many ranks hold it.
            share = layouts.shard_count(entry.tensor) / holders[entry.name]
            kind = live.device, live.dtype, shadow_tensor.dtype
            alike[share, entry.is_buffer, kind].append((shadow_tensor, live))
        parts = [
            share * _batched_squared_distance(pairs, is_buffer)
            for (share, is_buffer, _), pairs in alike.items()
        ]
        return [sum(column) for column in zip([0.0] * 3, *tensors.read_all(parts), strict=True)]

    apart, size, own_size = ranks.reduce(
        ranks.together(sums, "measure the average"), dist.ReduceOp.SUM
    )
    distance = math.sqrt(apart / size) if size else math.inf if apart else 0.0
    return {"ema/distance": distance, "ema/finite": float(math.isfinite(own_size))}
