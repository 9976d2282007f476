"""Autograd's version counters, which count in-place writes to a tensor and so reveal a load.

See [Note: the teacher] for the loads that they have to reveal.
"""

from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .dtensor import inner_tensor

_version_of = attrgetter("_version")


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Return how often each tensor was written in place, as autograd counts it."""
    return list(map(_version_of, tensors))  # hot path: a teacher's update reads every counter


def counting_tensors(tensor: Tensor) -> list[Tensor]:
    """Return the tensors whose version counters count the writes to `tensor`.

    These are `tensor` and its shard: a write through a DTensor counts on the DTensor, and a write
    through its shard counts on the shard. A tensor that was made in inference mode has no counter,
    and gives an empty list.
    """
    if tensor.is_inference():
        return []
    return [tensor, inner_tensor(tensor)]


def share_version(detached: object, parameter: Tensor | None) -> None:
    """Make writes to the shard of `detached` count on the shard of `parameter`.

    `detached` is the parameter's value in a state dict. A plain tensor's `detach()` shares the
    version counter, but `DTensor.detach()` gives its shard a new one.
    """
    if not isinstance(detached, DTensor) or not isinstance(parameter, DTensor):
        return
    shard = parameter._local_tensor
    if detached is not parameter and inner_tensor(detached).shape == shard.shape:
        detached._local_tensor = shard.detach()


def count_write(tensors: Iterable[Tensor]) -> None:
    """Raise the version counter of each tensor's shard, so that a teacher learns of our write.

    Our own writes go around the counters, as in `overwriting.overwrite`.
    """
    shards = map(inner_tensor, tensors)
    shards_with_counters = [shard for shard in shards if not shard.is_inference()]
    torch.autograd.graph.increment_version(shards_with_counters)
