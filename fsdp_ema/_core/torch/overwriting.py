"""Writing into a model's tensors, unseen by autograd and after all work that still reads them."""

from collections.abc import Iterable, Sequence
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .dtensor import FLOAT8_SCALE, inner_tensor
from .foreach import foreach_copy
from .tensors import bounded_copy

_HOST = torch.device("cpu")


def overwrite(into: Tensor, values: Tensor, non_blocking: bool = False) -> None:
    """`into.copy_(values)`, unseen by autograd, and also where `into` is expanded."""
    if into.layout == torch.strided:
        # An in-place write to a parameter would bump its version and break a pending backward.
        into = into.data
        if 0 in into.stride():
            once = tuple(slice(None if stride else 1) for stride in into.stride())
            into, values = into[once], values[once]
    with torch.inference_mode(into.is_inference()):
        bounded_copy(into, values.detach(), non_blocking)


def wait_for_transfers(tensors: Iterable[Tensor]) -> None:
    """After copies among `tensors` that did not block: one wait, if any was to or from the host."""
    devices = {tensor.device for tensor in tensors}
    for device in devices - {_HOST} if _HOST in devices else ():
        torch.get_device_module(device).current_stream(device).synchronize()


def overwrite_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """`overwrite` for each `(into, values)`, with one wait for all that cross the bus."""
    crossing: list[Tensor] = []
    for into, values in pairs:
        overwrite(into, values, non_blocking=True)
        if into.device != values.device:
            crossing += into, values
    wait_for_transfers(crossing)


def copy_planned(into: Sequence[Tensor], values: Sequence[Tensor], crosses_devices: bool) -> None:
    """Copy with one multi-tensor call, or one by one if any tensor changes its device."""
    if crosses_devices:
        overwrite_all(zip(into, values, strict=True))
    else:
        foreach_copy(into, values)


class WeightReader(Protocol):
    def release_weights(self) -> None:
        """After this, whatever writes the weights does so only once they have been read."""


# All averages of the process. An overlapped update still reads a model's weights after it has
# returned. Every write of this package waits for all of them, since it may come from another one.
weight_readers: WeakSet[WeightReader] = WeakSet()


def wait_for_readers() -> None:
    """Make later writes to any model's weights wait for the updates that still read them."""
    for reader in list(weight_readers):
        reader.release_weights()


def prepare_to_overwrite(tensors: Iterable[Tensor]) -> None:
    """Call this before writing into the `local` memory of a model's tensors."""
    wait_for_readers()
    uploading = set()
    for tensor in tensors:
        shard = inner_tensor(tensor)
        if getattr(shard, FLOAT8_SCALE, None) is not None:
            setattr(shard, FLOAT8_SCALE, None)  # torchao then works it out at each gather
        if isinstance(tensor, DTensor) and shard.is_cpu:
            uploading.add(tensor.device_mesh.device_type)
    # Under CPUOffloadPolicy, a queued forward pass is yet to read the host shards.
    for kind in uploading - {"cpu"}:
        torch.get_device_module(kind).synchronize()


def needs_care_before_a_write(tensor: Tensor) -> bool:
    """False if `prepare_to_overwrite` may be given a list without this tensor."""
    shard = inner_tensor(tensor)
    on_accelerator = isinstance(tensor, DTensor) and tensor.device_mesh.device_type != "cpu"
    return hasattr(shard, FLOAT8_SCALE) or (on_accelerator and shard.is_cpu)


def scale_of(tensor: Tensor) -> Tensor | None:
    """What `prepare_to_overwrite` drops, for one who will put the old values back."""
    return getattr(inner_tensor(tensor), FLOAT8_SCALE, None)


def set_scale(tensor: Tensor, scale: Tensor | None) -> None:
    if hasattr(inner_tensor(tensor), FLOAT8_SCALE):
        setattr(inner_tensor(tensor), FLOAT8_SCALE, scale)
