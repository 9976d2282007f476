"""What only all ranks together can tell of an average: that it is one, and how it is doing."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._base import collective, sharding, tensors
from .._base.collective import Ranks
from .._model import copying, filters, swap
from .._model.scan import Scan
from ..errors import EMAError, listing
from . import stored_form
from .engine import Engine

_SAME_CALLS = "Call update() and reset() on every rank."


def _describe(engine: Engine, scan: Scan) -> dict[str, Any]:
    rule, shadow = engine.rule, engine.shadow
    facts = {
        "step": rule.step,
        "last reset": rule.reset_step,
        "update count": rule.num_updates,
        "last decay": rule.last_decay,
        "state": "started" if engine.life.has_started else "not started",
    }
    return {
        "facts": facts,
        "settings": stored_form.settings(rule, shadow),
        "tracked": {name: name in shadow.tensors for name in scan.by_name},
        "matches": shadow.selection.matches(scan) if shadow.is_pipeline else {},
    }


def require_one_average(ranks: Ranks, averages: Mapping[str, tuple[Engine, Scan]]) -> None:
    """Collective. Refuse shards that do not belong together. Stages may have different names."""
    found = ranks.distinct({key: _describe(*each) for key, each in averages.items()})
    for key in dict.fromkeys(key for _, described in found for key in described):
        stages = [(holders[0], described[key]) for holders, described in found if key in described]
        (first_rank, first), tracked, matches = (
            stages[0],
            dict[str, bool](),
            Counter[tuple[str, str]](),
        )
        for rank, stage in stages:
            for part, fix in (("settings", "Make it alike on all."), ("facts", _SAME_CALLS)):
                for name, value in first[part].items():
                    if stage[part][name] != value:
                        raise EMAError(
                            f"The {name} of the average {key!r} is {value} on rank {first_rank} "
                            f"but {stage[part][name]} on rank {rank}, so its shards do not belong "
                            f"together. {fix}"
                        )
            own = stage["tracked"].items()
            if differing := [
                name for name, is_in in own if tracked.setdefault(name, is_in) != is_in
            ]:
                raise EMAError(
                    f"The average {key!r} tracks {listing(differing)} on only some ranks (rank "
                    f"{rank} differs). Use the same filters and requires_grad on every rank."
                )
            matches.update(stage["matches"])
        matched = {glob: bool(count) for glob, count in matches.items()}
        filters.require_matches(matched, tracked, any(tracked.values()))


def scan_together(
    ranks: Ranks, engine: Engine, action: str, live: bool = False, allow_lost: bool = False
) -> Scan:
    """Collective. How every reader of one average begins. With `live`, a swap is refused."""

    def scan_here() -> Scan:
        return engine.scan_live(action, allow_lost) if live else engine.shadow.rescan(allow_lost)

    scan = ranks.together(scan_here, action)
    require_one_average(ranks, {"ema": (engine, scan)})
    return scan


def health(ranks: Ranks, engine: Engine) -> dict[str, float]:
    """Collective."""
    scan = scan_together(ranks, engine, "measure the average")
    entries = [entry for entry in engine.shadow.tracked(scan) if sharding.is_held(entry.tensor)]
    holders: Counter[str] = Counter()
    for some, names in ranks.distinct([entry.name for entry in entries]):
        holders.update(dict.fromkeys(names, len(some)))

    def sums() -> list[float]:
        lives, averages = swap.unswapped(scan, None), engine.shards(scan)
        totals: dict[torch.device, Any] = {}
        for entry in entries:
            live, held = (sharding.local(t[entry.name]).detach() for t in (lives, averages))
            # Each shard counts once, however many ranks hold it.
            share = sharding.shard_count(entry.tensor) / holders[entry.name]
            own = share * tensors.squared_distance(held, live, entry.is_buffer)
            totals[own.device] = totals.get(own.device, 0) + own
        return sum(
            (total.cpu() for total in totals.values()), torch.zeros(3, device="cpu")
        ).tolist()

    apart, size, own_size = ranks.reduce(
        ranks.together(sums, "measure the average"), dist.ReduceOp.SUM
    )
    distance = math.sqrt(apart / size) if size else math.inf if apart else 0.0
    return {"ema/distance": distance, "ema/finite": float(math.isfinite(own_size))}


def copy_to(engine: Engine, module: nn.Module | None, group: collective.Group) -> None:
    """Collective, unless `module` can be filled from this rank's shards alone."""
    scan = engine.shadow.rescan()
    engine.warn_if_left_behind(scan)
    other = Scan(module) if isinstance(module, nn.Module | list | tuple) else None

    def plan() -> list[copying.Pair]:
        if other is None and module is not None:
            raise ValueError(f"copy_to() takes a module or None, not a {type(module).__name__}.")
        return copying.plan_copy(scan, other) if other else []

    if not copying.must_gather(scan, other):
        copying.copy(other, plan(), engine.model_values(scan), ())
        return
    with collective.call("EMA.copy_to", group) as ranks:
        pairs = ranks.together(plan, "copy the average")
        require_one_average(ranks, {"ema": (engine, scan)})
        wanted = ranks.distinct(copying.to_gather(pairs))
        gathered = {name for _, names in wanted for name in names}
        copying.copy(other, pairs, engine.model_values(scan), gathered)
