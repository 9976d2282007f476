"""Writing one model's values into another module with the same names."""

from collections.abc import Mapping

from torch import Tensor

from .._base import sharding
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


def must_gather(source: Scan, other: Scan) -> bool:
    """Whether filling `other` from `source` takes communication."""

    def sharded(scan: Scan) -> bool:
        return any(sharding.is_sharded(entry.tensor) for entry in scan.entries)

    return (sharded(source) and not sharded(other)) or any(
        sharding.is_sharded(origin.tensor)
        and not sharded_alike(origin.tensor, other.by_name[name].tensor)
        for name, origin in source.by_name.items()
        if name in other.by_name
    )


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


def copy(pairs: list[tuple[Entry, Entry]], values: Mapping[str, Tensor]) -> None:
    """Collective on the meshes of the tensors that are not sharded alike."""
    alike = []
    for entry, origin in pairs:
        value = values[origin.name]
        if sharded_alike(value, entry.tensor):
            alike.append((entry.tensor, value))
        else:
            whole = sharding.gather(value)
            swap.write([(entry.tensor, sharding.shard_of(entry.name, whole, entry.tensor))])
    swap.write(alike)
