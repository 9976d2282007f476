"""Writing one model's values into another module with the same names."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from torch import Tensor

from .._base import sharding, tensors
from ..errors import EMAError, listing
from . import swap
from .scan import Entry, Scan, require_values


def pair_up(
    source: Scan, other: Scan, what: str, buffers: bool = True
) -> list[tuple[Entry, Entry]]:
    """Each tensor of `other` with the model's tensor of the same name."""
    pairs = []
    for entry in other.entries:
        if entry.is_buffer and not buffers:
            continue
        found = [source.by_name.get(name) for name in entry.names]
        origin = found[0]
        if not entry.persistent and (origin is None or origin.tensor.shape != entry.tensor.shape):
            continue  # a cache of its own
        if origin is None or None in found:
            raise EMAError(
                f"{what} has {entry.names[found.index(None)]}, which the model lacks. Give it the "
                f"model's names, which are: {listing(source.by_name)}."
            )
        if any(each is not origin for each in found):
            raise EMAError(
                f"{what} ties {listing(entry.names)}, which are separate in the model. Untie them."
            )
        require_values(entry)
        if sharding.is_encoded(entry.tensor) != sharding.is_encoded(origin.tensor):
            raise EMAError(
                f"{entry.name} is quantized in only one of the model and {what.lower()}. Build the "
                "two alike, or copy into an unquantized module and quantize that afterwards."
            )
        if origin.tensor.shape != entry.tensor.shape:
            raise EMAError(
                f"{what} has {entry.name} with shape {tuple(entry.tensor.shape)}, but the model's "
                f"has {tuple(origin.tensor.shape)}. Build the two alike."
            )
        pairs.append((entry, origin))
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


def plan_copy(source: Scan, other: Scan) -> list[tuple[Entry, Entry]]:
    """As `pair_up`, for a module that has to take all of the model. It changes nothing."""
    swap.refuse_if_applied(other.parts, "copy_to() that module")
    kept = (name for entry in source.entries if entry.persistent for name in entry.names)
    if missing := [name for name in kept if name not in other.by_name]:
        raise EMAError(
            f"The module lacks {listing(missing)}. copy_to() needs one with the model's "
            f"names; this one has: {listing(other.by_name)}."
        )
    pairs = pair_up(source, other, "The module")
    for entry, origin in pairs:
        if sharding.is_encoded(entry.tensor) and not sharded_alike(entry.tensor, origin.tensor):
            raise EMAError(
                f"{entry.name} is quantized, and cannot be gathered. Shard the module as the "
                "model is sharded, or use export(tracked_only=True)."
            )
    return pairs


def to_gather(pairs: list[tuple[Entry, Entry]]) -> list[str]:
    """The names of the model's tensors that the other module needs whole."""
    return [o.name for entry, o in pairs if not sharded_alike(o.tensor, entry.tensor)]


def copy(
    other: Scan | None,
    pairs: list[tuple[Entry, Entry]],
    values: Mapping[str, Tensor],
    gathered: Collection[str],
) -> None:
    """Collective on the meshes of the `gathered` tensors, also for a rank with no `other`."""
    destinations: dict[str, list[Entry]] = defaultdict(list)
    for entry, origin in pairs:
        destinations[origin.name].append(entry)
    if other:
        other.prepare_to_overwrite(entry.tensor for entry, _ in pairs)
    for name, value in values.items():
        if name in gathered:
            value = sharding.gather(value)
        for entry in destinations[name]:
            if sharded_alike(value, entry.tensor):
                shard = sharding.local(value)
            else:
                shard = sharding.shard_of(entry.name, value, entry.tensor)
            tensors.overwrite(sharding.local(entry.tensor), shard)
