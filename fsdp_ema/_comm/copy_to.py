"""`EMA.copy_to()`: writing the average into another module, with a gather if that needs one."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import nullcontext

from torch import Tensor, nn

from .._base.arguments import Group
from .._base.messages import listing
from .._core.average.average import Average
from .._core.model import swap
from .._core.model.pairs import Pair, pair_up
from .._core.model.scan import Entry, Scan
from .._core.torch import chunking, dtensor, layouts, overwriting, version_counters
from .._core.torch.layouts import sharded_alike
from ..errors import EMAError
from . import collective, mesh_collectives
from .agreement import require_one_average


def must_gather(source: Scan, other: Scan | None) -> bool:
    """Whether filling `other` from `source` takes communication, here or on another rank."""
    sharded = [entry for entry in source.entries if dtensor.is_sharded(entry.tensor)]
    if not sharded:
        return False
    if other is None or not any(dtensor.is_sharded(entry.tensor) for entry in other.entries):
        return True
    for original in sharded:
        for name in original.names:
            entry = other.by_name.get(name)
            if entry and not sharded_alike(original.tensor, entry.tensor):
                return True
    return False


def plan_copy(source: Scan, other: Scan) -> list[Pair]:
    """As `pair_up`, for a module that has to take all of the model. It changes nothing."""
    swap.refuse_if_applied(other.parts, "copy_to() that module")
    kept = (name for entry in source.entries if entry.persistent for name in entry.names)
    if missing := [name for name in kept if name not in other.by_name]:
        raise EMAError(
            f"The module lacks {listing(missing)}. copy_to() needs one with the model's "
            f"names; this one has: {listing(other.by_name)}."
        )
    pairs = pair_up(source.by_name, other.entries, "The module")
    for entry, original in pairs:
        if not sharded_alike(entry.tensor, original.tensor):
            layouts.require_known_sharding(original.name, original.tensor)
            layouts.require_known_sharding(entry.name, entry.tensor)
        if dtensor.is_quantized(entry.tensor) and not sharded_alike(entry.tensor, original.tensor):
            raise EMAError(
                f"{entry.name} is quantized, and cannot be gathered. Shard the module as the "
                "model is sharded, or use export(tracked_only=True)."
            )
    return pairs


def to_gather(pairs: list[Pair]) -> list[str]:
    """The names of the model's tensors that the other module needs whole."""
    return [o.name for entry, o in pairs if not sharded_alike(o.tensor, entry.tensor)]


def copy_values(
    other: Scan | None,
    pairs: list[Pair],
    values: Mapping[str, Tensor],
    gathered: Collection[str],
) -> None:
    """Collective on the meshes of the `gathered` tensors, also for a rank with no `other`."""
    destinations: dict[str, list[Entry]] = defaultdict(list)
    for entry, original in pairs:
        destinations[original.name].append(entry)
    written = [entry.tensor for entry, _ in pairs]
    with other.rewriting(written) if other else nullcontext():
        for name, value in values.items():
            if name in gathered:
                value = mesh_collectives.gather(name, value)
            for entry in destinations[name]:
                if sharded_alike(value, entry.tensor):
                    shard = dtensor.local(value)
                else:
                    shard = chunking.shard_of(entry.name, value, entry.tensor)
                overwriting.overwrite(dtensor.local(entry.tensor), shard)
    version_counters.count_write(
        e.tensor for e, _ in pairs if not e.is_buffer and not e.requires_grad
    )


def copy_to(average: Average, module: nn.Module | None, group: Group) -> None:
    """Collective, unless `module` can be filled from this rank's shards alone."""
    scan = average.scan()
    average.warn_if_left_behind(scan)
    other = Scan(module) if isinstance(module, nn.Module | list | tuple) else None

    def plan() -> list[Pair]:
        if other is None and module is not None:
            raise ValueError(f"copy_to() takes a module or None, not a {type(module).__name__}.")
        return plan_copy(scan, other) if other else []

    if not must_gather(scan, other):
        copy_values(other, plan(), average.model_values(scan), ())
        return
    with collective.call("EMA.copy_to", group) as ranks:
        pairs = ranks.together(plan, "copy the average")
        require_one_average(ranks, {"ema": (average, scan)})
        wanted = ranks.distinct(to_gather(pairs))
        gathered = {name for _, names in wanted for name in names}
        copy_values(other, pairs, average.model_values(scan), gathered)
