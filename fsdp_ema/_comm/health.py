"""`EMA.health()`: the distance of the average from the live weights, over all ranks.

Each rank adds up three squared norms of its shards: of `average - live`, of the live weights, and
of the average. They travel together, in that order, and one all-reduce sums them over the ranks.
"""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.average.average import Average, Use
from .._core.model import swap
from .._core.model.scan import Entry, Scan
from .._core.torch import dtensor, foreach, layouts, tensors
from .._core.torch.tensors import widest_dtype, zip_segments
from .._core.update import batching
from .._core.update.batching import Batches, Scratch
from .agreement import scan_together
from .ranks import Ranks

_DOING = "measure the average"


class _BatchKey(NamedTuple):
    """The properties that tensors must share to be measured in one batch."""

    share: float  # the factor on this rank's squared norms; below 1 where it has replicas
    is_buffer: bool
    device: torch.device
    live_dtype: torch.dtype
    shadow_dtype: torch.dtype


def squared_distance(shadow_tensor: Tensor, live: Tensor, is_buffer: bool) -> Tensor:
    """Return the squared norms of the difference, of `live` and of `shadow_tensor`, in one tensor.

    Where a buffer has the same infinity in both tensors, that value is a mask, and is left out.
    """
    total = torch.zeros(3, dtype=torch.float64, device=live.device)
    for shadow_segment, live_segment in zip_segments(shadow_tensor, live):
        wide_shadow = shadow_segment.to(live.device).to(widest_dtype(live))
        wide_live = live_segment.to(widest_dtype(live))
        if is_buffer:
            is_mask = wide_shadow.isinf() & (wide_shadow == wide_live)
            wide_shadow = wide_shadow.masked_fill(is_mask, 0)
            wide_live = wide_live.masked_fill(is_mask, 0)
        norms = [
            torch.linalg.vector_norm(wide_shadow - wide_live),
            torch.linalg.vector_norm(wide_live),
            torch.linalg.vector_norm(wide_shadow),
        ]
        total += torch.stack(norms).square()
    return total


def _batched_squared_distance(pairs: list[tuple[Tensor, Tensor]], is_buffer: bool) -> Tensor:
    """Return the sum of `squared_distance` over `(shadow tensor, live tensor)` pairs.

    The tensors are copied batch by batch into two flat rows, so that a few large calls do the work.
    """
    shadow_tensors, live_tensors = zip(*pairs, strict=True)
    scratch = Scratch(live_tensors[0].device)
    dtype = torch.result_type(shadow_tensors[0], live_tensors[0])
    batches = Batches(live_tensors, scratch.limit(dtype, rows=1))
    shadow_row, live_row = scratch.take(dtype, rows=2, size=batches.largest)

    total = torch.zeros(3, dtype=torch.float64, device=scratch.device)
    shadow_batches = batches.of(shadow_tensors)
    live_batches = batches.of(live_tensors)
    for shadow_batch, live_batch in zip(shadow_batches, live_batches, strict=True):
        foreach.foreach_copy(batching.lay_out(shadow_row, shadow_batch), shadow_batch)
        foreach.foreach_copy(batching.lay_out(live_row, live_batch), live_batch)
        size = sum(segment.numel() for segment in shadow_batch)
        total += squared_distance(shadow_row[:size], live_row[:size], is_buffer)
    return total


def _count_holders(ranks: Ranks, entries: list[Entry]) -> Counter[str]:
    """Collective. Return, for each name, the number of ranks that have it among their `entries`."""
    holder_counts: Counter[str] = Counter()
    for holders, names in ranks.distinct([entry.name for entry in entries]):
        holder_counts.update(dict.fromkeys(names, len(holders)))
    return holder_counts


def _local_squared_norms(
    average: Average, scan: Scan, entries: list[Entry], holder_counts: Counter[str]
) -> list[float]:
    """Return this rank's share of the three squared norms, over `entries`."""
    live_tensors = swap.live_tensors_by_name(scan)
    shadow_tensors = average.shards(scan, Use.READ)
    pairs_by_key: dict[_BatchKey, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for entry in entries:
        live = dtensor.local(live_tensors[entry.name]).detach()
        shadow_tensor = dtensor.local(shadow_tensors[entry.name]).detach()
        # Each shard must count once in the sum over ranks. With 2 shards on 8 ranks, say, each
        # shard has 4 replicas, and each replica adds a quarter.
        share = layouts.shard_count(entry.tensor) / holder_counts[entry.name]
        key = _BatchKey(share, entry.is_buffer, live.device, live.dtype, shadow_tensor.dtype)
        pairs_by_key[key].append((shadow_tensor, live))

    partial_sums = []
    for key, pairs in pairs_by_key.items():
        partial_sums.append(key.share * _batched_squared_distance(pairs, key.is_buffer))
    # The row of zeros gives three sums on a rank that has no entries, too.
    rows = [[0.0] * 3, *tensors.read_all(partial_sums)]
    return [sum(column) for column in zip(*rows, strict=True)]


def health(ranks: Ranks, average: Average) -> dict[str, float]:
    """Collective. Return the result of `EMA.health()`, which is the same on every rank."""
    scan = scan_together(ranks, average, _DOING)
    tracked = [entry for entry in scan.entries if entry.name in average.tensors]
    held = [entry for entry in tracked if layouts.is_held(entry.tensor)]
    holder_counts = _count_holders(ranks, held)

    local_squares = ranks.together(
        lambda: _local_squared_norms(average, scan, held, holder_counts), _DOING
    )
    totals = ranks.reduce(local_squares, dist.ReduceOp.SUM)
    difference_squared, live_squared, average_squared = totals
    if live_squared != 0:
        distance = math.sqrt(difference_squared / live_squared)
    elif difference_squared != 0:
        distance = math.inf
    else:
        distance = 0.0
    return {"ema/distance": distance, "ema/finite": float(math.isfinite(average_squared))}
