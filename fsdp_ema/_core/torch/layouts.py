"""Describing how a tensor is spread over the ranks: its mesh, its placements, and its replicas."""

from math import prod
from typing import NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from ...errors import EMAError

# With these attributes, a plain tensor tells DCP (from torch 2.16) that it is only a shard. DCP
# calls such a tensor a `CheckpointableTensor`.
CHECKPOINTABLE_ATTRIBUTES = ("global_shape", "global_offsets", "local_offsets", "local_sizes")


class Layout(NamedTuple):
    """A tensor's shape and sharding. With equal layouts, shards match element for element."""

    shape: tuple[int, ...]
    mesh: DeviceMesh | None = None  # None unless the tensor is a DTensor
    placements: tuple[Placement, ...] = ()
    checkpointable: tuple[object, ...] | None = None  # see `checkpointable_attributes`

    def __str__(self) -> str:
        if self.checkpointable:
            global_shape, global_offsets, *_ = self.checkpointable
            return f"shape {self.shape}, as a shard of {global_shape} at {global_offsets}"
        if self.mesh is None:
            return f"shape {self.shape}, not sharded"
        return f"shape {self.shape}, placed as {self.placements} on a {self.mesh.shape} mesh"


class MeshDimension(NamedTuple):
    """One dimension of a DTensor's mesh, as this rank sees it."""

    placement: Placement
    rank_count: int
    coordinate: int  # this rank's index along the dimension


class Replica(NamedTuple):
    """One rank's place among the ranks of a mesh that hold the same shard."""

    number: int  # from 0
    total: int


def layout(tensor: Tensor) -> Layout:
    """Return the layout of a DTensor, a `CheckpointableTensor` or a plain tensor."""
    if isinstance(tensor, DTensor):
        return Layout(tuple(tensor.shape), tensor.device_mesh, tuple(tensor.placements))
    return Layout(tuple(tensor.shape), checkpointable=checkpointable_attributes(tensor))


def sharded_alike(first: Tensor, second: Tensor) -> bool:
    """Return whether the layouts are equal, as they also are for plain tensors of one shape."""
    return layout(first) == layout(second)


def checkpointable_attributes(tensor: Tensor) -> tuple[object, ...] | None:
    """Return the values of `CHECKPOINTABLE_ATTRIBUTES`, if they say that `tensor` is a shard.

    Return None if `tensor` lacks any of them, or if they only say that it is whole.
    """
    if not hasattr(tensor, "global_shape"):  # the quick answer for nearly every tensor
        return None
    if not all(hasattr(tensor, name) for name in CHECKPOINTABLE_ATTRIBUTES):
        return None
    attributes = tuple(getattr(tensor, name) for name in CHECKPOINTABLE_ATTRIBUTES)
    shape = tuple(tensor.shape)
    origin = (0,) * tensor.dim()
    attributes_if_whole = (shape, (origin,), (origin,), (shape,))
    if attributes == attributes_if_whole:
        return None
    return attributes


def require_known_sharding(name: str, tensor: Tensor) -> None:
    """Raise if `tensor` is a `CheckpointableTensor` shard, which would be taken for the whole."""
    attributes = checkpointable_attributes(tensor)
    if attributes:
        global_shape = attributes[0]
        raise EMAError(
            f"{name} is a CheckpointableTensor: only a shard of a tensor of shape {global_shape}, "
            "which this call cannot put together. Make it a DTensor, or save and load the EMA with "
            "torch.distributed.checkpoint itself."
        )


def placements_text(tensor: Tensor) -> str | None:
    """Return a DTensor's placements as text, which is the same at every world size; else None."""
    return str(tensor.placements) if isinstance(tensor, DTensor) else None


def is_held(value: object) -> bool:
    """Return whether this rank holds `value`: False only for a DTensor whose mesh leaves it out."""
    return not isinstance(value, DTensor) or value.device_mesh.get_coordinate() is not None


def mesh_dimensions(tensor: Tensor) -> list[MeshDimension]:
    """Return the dimensions of the mesh. A plain tensor has none, nor has one that is not held."""
    if not isinstance(tensor, DTensor):
        return []
    mesh = tensor.device_mesh
    coordinates = mesh.get_coordinate()
    if coordinates is None:
        return []
    dimensions = zip(tensor.placements, mesh.shape, coordinates, strict=False)
    return [MeshDimension(*dimension) for dimension in dimensions]


def _sharding_dimensions(tensor: Tensor) -> list[MeshDimension]:
    """Return the dimensions of the mesh along which the ranks hold different values."""
    return [each for each in mesh_dimensions(tensor) if not each.placement.is_replicate()]


def mesh_size(tensor: Tensor) -> int:
    """Return the number of ranks in the tensor's mesh, or 1 for a plain tensor."""
    return tensor.device_mesh.size() if isinstance(tensor, DTensor) else 1


def shard_count(tensor: Tensor) -> int:
    """Return the number of different shards that the tensor has. Replicas count once."""
    return prod(dimension.rank_count for dimension in _sharding_dimensions(tensor))


def shard_position(tensor: Tensor) -> tuple[int, ...]:
    """Return the coordinates of this rank's shard. Ranks with equal coordinates are replicas."""
    return tuple(dimension.coordinate for dimension in _sharding_dimensions(tensor))


def replica(tensor: Tensor) -> Replica:
    """Return which replica of its shard this rank is. A plain tensor gives replica 0 of 1."""
    number = 0
    total = 1
    for placement, rank_count, coordinate in mesh_dimensions(tensor):
        if placement.is_replicate():
            number = number * rank_count + coordinate
            total *= rank_count
    return Replica(number, total)
