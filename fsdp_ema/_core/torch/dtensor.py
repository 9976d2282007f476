"""This rank's shard of a DTensor or another tensor subclass: reaching it, and wrapping it."""

from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from . import private_api
from .layouts import CHECKPOINTABLE_ATTRIBUTES, checkpointable_attributes
from .tensors import bounded_copy

# For `map` over many DTensors. It raises AttributeError on a plain tensor.
shard_of_dtensor = attrgetter("_local_tensor")

# torchao's float8 weights keep a scale that was worked out from their values.
FLOAT8_SCALE = "_precomputed_scale"


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, DTensor)


def inner_tensor(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    try:
        return tensor._local_tensor
    except AttributeError:  # a `with` around every call would cost more than the call
        with private_api.needed_for("Reading a DTensor's shard"):
            raise


def _dispatches(shard: Tensor) -> bool:
    return type(shard).__torch_dispatch__ is not Tensor.__torch_dispatch__


def local(tensor: Tensor) -> Tensor:
    """The memory of this rank's part of `tensor`, as a plain tensor unless `is_quantized`."""
    shard: Any = inner_tensor(tensor)
    if type(shard) is Tensor or type(shard) is nn.Parameter:
        return shard
    if not _dispatches(shard):
        return shard if isinstance(shard, nn.Parameter) else shard.as_subclass(Tensor)
    if hasattr(shard, "trigger_wait"):  # the result of a collective that may still be running
        return shard.trigger_wait()
    if hasattr(shard, FLOAT8_SCALE):  # its __tensor_flatten__ makes the host wait
        return shard._tensor
    names: Any = shard.__tensor_flatten__()[0] if hasattr(shard, "__tensor_flatten__") else ()
    inner: Any = getattr(shard, names[0]) if len(names) == 1 else None
    wraps = inner is not None and (inner.shape, inner.dtype) == (shard.shape, shard.dtype)
    return local(inner) if wraps else shard


def is_wrapped(tensor: Tensor) -> bool:
    """Whether a subclass other than DTensor stands between `tensor` and its memory."""
    return local(tensor) is not inner_tensor(tensor)


def is_quantized(tensor: Tensor) -> bool:
    """Whether the values are kept in another form, as a quantized tensor's are."""
    return _dispatches(local(tensor))


def memory_of(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold this rank's part of `tensor`, in whatever form."""
    shard: Any = local(tensor)
    if not _dispatches(shard):
        return [shard]
    return [
        part for name in shard.__tensor_flatten__()[0] for part in memory_of(getattr(shard, name))
    ]


def home_device(tensors: Iterable[Tensor]) -> torch.device:
    """Where a model with these tensors computes. Offloaded shards count for their mesh's device."""
    for tensor in tensors:
        if isinstance(tensor, DTensor) and tensor.device_mesh.device_type != "cpu":
            return torch.empty(0, device=tensor.device_mesh.device_type).device
        if not local(tensor).is_cpu and not local(tensor).is_meta:
            return local(tensor).device
    return torch.device("cpu")


def wrap(shard: Tensor, like: Tensor) -> Tensor:
    """`shard` as this rank's part of a tensor laid out as `like`, on the device it is on."""
    if not isinstance(like, DTensor):
        if found := checkpointable_attributes(like):
            vars(shard).update(zip(CHECKPOINTABLE_ATTRIBUTES, found, strict=True))
        return shard
    # DTensor.from_local would move a host shard to the mesh's device.
    with private_api.needed_for("Making a sharded average"):
        spec: Any = like._spec
        if spec.tensor_meta.dtype != shard.dtype:
            spec = replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=shard.dtype))
        return DTensor(shard, spec, requires_grad=False)


def empty_like(
    tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Tensor:
    # Made in a trainer's validation, an inference tensor could never be updated afterwards.
    with torch.inference_mode(False):
        return wrap(torch.empty_like(local(tensor), dtype=dtype, device=device), tensor)


def clone(
    tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Tensor:
    copy = empty_like(tensor, dtype, device)
    bounded_copy(local(copy), local(tensor).detach())
    return copy
