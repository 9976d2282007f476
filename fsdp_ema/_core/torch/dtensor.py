"""Reaching this rank's shard inside a DTensor or another tensor subclass, and wrapping a shard.

[Note: the layers of a tensor]
A model's tensor has up to three layers, from the outside in:

1. A DTensor, which knows the mesh and the placements. `inner_tensor` takes this layer off.
2. A *wrapper*: a subclass around one tensor that has the same values, such as torchao's float8
   weight. `local` takes off the first two layers.
3. The plain tensor that has the memory.

A subclass that handles torch's operations itself and is no wrapper counts as *quantized*: it keeps
its values in some other form. `local` stops at such a tensor, and only `memory_of` looks inside.

A plain tensor is its own shard, so the functions here take plain tensors too.
"""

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

# A quicker `inner_tensor`, for a `map` over many DTensors. A plain tensor raises AttributeError.
shard_of_dtensor = attrgetter("_local_tensor")

# The attribute in which torchao's float8 weights cache a scale that was computed from their values.
FLOAT8_SCALE = "_precomputed_scale"


def is_dtensor(tensor: object) -> bool:
    """Return whether `tensor` is a DTensor, even one whose placements only replicate."""
    return isinstance(tensor, DTensor)


def inner_tensor(tensor: Tensor) -> Tensor:
    """Return a DTensor's shard, which may still be a subclass, or any other tensor as it is."""
    if not isinstance(tensor, DTensor):
        return tensor
    try:
        return tensor._local_tensor
    except AttributeError:
        # Enter `needed_for` only on failure: a `with` would cost more than the rest of the call.
        with private_api.needed_for("Reading a DTensor's shard"):
            raise


def _overrides_dispatch(shard: Tensor) -> bool:
    """Return whether `shard` is of a subclass that handles torch's operations itself."""
    return type(shard).__torch_dispatch__ is not Tensor.__torch_dispatch__


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor`, over the same memory.

    The result is a plain tensor or parameter, unless `tensor` is quantized.
    See [Note: the layers of a tensor].
    """
    shard: Any = inner_tensor(tensor)
    # Hot path: nearly every call ends here.
    if type(shard) is Tensor or type(shard) is nn.Parameter:
        return shard
    if not _overrides_dispatch(shard):
        return shard if isinstance(shard, nn.Parameter) else shard.as_subclass(Tensor)
    if hasattr(shard, "trigger_wait"):  # the result of a collective that may still be running
        return shard.trigger_wait()
    if hasattr(shard, FLOAT8_SCALE):
        # Skip the general way below: a float8 weight's `__tensor_flatten__` makes the host wait.
        return shard._tensor
    wrapped = _wrapped_tensor(shard)
    return shard if wrapped is None else local(wrapped)


def _wrapped_tensor(shard: Tensor) -> Tensor | None:
    """Return the tensor inside a subclass, if it has just one, of its own shape and dtype."""
    if not hasattr(shard, "__tensor_flatten__"):
        return None
    attribute_names = shard.__tensor_flatten__()[0]
    if len(attribute_names) != 1:
        return None
    inner = getattr(shard, attribute_names[0])
    if inner is not None and inner.shape == shard.shape and inner.dtype == shard.dtype:
        return inner
    return None


def is_wrapped(tensor: Tensor) -> bool:
    """Return whether a subclass other than DTensor stands between `tensor` and its memory."""
    return local(tensor) is not inner_tensor(tensor)


def is_quantized(tensor: Tensor) -> bool:
    """Return whether a subclass keeps the values in another form than one plain tensor."""
    return _overrides_dispatch(local(tensor))


def memory_of(tensor: Tensor) -> list[Tensor]:
    """Return the plain tensors that hold this rank's shard. A quantized one may have several."""
    shard: Any = local(tensor)
    if not _overrides_dispatch(shard):
        return [shard]
    attribute_names = shard.__tensor_flatten__()[0]
    plain_tensors = []
    for name in attribute_names:
        plain_tensors += memory_of(getattr(shard, name))
    return plain_tensors


def compute_device(tensors: Iterable[Tensor]) -> torch.device:
    """Return the device on which a model with these tensors computes.

    The first tensor that belongs to an accelerator decides. A DTensor belongs to its mesh's device,
    even if its shard is offloaded to the CPU.
    """
    for tensor in tensors:
        if isinstance(tensor, DTensor) and tensor.device_mesh.device_type != "cpu":
            # An empty tensor tells the index of the current device of that type.
            return torch.empty(0, device=tensor.device_mesh.device_type).device
        shard = local(tensor)
        if not shard.is_cpu and not shard.is_meta:
            return shard.device
    return torch.device("cpu")


def wrap(shard: Tensor, like: Tensor) -> Tensor:
    """Return a tensor with the layout of `like`, of which this rank's part is `shard`.

    `shard` is not copied, and keeps its device and its dtype.
    """
    if not isinstance(like, DTensor):
        attributes = checkpointable_attributes(like)
        if attributes:
            vars(shard).update(zip(CHECKPOINTABLE_ATTRIBUTES, attributes, strict=True))
        return shard
    # Call the constructor, since DTensor.from_local would move a host shard to the mesh's device.
    with private_api.needed_for("Making a sharded average"):
        spec: Any = like._spec
        if spec.tensor_meta.dtype != shard.dtype:
            tensor_meta = spec.tensor_meta._replace(dtype=shard.dtype)
            spec = replace(spec, tensor_meta=tensor_meta)
        return DTensor(shard, spec, requires_grad=False)


def empty_like(
    tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Tensor:
    """Return an uninitialized tensor with the layout of `tensor`, and without its wrapper."""
    # Leave inference mode, which a trainer's validation may have entered. An inference tensor could
    # never be updated afterwards.
    with torch.inference_mode(False):
        shard = torch.empty_like(local(tensor), dtype=dtype, device=device)
        return wrap(shard, tensor)


def clone(
    tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Tensor:
    """Return a detached copy with the layout of `tensor`, and without its wrapper."""
    copy = empty_like(tensor, dtype, device)
    bounded_copy(local(copy), local(tensor).detach())
    return copy
