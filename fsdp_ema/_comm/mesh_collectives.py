"""Collectives on a DTensor's own mesh: gathering whole tensors, and finishing pending sums.

These run on the mesh's process groups, and not on our connection.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from .._core.average.stored_form import TENSOR_KEYS
from .._core.torch import chunking, tensors
from .._core.torch.dtensor import local, wrap
from .._core.torch.layouts import require_known_sharding


def reduced(tensor: Tensor) -> Tensor:
    """Return `tensor` with each pending sum (a `Partial` placement) carried out.

    This is collective on the tensor's mesh if there is such a sum. Otherwise it returns `tensor`.
    """
    if not isinstance(tensor, DTensor):
        return tensor
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return tensor.redistribute(placements=placements)


def gather(name: str, tensor: Tensor) -> Tensor:
    """Collective. Return the whole tensor on each rank of the tensor's mesh.

    The result may share memory with `tensor`. `name` is for errors.
    """
    require_known_sharding(name, tensor)
    if not isinstance(tensor, DTensor):
        return local(tensor).detach()
    if chunking.may_be_gathered_wrongly(tensor):
        return _gather_by_chunks(name, tensor)
    # Move an offloaded shard to the mesh's device, since NCCL cannot gather host tensors.
    shard = local(tensor).detach().to(tensor.device_mesh.device_type).contiguous()
    return wrap(shard, tensor).full_tensor()  # type: ignore[attr-defined]


def _gather_by_chunks(name: str, tensor: DTensor) -> Tensor:
    """Collective. Gather without `full_tensor()`: each rank fills in its chunks, and all add up.

    Only one rank has each byte, and the others have zero there. So the sum keeps every bit.
    """
    mesh = tensor.device_mesh
    whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device=mesh.device_type)
    for chunk, values in chunking.chunks(name, tensor):
        chunk.view_in(whole, chunking.Chunk.whole(whole.shape)).copy_(values)
    for mesh_dim, placement in enumerate(tensor.placements):
        if not placement.is_replicate():
            dist.all_reduce(tensors.as_bytes(whole), group=mesh.get_group(mesh_dim))
    return whole


def whole_tensors(shards: Mapping[str, Tensor], keep: bool = True) -> dict[str, Any]:
    """Collective. Gather each tensor on its mesh, and return whole copies on the CPU.

    Tied names share one copy. A rank that passes `keep=False` only takes part in the gathers, and
    gets None under each name.
    """
    whole_by_id: dict[int, Tensor | None] = {}
    for name, shard in shards.items():
        if id(shard) not in whole_by_id:
            whole = gather(name, shard)
            whole_by_id[id(shard)] = whole.to("cpu", copy=True) if keep else None
    return {name: whole_by_id[id(shard)] for name, shard in shards.items()}


def whole_state(state: Mapping[str, Any], keep: bool = True) -> dict[str, Any]:
    """Collective. Return an average's stored form, with `whole_tensors` in place of its shards."""
    whole = dict(state)
    for key in TENSOR_KEYS:
        if key in state:
            whole[key] = whole_tensors(state[key], keep)
    return whole
