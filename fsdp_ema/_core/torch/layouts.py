"""How a tensor is spread over the ranks: its mesh, its placements, and this rank's position."""

from collections.abc import Hashable
from math import prod
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from ...errors import EMAError

# With these attributes, a plain tensor tells DCP (from torch 2.16) that it is only a shard.
CHECKPOINTABLE_ATTRIBUTES = ("global_shape", "global_offsets", "local_offsets", "local_sizes")


class Layout(NamedTuple):
    """Two tensors of equal layout have shards that match element for element."""

    shape: tuple[int, ...]
    mesh: Any = None
    placements: tuple[Any, ...] = ()
    checkpointable: tuple[object, ...] | None = None

    def __str__(self) -> str:
        if self.checkpointable:
            whole, offsets, *_ = self.checkpointable
            return f"shape {self.shape}, as a shard of {whole} at {offsets}"
        if self.mesh is None:
            return f"shape {self.shape}, not sharded"
        return f"shape {self.shape}, placed as {self.placements} on a {self.mesh.shape} mesh"


def layout(tensor: Tensor) -> Layout:
    if isinstance(tensor, DTensor):
        return Layout(tuple(tensor.shape), tensor.device_mesh, tuple(tensor.placements))
    return Layout(tuple(tensor.shape), checkpointable=checkpointable_attributes(tensor))


def checkpointable_attributes(tensor: Tensor) -> tuple[object, ...] | None:
    """The attributes of a `CheckpointableTensor`, unless they only say that it is whole."""
    if not hasattr(tensor, "global_shape") or not all(
        hasattr(tensor, n) for n in CHECKPOINTABLE_ATTRIBUTES
    ):
        return None
    found = tuple(getattr(tensor, name) for name in CHECKPOINTABLE_ATTRIBUTES)
    shape, zeros = tuple(tensor.shape), (0,) * tensor.dim()
    return None if found == (shape, (zeros,), (zeros,), (shape,)) else found


def require_known_sharding(name: str, tensor: Tensor) -> None:
    """Refuse a shard that would otherwise be taken for the whole tensor."""
    if found := checkpointable_attributes(tensor):
        raise EMAError(
            f"{name} is a CheckpointableTensor: only a shard of a tensor of shape {found[0]}, "
            "which this call cannot put together. Make it a DTensor, or save and load the EMA with "
            "torch.distributed.checkpoint itself."
        )


def placements_text(tensor: Tensor) -> str | None:
    """A DTensor's placements as text, which is the same at every world size."""
    return str(tensor.placements) if isinstance(tensor, DTensor) else None


def is_held(value: object) -> bool:
    """False for a DTensor whose mesh leaves this rank out."""
    return not isinstance(value, DTensor) or value.device_mesh.get_coordinate() is not None


def mesh_dimensions(tensor: Tensor) -> list[tuple[Any, int, int]]:
    """For each dimension of the mesh: the placement, the number of ranks, and this one's index."""
    if not isinstance(tensor, DTensor):
        return []
    mesh = tensor.device_mesh
    return list(zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=False))


def mesh_size(tensor: Tensor) -> int:
    return tensor.device_mesh.size() if isinstance(tensor, DTensor) else 1


def shard_count(tensor: Tensor) -> int:
    """How many different shards the tensor has."""
    return prod(
        count for placement, count, _ in mesh_dimensions(tensor) if not placement.is_replicate()
    )


def position(tensor: Tensor) -> Hashable:
    """Which shard of `tensor` this rank holds. Ranks at the same position hold replicas."""
    return tuple(at for placement, _, at in mesh_dimensions(tensor) if not placement.is_replicate())


def replica(tensor: Tensor) -> tuple[int, int]:
    """Which of the replicas of its shard this rank holds, and how many its mesh has."""
    index, count = 0, 1
    for placement, size, at in mesh_dimensions(tensor):
        if placement.is_replicate():
            index, count = index * size + at, count * size
    return index, count


def sharded_alike(first: Tensor, second: Tensor) -> bool:
    return layout(first) == layout(second)
