"""Writing one model's values into another module with the same names."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from typing import NamedTuple

from torch import Tensor

from .._base import sharding, tensors
from ..errors import EMAError, listing
from . import swap
from .scan import Entry, Scan, require_values


class Pair(NamedTuple):
    copy: Entry  # in the other module
    origin: Entry  # in the model


def pair_up(
    origins: Mapping[str, Entry],
    copies: Iterable[Entry],
    what: str,
    buffers_may_differ: bool = False,
) -> list[Pair]:
    """Each of another module's tensors with the model's tensor of the same name."""
    pairs = []
    for copy in copies:
        origin = origins.get(copy.name)
        has_its_shape = origin is not None and origin.tensor.shape == copy.tensor.shape
        if not copy.persistent and not has_its_shape:
            continue  # a cache of its own
        lacking = [name for name in copy.names if name not in origins]
        if origin is None or lacking:
            raise EMAError(
                f"{what} has {lacking[0]}, which the model lacks. Give it the model's names, "
                f"which are: {listing(origins)}."
            )
        if any(origins[name] is not origin for name in copy.names):
            raise EMAError(
                f"{what} ties {listing(copy.names)}, which are separate in the model. Untie them."
            )
        require_values(copy)
        if sharding.is_encoded(copy.tensor) != sharding.is_encoded(origin.tensor):
            raise EMAError(
                f"{copy.name} is quantized in only one of the model and {what.lower()}. Build the "
                "two alike, or copy into an unquantized module and quantize that afterwards."
            )
        if not has_its_shape and not (buffers_may_differ and copy.is_buffer):
            raise EMAError(
                f"{what} has {copy.name} with shape {tuple(copy.tensor.shape)}, but the model's "
                f"has {tuple(origin.tensor.shape)}. Build the two alike."
            )
        pairs.append(Pair(copy, origin))
    return pairs


def sharded_alike(first: Tensor, second: Tensor) -> bool:
    return sharding.layout(first) == sharding.layout(second)


def must_gather(source: Scan, other: Scan | None) -> bool:
    """Whether filling `other` from `source` takes communication, here or on another rank."""
    sharded = [entry for entry in source.entries if sharding.is_sharded(entry.tensor)]
    if not sharded:
        return False
    if other is None or not any(sharding.is_sharded(entry.tensor) for entry in other.entries):
        return True
    for origin in sharded:
        for name in origin.names:
            entry = other.by_name.get(name)
            if entry and not sharded_alike(origin.tensor, entry.tensor):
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
    for entry, origin in pairs:
        if not sharded_alike(entry.tensor, origin.tensor):
            sharding.require_known_sharding(origin.name, origin.tensor)
            sharding.require_known_sharding(entry.name, entry.tensor)
        if sharding.is_encoded(entry.tensor) and not sharded_alike(entry.tensor, origin.tensor):
            raise EMAError(
                f"{entry.name} is quantized, and cannot be gathered. Shard the module as the "
                "model is sharded, or use export(tracked_only=True)."
            )
    return pairs


def to_gather(pairs: list[Pair]) -> list[str]:
    """The names of the model's tensors that the other module needs whole."""
    return [o.name for entry, o in pairs if not sharded_alike(o.tensor, entry.tensor)]


def copy(
    other: Scan | None,
    pairs: list[Pair],
    values: Mapping[str, Tensor],
    gathered: Collection[str],
) -> None:
    """Collective on the meshes of the `gathered` tensors, also for a rank with no `other`."""
    destinations: dict[str, list[Entry]] = defaultdict(list)
    for entry, origin in pairs:
        destinations[origin.name].append(entry)
    written = [entry.tensor for entry, _ in pairs]
    with other.rewriting(written) if other else nullcontext():
        for name, value in values.items():
            if name in gathered:
                value = sharding.gather(name, value)
            for entry in destinations[name]:
                if sharded_alike(value, entry.tensor):
                    shard = sharding.local(value)
                else:
                    shard = sharding.shard_of(entry.name, value, entry.tensor)
                tensors.overwrite(sharding.local(entry.tensor), shard)
    sharding.count_write(e.tensor for e, _ in pairs if not e.is_buffer and not e.requires_grad)
