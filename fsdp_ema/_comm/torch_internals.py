"""The private parts of `torch.distributed` that our own gloo group needs."""

import os
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from .._core.torch.private_api import needed_for


@needed_for("A collective call")
def group_facts(group: Any) -> tuple[dist.Store, list[str], timedelta]:
    """A group's store, the types of device whose tensors it can send, and its timeout."""
    kinds = [torch.device(device).type for device in group._device_types]
    timeout = group._get_backend(
        torch.device("cpu" if "cpu" in kinds else kinds[0])
    ).options._timeout
    return dist.distributed_c10d._get_process_group_store(group), kinds, timeout


@needed_for("A gloo group beside the training group")
def lazy_gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Unlike one from `new_group`, it needs only its members, and outlives the default group."""
    kind: Any = dist.ProcessGroup
    with patch.dict(os.environ, TORCH_GLOO_LAZY_INIT="1"):  # it connects a pair at its first use
        backend = dist.ProcessGroupGloo(store, rank, size, timeout)
    group = kind(store, rank, size)
    group._set_default_backend(kind.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), kind.BackendType.GLOO, backend)
    return group
