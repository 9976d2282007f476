"""What only all ranks together can tell of an average: that it is one, and how it is doing."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._base import collective, internals, sharding, tensors
from .._base.collective import Ranks
from .._model import filters, pairing, swap
from .._model.scan import Scan
from ..errors import EMAError, listing
from . import kernels, stored_form
from .engine import Engine, Use

_SAME_CALLS = "Call update() and reset() on every rank."


class _RankView(NamedTuple):
    """What one rank tells the others about its part of an average."""

    settings: stored_form.Settings
    progress: dict[str, object]  # by the words that an error uses
    is_tracked: dict[str, bool]  # for each name of the model
    matches: Mapping[tuple[str, str], int]  # of each glob, in a pipeline stage


def _view(engine: Engine, scan: Scan) -> _RankView:
    rule, shadow = engine.rule, engine.shadow
    return _RankView(
        settings=stored_form.settings(rule, shadow),
        progress={
            "step": rule.step,
            "last reset": rule.reset_step,
            "update count": rule.num_updates,
            "last decay": rule.last_decay,
            "state": "not started" if engine.start else "started",
        },
        is_tracked={name: name in shadow.tensors for name in scan.by_name},
        matches=shadow.selection.matches(scan) if shadow.is_pipeline else {},
    )


def _require_agreement(key: str, views: dict[int, _RankView]) -> None:
    """`views` has each different view of the average `key`, by the lowest rank that has it."""
    first_rank, first = next(iter(views.items()))

    def require_equal(
        wanted: Mapping[str, object], found: Mapping[str, object], rank: int, fix: str
    ) -> None:
        for name, value in wanted.items():
            if found[name] != value:
                raise EMAError(
                    f"The {name} of the average {key!r} is {value} on rank {first_rank} but "
                    f"{found[name]} on rank {rank}, so its shards do not belong together. {fix}"
                )

    is_tracked: dict[str, bool] = {}
    matches: Counter[tuple[str, str]] = Counter()
    for rank, view in views.items():
        require_equal(first.settings, view.settings, rank, "Make it alike on all.")
        require_equal(first.progress, view.progress, rank, _SAME_CALLS)
        # Pipeline stages have different names, so only the names that they share are compared.
        differing = []
        for name, is_tracked_there in view.is_tracked.items():
            if is_tracked.setdefault(name, is_tracked_there) != is_tracked_there:
                differing.append(name)
        if differing:
            raise EMAError(
                f"The average {key!r} tracks {listing(differing)} on only some ranks (rank "
                f"{rank} differs). Use the same filters and requires_grad on every rank."
            )
        matches.update(view.matches)
    # A glob is fine if it matches in any stage, which no single rank could tell.
    matched = {glob: bool(count) for glob, count in matches.items()}
    filters.require_matches(matched, is_tracked, any(is_tracked.values()))


def require_one_average(ranks: Ranks, averages: Mapping[str, tuple[Engine, Scan]]) -> None:
    """Collective. Refuse shards that do not belong together."""
    own = {key: _view(engine, scan) for key, (engine, scan) in averages.items()}
    by_key: dict[str, dict[int, _RankView]] = {}
    for holders, views in ranks.distinct(own):
        for key, view in views.items():
            by_key.setdefault(key, {})[holders[0]] = view
    for key, by_rank in by_key.items():
        _require_agreement(key, by_rank)


def scan_together(
    ranks: Ranks, engine: Engine, action: str, live: bool = False, allow_lost: bool = False
) -> Scan:
    """Collective. How every reader of one average begins. With `live`, a swap is refused."""

    def scan_here() -> Scan:
        return engine.scan_live(action, allow_lost) if live else engine.scan(allow_lost)

    scan = ranks.together(scan_here, action)
    require_one_average(ranks, {"ema": (engine, scan)})
    return scan


def _squared_distance(pairs: list[tuple[Tensor, Tensor]], is_buffer: bool) -> Tensor:
    """`tensors.squared_distance` over all `(average, live)`, with few calls for many tensors."""
    averages, lives = zip(*pairs, strict=True)
    scratch, dtype = kernels.Scratch(lives[0].device), torch.result_type(averages[0], lives[0])
    batches = kernels.Batches(lives, scratch.limit(dtype, 1))
    rows = scratch.take(dtype, 2, batches.largest)
    total = torch.zeros(3, dtype=torch.float64, device=scratch.device)
    for both in zip(batches.of(averages), batches.of(lives), strict=True):
        for row, batch in zip(rows, both, strict=True):
            internals.foreach_copy(kernels.lay_out(row, batch), batch)
        average, live = rows[:, : sum(piece.numel() for piece in both[0])]
        total += tensors.squared_distance(average, live, is_buffer)
    return total


def health(ranks: Ranks, engine: Engine) -> dict[str, float]:
    """Collective."""
    scan = scan_together(ranks, engine, "measure the average")
    entries = [entry for entry in engine.shadow.tracked(scan) if sharding.is_held(entry.tensor)]
    holders: Counter[str] = Counter()
    for some, names in ranks.distinct([entry.name for entry in entries]):
        holders.update(dict.fromkeys(names, len(some)))

    def sums() -> list[float]:
        lives, averages = swap.unswapped(scan), engine.shards(scan, Use.READ)
        alike: dict[tuple[float, bool, object], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for entry in entries:
            live = sharding.local(lives[entry.name]).detach()
            average = sharding.local(averages[entry.name]).detach()
            # Each shard counts once, however many ranks hold it.
            share = sharding.shard_count(entry.tensor) / holders[entry.name]
            kind = live.device, live.dtype, average.dtype
            alike[share, entry.is_buffer, kind].append((average, live))
        parts = [
            share * _squared_distance(pairs, is_buffer)
            for (share, is_buffer, _), pairs in alike.items()
        ]
        return [sum(column) for column in zip([0.0] * 3, *tensors.read_all(parts), strict=True)]

    apart, size, own_size = ranks.reduce(
        ranks.together(sums, "measure the average"), dist.ReduceOp.SUM
    )
    distance = math.sqrt(apart / size) if size else math.inf if apart else 0.0
    return {"ema/distance": distance, "ema/finite": float(math.isfinite(own_size))}


def copy_to(engine: Engine, module: nn.Module | None, group: collective.Group) -> None:
    """Collective, unless `module` can be filled from this rank's shards alone."""
    scan = engine.scan()
    engine.warn_if_left_behind(scan)
    other = Scan(module) if isinstance(module, nn.Module | list | tuple) else None

    def plan() -> list[pairing.Pair]:
        if other is None and module is not None:
            raise ValueError(f"copy_to() takes a module or None, not a {type(module).__name__}.")
        return pairing.plan_copy(scan, other) if other else []

    if not pairing.must_gather(scan, other):
        pairing.copy_values(other, plan(), engine.model_values(scan), ())
        return
    with collective.call("EMA.copy_to", group) as ranks:
        pairs = ranks.together(plan, "copy the average")
        require_one_average(ranks, {"ema": (engine, scan)})
        wanted = ranks.distinct(pairing.to_gather(pairs))
        gathered = {name for _, names in wanted for name in names}
        pairing.copy_values(other, pairs, engine.model_values(scan), gathered)
