"""Telling whether tensors have the same bits, directly or by a hash."""

from collections.abc import Iterable, Sequence

import torch
import xxhash
from torch import Tensor

from .tensors import as_bytes, flat_segments, read_all, zip_segments


def has_values(tensor: Tensor, values: Tensor) -> bool:
    """Whether `tensor.copy_(values)` would change nothing. The shapes must be equal."""
    for ours, theirs in zip_segments(tensor.detach(), values.detach()):
        if not torch.equal(as_bytes(ours), as_bytes(theirs.to(ours))):
            return False
    return True


def _hash_of(host_segments: Iterable[Tensor]) -> int:
    total = 0
    for segment in host_segments:
        total = xxhash.xxh3_64_intdigest(as_bytes(segment).numpy().data, total)
    return total


def _host_fingerprint(tensor: Tensor) -> int:
    return _hash_of(flat_segments(tensor))


def _in_float32_if_exact(values: Tensor) -> Tensor:
    as_float32 = values.float()
    is_exact = values.itemsize <= 4 or torch.equal(as_float32.to(values.dtype), values)
    return as_float32 if is_exact else values


def value_fingerprint(tensor: Tensor) -> int:
    """Return a hash of float values that is the same on every device, and after an exact cast."""
    return _hash_of(_in_float32_if_exact(segment.cpu()) for segment in flat_segments(tensor))


def _device_sums(tensor: Tensor) -> Tensor:
    """Three sums of the bits. Those of every second and third word tell the order too."""
    word_dtype = {1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32)
    total = torch.zeros(3, dtype=torch.int64, device=tensor.device)
    for (segment,) in zip_segments(tensor.detach()):
        words = as_bytes(segment).view(word_dtype).long()
        sums = torch.stack([words[::step].sum() for step in (1, 2, 3)])
        total = total * 31 + sums  # the factor tells the order of the segments
    return total


def fingerprints(tensors: Sequence[Tensor]) -> list[int]:
    """A hash of each tensor's bits, computed where it lives. It depends on the kind of device."""
    sums = iter(read_all([_device_sums(each) for each in tensors if not each.is_cpu]))
    return [_host_fingerprint(each) if each.is_cpu else hash(tuple(next(sums))) for each in tensors]


def fingerprint(tensor: Tensor) -> int:
    return fingerprints([tensor])[0]
