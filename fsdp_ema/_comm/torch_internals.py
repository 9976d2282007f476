"""The parts of `torch.distributed` that are private, or that differ between its versions."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.torch.private_api import needed_for

# Whether gloo can connect a pair of ranks at the pair's first use. Before torch 2.8, a new group
# connects each rank with every other at once.
GLOO_CONNECTS_LAZILY = torch.__version__ >= "2.8"


class GroupFacts(NamedTuple):
    """The private properties of a process group that we need."""

    store: dist.Store
    device_types: list[str]  # of the tensors that the group can send
    timeout: timedelta


@needed_for("A collective call")
def group_facts(group: Any) -> GroupFacts:
    """Read a process group's store, device types and timeout from its private attributes."""
    device_types = [torch.device(device).type for device in group._device_types]
    # Each backend has a timeout of its own. Take the CPU's, if the group has a backend for it.
    backend_device_type = "cpu" if "cpu" in device_types else device_types[0]
    timeout = group._get_backend(torch.device(backend_device_type)).options._timeout
    store = dist.distributed_c10d._get_process_group_store(group)
    return GroupFacts(store, device_types, timeout)


@needed_for("A second connection to the store")
def unblocked_store(store: Any) -> dist.Store:
    """Return a way into `store` that still answers while another thread waits on `store`.

    The result may lack the key prefix of `store`, so use it only with keys that are new.
    """
    if hasattr(store, "clone"):
        return store.clone()
    # torch 2.7 has no `clone`. Only a TCPStore blocks, since its waits occupy its one socket.
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return dist.TCPStore(store.host, store.port, is_master=False)
    return store


def all_gather_single(everything: Tensor, own: Tensor, group: dist.ProcessGroup | None) -> None:
    """Collective. Gather each rank's tensor `own` into the one tensor `everything`.

    torch 2.13 renamed this call, and warns of the old name.
    """
    gather = getattr(dist, "all_gather_single", None)
    if gather is None:
        gather = dist.all_gather_into_tensor
    gather(everything, own, group)


@contextmanager
def _environment_variable(name: str, value: str) -> Iterator[None]:
    """Set one environment variable inside the block, and touch no other.

    `mock.patch.dict` would briefly unset all variables, while NCCL's threads are running.
    """
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@needed_for("A gloo group beside the training group")
def lazy_gloo_group(
    store: dist.Store, rank: int, size: int, timeout: timedelta
) -> dist.ProcessGroup:
    """Return a gloo group that connects each pair of ranks at its first use, if gloo can.

    The group is not registered with torch. So unlike a group from `new_group`, it is made by its
    members alone, and it outlives the default group.
    """
    group_class: Any = dist.ProcessGroup
    with _environment_variable("TORCH_GLOO_LAZY_INIT", "1"):
        backend = dist.ProcessGroupGloo(store, rank, size, timeout)
    group = group_class(store, rank, size)
    group._set_default_backend(group_class.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), group_class.BackendType.GLOO, backend)
    return group
