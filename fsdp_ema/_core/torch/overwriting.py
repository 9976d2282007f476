"""Writing into a model's tensors, unseen by autograd and after all work that still reads them."""

from collections.abc import Iterable, Sequence
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .dtensor import FLOAT8_SCALE, inner_tensor
from .foreach import copy_any
from .tensors import bounded_copy

_HOST = torch.device("cpu")


def overwrite(into: Tensor, values: Tensor, non_blocking: bool = False) -> None:
    """Copy `values` into `into`, unseen by autograd.

    Unlike with `copy_`, `into` may be an expanded tensor, or an inference tensor in any mode.
    """
    if into.layout == torch.strided:
        # Write through `.data`. An in-place write to a parameter would raise its version counter,
        # and so break a pending backward pass.
        into = into.data
        if 0 in into.stride():
            # All indices of an expanded dimension are the same memory, so write only the first.
            each_value_once = tuple(slice(None if stride else 1) for stride in into.stride())
            into = into[each_value_once]
            values = values[each_value_once]
    with torch.inference_mode(into.is_inference()):
        bounded_copy(into, values.detach(), non_blocking)


def wait_for_transfers(tensors: Iterable[Tensor]) -> None:
    """Wait for the non-blocking copies among `tensors`, if any of the tensors is on the host.

    The host waits once for the current stream of each device.
    """
    devices = {tensor.device for tensor in tensors}
    if _HOST not in devices:
        return
    for device in devices - {_HOST}:
        torch.get_device_module(device).current_stream(device).synchronize()


def overwrite_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Call `overwrite` for each `(into, values)`, with one wait for all that cross the bus."""
    transferring: list[Tensor] = []
    for into, values in pairs:
        overwrite(into, values, non_blocking=True)
        if into.device != values.device:
            transferring += [into, values]
    wait_for_transfers(transferring)


def copy_planned(into: Sequence[Tensor], values: Sequence[Tensor], crosses_devices: bool) -> None:
    """Copy `values` into `into` with one multi-tensor call, or one by one if `crosses_devices`.

    `crosses_devices` says whether any value is on another device than its destination. The caller
    works that out once, for a copy that it repeats.
    """
    if crosses_devices:
        overwrite_all(zip(into, values, strict=True))
    else:
        copy_any(into, values)


class WeightReader(Protocol):
    """An average, whose overlapped update may still read a model's weights after it returns."""

    def release_weights(self) -> None:
        """Make later writes to the weights wait until this reader has read them."""


# All averages of the process. Every write of this package waits for all of them, because one
# average may write the weights that another is still reading.
weight_readers: WeakSet[WeightReader] = WeakSet()


def wait_for_readers() -> None:
    """Make later writes to any model's weights wait for the updates that still read them."""
    for reader in list(weight_readers):
        reader.release_weights()


def prepare_to_overwrite(tensors: Iterable[Tensor]) -> None:
    """Make it safe to write into the `dtensor.local` memory of a model's tensors.

    This waits for the work that still reads the tensors, and drops any cached float8 scale, which
    would not fit the new values.
    """
    wait_for_readers()
    mesh_types_of_host_shards = set()
    for tensor in tensors:
        shard = inner_tensor(tensor)
        if getattr(shard, FLOAT8_SCALE, None) is not None:
            setattr(shard, FLOAT8_SCALE, None)  # torchao then computes the scale at each gather
        if isinstance(tensor, DTensor) and shard.is_cpu:
            mesh_types_of_host_shards.add(tensor.device_mesh.device_type)
    # Wait for each accelerator whose shards are on the host, as under CPUOffloadPolicy. A forward
    # pass that is queued there has yet to read those shards.
    for device_type in mesh_types_of_host_shards - {"cpu"}:
        torch.get_device_module(device_type).synchronize()


def needs_care_before_a_write(tensor: Tensor) -> bool:
    """Return whether `prepare_to_overwrite` must be given this tensor. Others may be left out."""
    shard = inner_tensor(tensor)
    has_accelerator_mesh = isinstance(tensor, DTensor) and tensor.device_mesh.device_type != "cpu"
    return hasattr(shard, FLOAT8_SCALE) or (has_accelerator_mesh and shard.is_cpu)


def float8_scale_of(tensor: Tensor) -> Tensor | None:
    """Return the cached float8 scale that `prepare_to_overwrite` would drop, if there is one.

    A caller that will put the old values back can then restore their scale with `set_float8_scale`.
    """
    return getattr(inner_tensor(tensor), FLOAT8_SCALE, None)


def set_float8_scale(tensor: Tensor, scale: Tensor | None) -> None:
    """Set the cached scale of a float8 weight. Any other tensor is left alone."""
    shard = inner_tensor(tensor)
    if hasattr(shard, FLOAT8_SCALE):
        setattr(shard, FLOAT8_SCALE, scale)
