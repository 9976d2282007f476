"""All that knows FSDP2 or DTensor: local shards, resharding and gathering."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard

from .errors import EMAError

# Bytes in one gather of an export. A gather makes several temporaries, and when those are large,
# the host's allocator holds on to ten times their size.
HOST_SLAB = 2 << 20
DEVICE_SLAB = 256 << 20

# For `map` over many DTensors. It raises AttributeError on a plain tensor.
local_of_dtensor = attrgetter("_local_tensor")


class Layout(NamedTuple):
    """Two tensors of equal layout have shards that match element for element."""

    shape: tuple[int, ...]
    mesh: Any = None
    placements: tuple[Any, ...] = ()

    def __str__(self) -> str:
        if self.mesh is None:
            return f"shape {self.shape}, not sharded"
        return f"shape {self.shape}, placed as {self.placements} on a {self.mesh.shape} mesh"


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, with no DTensor dispatch. A plain tensor is its own."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def layout(tensor: Tensor) -> Layout:
    if isinstance(tensor, DTensor):
        return Layout(tuple(tensor.shape), tensor.device_mesh, tuple(tensor.placements))
    return Layout(tuple(tensor.shape))


def is_held(value: object) -> bool:
    """False for a DTensor whose mesh leaves this rank out."""
    return not isinstance(value, DTensor) or value.device_mesh.get_coordinate() is not None


def mesh_size(tensor: Tensor) -> int:
    return tensor.device_mesh.size() if isinstance(tensor, DTensor) else 1


def position(tensor: Tensor) -> Hashable:
    """Which shard of `tensor` this rank holds. Ranks at the same position hold replicas."""
    if not isinstance(tensor, DTensor):
        return ()
    coordinate = tensor.device_mesh.get_coordinate() or ()
    return tuple(
        i for i, p in zip(coordinate, tensor.placements, strict=False) if not p.is_replicate()
    )


def wrap(shard: Tensor, like: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """`shard` as this rank's part of a tensor laid out as `like`, on the device it is on.

    `shape` is that of the whole tensor, where it differs from `like`'s.
    """
    if not isinstance(like, DTensor):
        return shard
    whole = like if shape is None else torch.empty(shape, device="meta")
    # DTensor.from_local would move a host shard to the mesh's device.
    spec = replace(like._spec, tensor_meta=TensorMeta(whole.shape, whole.stride(), shard.dtype))
    return DTensor(shard, spec, requires_grad=False)


def empty_like(
    tensor: Tensor,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    pin: bool = False,
) -> Tensor:
    # Made in a trainer's validation, an inference tensor could never be updated afterwards.
    with torch.inference_mode(False):
        shard = torch.empty_like(local(tensor), dtype=dtype, device=device, pin_memory=pin)
        return wrap(shard, tensor)


def clone(
    tensor: Tensor,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    pin: bool = False,
) -> Tensor:
    copy = empty_like(tensor, dtype, device, pin)
    local(copy).copy_(local(tensor).detach())
    return copy


def gather(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Collective on the tensor's mesh. The whole tensor; it may share memory with `tensor`."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().to(dtype=dtype)
    # NCCL cannot gather host tensors.
    staged = local(tensor).detach().to(tensor.device_mesh.device_type, dtype).contiguous()
    return wrap(staged, tensor).full_tensor()  # type: ignore[attr-defined]


def gather_into(whole: Tensor | None, tensor: Tensor, dtype: torch.dtype) -> None:
    """Collective on the tensor's mesh. Fill `whole` on the ranks that give one, slab by slab."""
    for where, slab in _slabs(tensor, tensor.numel() * dtype.itemsize):
        gathered = gather(slab, dtype)
        if whole is not None:
            whole[where].copy_(gathered)


def _slabs(tensor: Tensor, size: int) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
    """Parts of a large DTensor, cut along a dimension that is not sharded, with their places."""
    sharded = {getattr(placement, "dim", None) for placement in layout(tensor).placements}
    dim = max((d for d in range(tensor.ndim) if d not in sharded), key=tensor.size, default=None)
    if not isinstance(tensor, DTensor) or dim is None or size <= HOST_SLAB:
        yield (), tensor
        return
    limit = HOST_SLAB if tensor.device_mesh.device_type == "cpu" else DEVICE_SLAB
    width = max(tensor.size(dim) * limit // size, 1)
    for start in range(0, tensor.size(dim), width):
        where = (*dim * [slice(None)], slice(start, start + width))
        shard = local(tensor).detach()[where]
        shape = (*tensor.shape[:dim], shard.size(dim), *tensor.shape[dim + 1 :])
        yield where, wrap(shard, tensor, shape)


def shard_of(name: str, given: Tensor, like: Tensor) -> Tensor:
    """The part of `given`, whole or sharded alike, that matches this rank's part of `like`."""
    if given.shape != like.shape:
        raise EMAError(
            f"{name} has shape {tuple(given.shape)} in the given weights, but "
            f"{tuple(like.shape)} in the model. Load weights of the same model."
        )
    if isinstance(given, DTensor) and local(given).shape != given.shape:
        if layout(given) != layout(like):
            raise EMAError(
                f"{name} is given with {layout(given)}, but the model's has {layout(like)}. "
                "Pass whole tensors, or go through fsdp_ema.checkpoint, which reshards."
            )
        if position(given) != position(like):
            raise EMAError(
                f"{name} is given as another rank's shard: one rank pickled a sharded state. "
                'Save through fsdp_ema.checkpoint, or use mode="full" with torch.save.'
            )
        return local(given).detach()
    part = local(given).detach()
    if isinstance(like, DTensor):
        _require_one_block(name, like)
        sizes, starts = compute_local_shape_and_global_offset(
            like.shape, like.device_mesh, like.placements
        )
        part = part[tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))]
    return part


def _require_one_block(name: str, tensor: DTensor) -> None:
    """FSDP over tensor parallel strides its shards, yet leaves each rank one block."""
    placed = list(zip(tensor.placements, tensor.device_mesh.shape, strict=True))
    for index, (placement, _) in enumerate(placed):
        if isinstance(placement, _StridedShard):
            inner = (n for p, n in placed[index + 1 :] if getattr(p, "dim", None) == placement.dim)
            if prod(inner) != placement.split_factor:
                raise EMAError(
                    f"{name} has interleaved shards ({layout(tensor)}), which cannot be cut from "
                    "a whole tensor. Pass it as a DTensor with the model's placements."
                )


def refuse_other_sharding(modules: Iterable[nn.Module]) -> None:
    """FSDP1 and ZeRO-3 hide their shards behind tensors that look plain."""
    for module in modules:
        own = list(module.parameters(recurse=False))
        if isinstance(module, FullyShardedDataParallel) or any(
            getattr(p, "_is_flat_param", False) or getattr(p, "_fsdp_flattened", False) for p in own
        ):
            kind = "FSDP1 (FullyShardedDataParallel)"
        elif any(hasattr(p, "ds_id") for p in own):
            kind = "DeepSpeed ZeRO-3"
        else:
            continue
        raise EMAError(
            f"{type(module).__name__} is sharded by {kind}, whose parameters do not hold their "
            "own values. Shard the model with torch.distributed.fsdp.fully_shard (FSDP2)."
        )


def own_class(module: nn.Module) -> type:
    """The module's class, and not the subclass that `fully_shard` made of it."""
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def fsdp_modules(modules: Iterable[nn.Module]) -> list[FSDPModule]:
    return [module for module in modules if isinstance(module, FSDPModule)]


def _groups(module: FSDPModule) -> list[Any]:
    state: Any = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # older torch has one


def reshard(modules: Iterable[FSDPModule]) -> None:
    """Make the shards what the model holds, and what its next forward gathers. Local."""
    for module in modules:
        groups = _groups(module)
        if any(group._training_state == TrainingState.FORWARD for group in groups):
            raise EMAError(
                f"{type(module).__name__} is in the middle of a forward pass, so its shards are "
                "out of reach. Make this call outside forward; if an exception ended the last "
                "one, call reset_iter_state() on the root module first."
            )
        for group in groups:
            # A pending prefetch would survive reshard() and bring back the old weights.
            group.wait_for_unshard()
        # The root stays unsharded after a forward with no backward, and would ignore the shards.
        module.reshard()


def recover(modules: list[FSDPModule]) -> None:
    """If an exception cut a forward or backward pass short, let FSDP2 forget that pass."""
    states = [module._get_fsdp_state() for module in modules]
    if all(state._training_state == TrainingState.IDLE for state in states):
        return
    for module, state in zip(modules, states, strict=True):
        if state._is_root and hasattr(module, "reset_iter_state"):
            module.reset_iter_state()
        elif state._is_root:
            state._state_ctx.iter_forward_root = None
        # For older torch, and for a model whose root lies outside it.
        for holder in (state, *_groups(module)):
            holder._training_state = TrainingState.IDLE
