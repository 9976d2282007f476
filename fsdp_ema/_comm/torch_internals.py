"""The parts of `torch.distributed` that are private, or that differ between its versions."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.torch.private_api import needed_for


@needed_for("A collective call")
def group_facts(group: Any) -> tuple[dist.Store, list[str], timedelta]:
    """A group's store, the types of device whose tensors it can send, and its timeout."""
    kinds = [torch.device(device).type for device in group._device_types]
    timeout = group._get_backend(
        torch.device("cpu" if "cpu" in kinds else kinds[0])
    ).options._timeout
    return dist.distributed_c10d._get_process_group_store(group), kinds, timeout


def all_gather_single(everything: Tensor, own: Tensor, group: dist.ProcessGroup | None) -> None:
    """Gather into one tensor. torch 2.13 renamed this call, and warns of the old name."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(everything, own, group)


@contextmanager
def _environment_variable(name: str, value: str) -> Iterator[None]:
    """Set one variable for a while. `patch.dict` would unset all, while NCCL's threads run."""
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
def lazy_gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Unlike one from `new_group`, it needs only its members, and outlives the default group."""
    kind: Any = dist.ProcessGroup
    with _environment_variable("TORCH_GLOO_LAZY_INIT", "1"):  # it connects a pair at its first use
        backend = dist.ProcessGroupGloo(store, rank, size, timeout)
    group = kind(store, rank, size)
    group._set_default_backend(kind.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), kind.BackendType.GLOO, backend)
    return group
