"""Telling whether tensors have the same bits, directly or by a hash (a *fingerprint*)."""

from collections.abc import Iterable, Sequence

import torch
import xxhash
from torch import Tensor

from .tensors import as_bytes, flat_segments, read_all, zip_segments

# The integers as which a device reads values of 1 or 2 bytes. Wider values are read as int32.
_WORD_DTYPES = {1: torch.uint8, 2: torch.int16}


def has_values(tensor: Tensor, values: Tensor) -> bool:
    """Return whether `tensor.copy_(values)` would change no bit. The shapes must be equal."""
    for segment, wanted in zip_segments(tensor.detach(), values.detach()):
        if not torch.equal(as_bytes(segment), as_bytes(wanted.to(segment))):
            return False
    return True


def _hash_of(host_segments: Iterable[Tensor]) -> int:
    """Return one hash of the bytes of all the segments, in their order."""
    digest = 0
    for segment in host_segments:
        digest = xxhash.xxh3_64_intdigest(as_bytes(segment).numpy().data, seed=digest)
    return digest


def _in_float32_if_exact(values: Tensor) -> Tensor:
    """Return the float `values` in float32, or unchanged if that cast would round any of them."""
    as_float32 = values.float()
    is_exact = values.itemsize <= 4 or torch.equal(as_float32.to(values.dtype), values)
    return as_float32 if is_exact else values


def value_fingerprint(tensor: Tensor) -> int:
    """Return a hash of float values that is the same on every device, and after an exact cast."""
    return _hash_of(_in_float32_if_exact(segment.cpu()) for segment in flat_segments(tensor))


def _device_sums(tensor: Tensor) -> Tensor:
    """Return three checksums of the tensor's bits, computed on its device.

    The bits are read as integers, or *words*. The sum of all words ignores their order, so every
    second word and every third word are summed too.
    """
    word_dtype = _WORD_DTYPES.get(tensor.itemsize, torch.int32)
    total = torch.zeros(3, dtype=torch.int64, device=tensor.device)
    for (segment,) in zip_segments(tensor.detach()):
        words = as_bytes(segment).view(word_dtype).long()
        sums = torch.stack([words[::step].sum() for step in (1, 2, 3)])
        total = total * 31 + sums  # the factor makes the order of the segments count
    return total


def fingerprints(tensors: Sequence[Tensor]) -> list[int]:
    """Return a hash of each tensor's bits, with one wait for each device.

    Each hash is computed where its tensor lives, and the host uses another method than a device.
    So only hashes from the same kind of device can be compared.
    """
    on_devices = [tensor for tensor in tensors if not tensor.is_cpu]
    device_sums = iter(read_all([_device_sums(tensor) for tensor in on_devices]))
    hashes = []
    for tensor in tensors:
        if tensor.is_cpu:
            hashes.append(_hash_of(flat_segments(tensor)))
        else:
            hashes.append(hash(tuple(next(device_sums))))
    return hashes


def fingerprint(tensor: Tensor) -> int:
    """Return the hash that `fingerprints` gives one tensor."""
    return fingerprints([tensor])[0]
