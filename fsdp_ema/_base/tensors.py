"""Work on plain tensors of any size in bounded memory: pieces, hashes and bad values."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from . import internals

# Values that are cast to `widest` at a time.
WIDE_PIECE = 1 << 17
_HOST = torch.device("cpu")


def pieces(tensor: Tensor, limit: int) -> Sequence[Tensor]:
    """Views of at most `limit` values that cover `tensor`. They depend on its shape alone."""
    if tensor.numel() <= limit:
        return [tensor]
    if rows := limit // (tensor.numel() // len(tensor)):
        return tensor.split(rows)
    return [piece for row in tensor.unbind() for piece in pieces(row, limit)]


def in_step(*tensors: Tensor, limit: int = WIDE_PIECE) -> Iterator[tuple[Tensor, ...]]:
    """The matching pieces of tensors of one shape."""
    return zip(*(pieces(tensor, limit) for tensor in tensors), strict=True)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def widest(tensor: Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64


def host_buffer(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor, for loops that make one after another.

    glibc reuses the aligned blocks of `torch.empty` so badly that it would hold on to about ten.
    """
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def host_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy in host memory of its own."""
    return host_buffer(tensor.shape, dtype or tensor.dtype).copy_(tensor.detach())


def as_bytes(tensor: Tensor) -> Tensor:
    """The bytes of the values in row-major order. They share memory where they can."""
    flat = tensor.detach().contiguous()
    if flat.is_conj() or flat.is_neg():
        flat = flat.resolve_conj().resolve_neg()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def from_bytes(data: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """The reverse of `as_bytes`."""
    if not len(data):
        return torch.empty(shape, dtype=dtype, device="cpu")
    if data.data_ptr() % dtype.itemsize or data.storage_offset() % dtype.itemsize:
        data = host_copy(data)
    return data.view(dtype).view(tuple(shape))


def overwrite(into: Tensor, values: Tensor, non_blocking: bool = False) -> None:
    """`into.copy_(values)`, unseen by autograd, and also where `into` is expanded."""
    if into.layout == torch.strided:
        # An in-place write to a parameter would bump its version and break a pending backward.
        into = into.data
        if 0 in into.stride():
            once = tuple(slice(None if stride else 1) for stride in into.stride())
            into, values = into[once], values[once]
    with torch.inference_mode(into.is_inference()):
        into.copy_(values.detach(), non_blocking)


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


def read_all(numbers: Sequence[Tensor]) -> list[Any]:
    """`tolist()` of each of some small tensors of one shape, with one wait for each device."""
    found: dict[int, Any] = {}
    for device in {each.device for each in numbers}:
        there = [index for index, each in enumerate(numbers) if each.device == device]
        found.update(zip(there, torch.stack([numbers[at] for at in there]).tolist(), strict=True))
    return [found[index] for index in range(len(numbers))]


def has_values(tensor: Tensor, values: Tensor) -> bool:
    """Whether `tensor.copy_(values)` would change nothing. The shapes must be equal."""
    for ours, theirs in in_step(tensor.detach(), values.detach(), limit=1 << 22):
        if not torch.equal(as_bytes(ours), as_bytes(theirs.to(ours))):
            return False
    return True


def _flat_pieces(tensor: Tensor) -> Iterator[Tensor]:
    for piece in pieces(tensor.detach(), 1 << 20):
        if piece.numel():
            flat = piece.resolve_conj().reshape(-1).contiguous()
            yield torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def _host_fingerprint(tensor: Tensor) -> int:
    total = 0
    for piece in _flat_pieces(tensor):
        total = xxhash.xxh3_64_intdigest(as_bytes(piece).numpy().data, total)
    return total


def _device_sums(tensor: Tensor) -> Tensor:
    """Sums of the bits, with no copy. Those of every second and third word tell the order too."""
    data = as_bytes(tensor)
    words = (
        data.view(torch.int16 if tensor.itemsize == 2 else torch.int32)
        if tensor.itemsize > 1
        else data
    )
    return torch.stack([words[::step].sum(dtype=torch.int64) for step in (1, 2, 3)])


def fingerprints(tensors: Sequence[Tensor]) -> list[int]:
    """A hash of each tensor's bits, computed where it lives. It depends on the kind of device."""
    sums = iter(read_all([_device_sums(each) for each in tensors if not each.is_cpu]))
    return [_host_fingerprint(each) if each.is_cpu else hash(tuple(next(sums))) for each in tensors]


def fingerprint(tensor: Tensor) -> int:
    return fingerprints([tensor])[0]


def known_sound(tensors: Sequence[tuple[Tensor, torch.dtype]]) -> list[bool]:
    """Which tensors on a device have no `flaw` in the dtype beside them, with a single wait."""
    by_kind: dict[object, list[int]] = {}
    for index, (tensor, _) in enumerate(tensors):
        if (
            not tensor.is_cpu
            and tensor.is_floating_point()
            and tensor.itemsize > 1
            and tensor.numel()
        ):
            by_kind.setdefault((tensor.device, tensor.dtype), []).append(index)
    sound = [False] * len(tensors)
    for indices in by_kind.values():
        largest = internals.foreach_largest([tensors[index][0].detach() for index in indices])
        for index, size in zip(indices, read_all(largest), strict=True):
            sound[index] = size <= torch.finfo(tensors[index][1]).max
    return sound


def flaw(tensor: Tensor, dtype: torch.dtype | None = None) -> str | None:
    """The worst of "nan", "overflow" (on a cast to `dtype`) and "inf" that the values have."""
    if not is_inexact(tensor.dtype):
        return None
    uncast = dtype in (None, tensor.dtype) and tensor.itemsize > 1 and not tensor.is_complex()
    if uncast and math.isfinite(tensor.detach().sum()):  # the usual case, in one quick pass
        return None
    dtype, found = dtype or tensor.dtype, set()
    for piece in _flat_pieces(tensor):
        wide = piece.float() if piece.itemsize < 2 else piece
        if torch.stack(torch.aminmax(wide)).to(dtype).to(torch.complex128).isfinite().all():
            continue
        if wide.isnan().any():
            return "nan"
        # Masks are often filled with the extreme value, which means what infinity means.
        extreme = wide.abs() >= torch.finfo(piece.dtype).max
        overflows = (wide.to(dtype).isinf() & ~extreme).any()
        found.add("overflow" if overflows else "inf")
    return max(found, default=None)


def shows_divergence(found: str | None, is_buffer: bool) -> bool:
    """Whether a `flaw` means that training diverged. A buffer may be a mask of infinities."""
    return found == "nan" or (found == "inf" and not is_buffer)


def squared_distance(average: Tensor, live: Tensor, is_buffer: bool) -> Tensor:
    """The squared norms of `average - live`, of `live` and of `average`, on the device of `live`.

    Where a buffer has the same infinity in both, it is a mask, and is left out.
    """
    total = torch.zeros(3, dtype=torch.float64, device=live.device)
    for pair in in_step(average, live, limit=WIDE_PIECE if live.is_cpu else 1 << 24):
        ours, theirs = (piece.to(live.device).to(widest(live)) for piece in pair)
        if is_buffer:
            mask = ours.isinf() & (ours == theirs)
            ours, theirs = ours.masked_fill(mask, 0), theirs.masked_fill(mask, 0)
        norms = [torch.linalg.vector_norm(each) for each in (ours - theirs, theirs, ours)]
        total += torch.stack(norms).square()
    return total
