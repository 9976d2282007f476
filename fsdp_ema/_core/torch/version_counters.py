"""Autograd's counts of the in-place writes to a tensor, by which we notice a load."""

from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .dtensor import inner_tensor

_version_of = attrgetter("_version")


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """How often each tensor was written in place, as autograd counts it."""
    return list(map(_version_of, tensors))


def with_versions(tensor: Tensor) -> list[Tensor]:
    """The tensors whose version counters count the writes to `tensor`.

    A write through a DTensor counts on the DTensor, and one through its shard on the shard. A
    tensor that was made in inference mode has no counter.
    """
    return [] if tensor.is_inference() else [tensor, inner_tensor(tensor)]


def share_version(detached: object, parameter: Tensor | None) -> None:
    """`DTensor.detach()` gives its shard a new version counter. Give it the parameter's again."""
    if isinstance(detached, DTensor) and isinstance(parameter, DTensor):
        shard = parameter._local_tensor
        if detached is not parameter and inner_tensor(detached).shape == shard.shape:
            detached._local_tensor = shard.detach()


def count_write(tensors: Iterable[Tensor]) -> None:
    """Our writes go around the version counters. This is how a teacher learns of one."""
    shards = map(inner_tensor, tensors)
    torch.autograd.graph.increment_version([each for each in shards if not each.is_inference()])
