"""Collectives on a DTensor's own mesh: gathering whole tensors, and finishing pending sums."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from .._core.average.stored_form import TENSOR_KEYS
from .._core.torch.dtensor import local, wrap
from .._core.torch.layouts import require_known_sharding


def reduced(tensor: Tensor) -> Tensor:
    """`tensor` with no pending sum in its placements. Collective on its mesh if it has one."""
    if not isinstance(tensor, DTensor) or not any(p.is_partial() for p in tensor.placements):
        return tensor
    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    return tensor.redistribute(placements=placements)


def gather(name: str, tensor: Tensor) -> Tensor:
    """Collective on the tensor's mesh. The whole tensor; it may share memory with `tensor`."""
    require_known_sharding(name, tensor)
    if not isinstance(tensor, DTensor):
        return local(tensor).detach()
    # NCCL cannot gather host tensors.
    staged = local(tensor).detach().to(tensor.device_mesh.device_type).contiguous()
    return wrap(staged, tensor).full_tensor()  # type: ignore[attr-defined]


def whole_tensors(shards: Mapping[str, Tensor], keep: bool = True) -> dict[str, Any]:
    """Collective on the meshes. Whole CPU tensors with the same ties, or None without `keep`."""
    gathered: dict[int, Tensor | None] = {}
    for name, shard in shards.items():
        if id(shard) not in gathered:
            whole = gather(name, shard)
            gathered[id(shard)] = whole.to("cpu", copy=True) if keep else None
    return {name: gathered[id(shard)] for name, shard in shards.items()}


def whole_state(state: Mapping[str, Any], keep: bool = True) -> dict[str, Any]:
    parts = [key for key in TENSOR_KEYS if key in state]
    return {**state, **{key: whole_tensors(state[key], keep) for key in parts}}
