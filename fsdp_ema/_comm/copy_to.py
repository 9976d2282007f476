"""`EMA.copy_to()`: writing the average into another module, with a gather if that needs one.

Here `source` is a scan of the averaged model, and `destination` is a scan of the other module. A
rank that wants no copy has None for a destination, and still takes part in the gathers.
"""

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


def _must_gather(source: Scan, destination: Scan | None) -> bool:
    """Return whether the copy needs communication, for this rank's sake or for another's."""
    sharded = [entry for entry in source.entries if dtensor.is_dtensor(entry.tensor)]
    if not sharded:
        return False
    if destination is None:
        return True
    # A plain module needs a gather. Say so even if it has none of the model's names, so that this
    # rank joins the others' call, and its error is raised on all.
    if not any(dtensor.is_dtensor(entry.tensor) for entry in destination.entries):
        return True
    for original in sharded:
        for name in original.names:
            copy = destination.by_name.get(name)
            if copy is not None and not sharded_alike(original.tensor, copy.tensor):
                return True
    return False


def _require_all_names(source: Scan, destination: Scan) -> None:
    """Raise if the destination lacks a parameter or a persistent buffer of the model."""
    missing = []
    for entry in source.entries:
        if entry.persistent:
            missing += [name for name in entry.names if name not in destination.by_name]
    if missing:
        raise EMAError(
            f"The module lacks {listing(missing)}. copy_to() needs one with the model's "
            f"names; this one has: {listing(destination.by_name)}."
        )


def _plan_copy(source: Scan, destination: Scan) -> list[Pair]:
    """Pair the destination's tensors with the model's, or raise if it cannot take them all.

    Nothing is written yet.
    """
    swap.refuse_if_applied(destination.parts, "copy_to() that module")
    _require_all_names(source, destination)
    pairs = pair_up(source.by_name, destination.entries, "The module")
    for copy, original in pairs:
        if sharded_alike(copy.tensor, original.tensor):
            continue
        # This tensor has to be gathered, and cut again if the destination is sharded.
        layouts.require_known_sharding(original.name, original.tensor)
        layouts.require_known_sharding(copy.name, copy.tensor)
        if dtensor.is_quantized(copy.tensor):
            raise EMAError(
                f"{copy.name} is quantized, and cannot be gathered. Shard the module as the "
                "model is sharded, or use export(tracked_only=True)."
            )
    return pairs


def _names_to_gather(pairs: list[Pair]) -> list[str]:
    """Return the names of the model's tensors that this rank's destination needs whole."""
    names = []
    for copy, original in pairs:
        if not sharded_alike(original.tensor, copy.tensor):
            names.append(original.name)
    return names


def _copy_values(
    destination: Scan | None,
    pairs: list[Pair],
    values: Mapping[str, Tensor],
    names_to_gather: Collection[str],
) -> None:
    """Write `values`, which has the model's names, into the destination's tensors of `pairs`.

    `names_to_gather` has the tensors that any rank needs whole. This is collective on the mesh of
    each of them, even with no destination.
    """
    copies_by_name: dict[str, list[Entry]] = defaultdict(list)
    for copy, original in pairs:
        copies_by_name[original.name].append(copy)
    copies = [copy for copy, _ in pairs]
    written = [copy.tensor for copy in copies]

    rewriting = nullcontext() if destination is None else destination.rewriting(written)
    with rewriting:
        for name, value in values.items():
            if name in names_to_gather:
                value = mesh_collectives.gather(name, value)
            for copy in copies_by_name[name]:
                if sharded_alike(value, copy.tensor):
                    shard = dtensor.local(value)
                else:
                    shard = chunking.shard_of(copy.name, value, copy.tensor)
                overwriting.overwrite(dtensor.local(copy.tensor), shard)

    # The destination may be an average's teacher, whose parameters are frozen. Raise their version
    # counters, so that the average takes this write for a load. See [Note: the teacher].
    frozen = [copy for copy in copies if not copy.is_buffer and not copy.requires_grad]
    version_counters.count_write(copy.tensor for copy in frozen)


def copy_to(average: Average, module: nn.Module | None, group: Group) -> None:
    """Write the averaged model into `module`, which is None on a rank that wants no copy.

    The call is collective, unless `module` can be filled from this rank's shards alone.
    """
    source = average.scan()
    average.warn_if_changed_without_updates(source)
    destination = None
    if isinstance(module, nn.Module | list | tuple):  # a list or a tuple has pipeline parts
        destination = Scan(module)

    def plan() -> list[Pair]:
        """Check `module` and pair its tensors. Inside `together`, a failure raises on all ranks."""
        if destination is not None:
            return _plan_copy(source, destination)
        if module is not None:
            raise ValueError(f"copy_to() takes a module or None, not a {type(module).__name__}.")
        return []

    if not _must_gather(source, destination):
        pairs = plan()
        _copy_values(destination, pairs, average.model_values(source), names_to_gather=())
        return
    with collective.call("EMA.copy_to", group) as ranks:
        pairs = ranks.together(plan, "copy the average")
        require_one_average(ranks, {"ema": (average, source)})
        # Every rank joins the gather of a tensor that any rank needs whole.
        names_to_gather: set[str] = set()
        for _, names in ranks.distinct(_names_to_gather(pairs)):
            names_to_gather.update(names)
        _copy_values(destination, pairs, average.model_values(source), names_to_gather)
