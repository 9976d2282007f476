"""Plain tensors as segments and as bytes, so that work on any size needs bounded memory.

A *segment* is a view of a part of a tensor that is small enough to work on at once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# The most values in a segment on the host, where the work may cast them to `widest_dtype`.
HOST_SEGMENT = 1 << 17
# The most values in a segment on a device, where the work needs a temporary.
DEVICE_SEGMENT = 1 << 22
# The most values that `flat_segments` takes at a time, on any device.
_FLAT_SEGMENT = 1 << 20


def segments(tensor: Tensor, limit: int) -> Sequence[Tensor]:
    """Return views of at most `limit` values that cover `tensor`, in row-major order.

    The cuts depend on the shape alone, so the segments of tensors of one shape match.
    """
    if tensor.numel() <= limit:
        return [tensor]
    row_size = tensor.numel() // len(tensor)
    rows_per_segment = limit // row_size
    if rows_per_segment > 0:
        return tensor.split(rows_per_segment)
    # Even one row is too large, so cut each row in the same way.
    row_segments: list[Tensor] = []
    for row in tensor.unbind():
        row_segments += segments(row, limit)
    return row_segments


def zip_segments(*tensors: Tensor, limit: int | None = None) -> Iterator[tuple[Tensor, ...]]:
    """Iterate over the matching segments of tensors of one shape.

    With no `limit`, the segments are larger if any of the tensors is on a device.
    """
    if limit is None:
        all_on_host = all(tensor.is_cpu for tensor in tensors)
        limit = HOST_SEGMENT if all_on_host else DEVICE_SEGMENT
    segment_lists = [segments(tensor, limit) for tensor in tensors]
    return zip(*segment_lists, strict=True)


def flat_segments(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the values in row-major order, as contiguous 1-D tensors that are not empty.

    A complex value comes as two real values. The segments may be copies, so only read them.
    """
    for segment in segments(tensor.detach(), _FLAT_SEGMENT):
        if segment.numel() == 0:
            continue
        flat = segment.resolve_conj().reshape(-1).contiguous()
        if flat.is_complex():
            flat = torch.view_as_real(flat).view(-1)
        yield flat


def bounded_copy(into: Tensor, values: Tensor, non_blocking: bool = False) -> None:
    """Do `into.copy_(values)`, with no temporary that grows with the tensors.

    Only one run of bytes can cross from one device to another. For a cast, or another order in
    memory, torch first makes a temporary of the whole tensor. So such a copy goes in segments.
    """
    if into.device == values.device or not _should_transfer_in_segments(into, values):
        into.copy_(values, non_blocking)
        return
    for destination, source in zip_segments(into, values.expand_as(into)):
        destination.copy_(source, non_blocking)


def _should_transfer_in_segments(into: Tensor, values: Tensor) -> bool:
    """Return whether a copy between devices may need a temporary, and can be cut to bound it."""
    for tensor in (into, values):
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return False  # a quantized or sparse tensor has its own way to copy, and cannot be cut
    is_one_run = into.dtype == values.dtype and into.is_contiguous() and values.is_contiguous()
    return not is_one_run


def is_inexact(dtype: torch.dtype) -> bool:
    """Return whether `dtype` is a floating-point or a complex type."""
    return dtype.is_floating_point or dtype.is_complex


def widest_dtype(tensor: Tensor) -> torch.dtype:
    """Return the most precise dtype for computing with the values: float64 or complex128."""
    return torch.complex128 if tensor.is_complex() else torch.float64


def host_buffer(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialized host tensor, for a loop that allocates one after another.

    NumPy allocates the memory. glibc reuses the aligned blocks of `torch.empty` so badly that it
    would hold on to about ten of them.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.empty(nbytes, np.uint8)).view(dtype).view(shape)


def host_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a contiguous copy in new host memory. With no `dtype`, it keeps the tensor's."""
    if dtype is None:
        dtype = tensor.dtype
    copy = host_buffer(tensor.shape, dtype)
    bounded_copy(copy, tensor.detach())
    return copy


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the bytes of the values in row-major order, as a view of `tensor` where possible."""
    values = tensor.detach().contiguous()
    if values.is_conj() or values.is_neg():
        # Torch has only noted the conjugation or the negation, and the memory does not show it.
        values = values.resolve_conj().resolve_neg()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def from_bytes(data: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Return the tensor whose `as_bytes` is `data`: a view, if `data` is aligned for `dtype`."""
    if len(data) == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    is_misaligned = data.data_ptr() % dtype.itemsize or data.storage_offset() % dtype.itemsize
    if is_misaligned:
        data = host_copy(data)
    return data.view(dtype).view(tuple(shape))


def read_all(numbers: Sequence[Tensor]) -> list[Any]:
    """Return `tolist()` of each of some small tensors of one shape, with one wait per device."""
    values_by_index: dict[int, object] = {}
    devices = {tensor.device for tensor in numbers}
    for device in devices:
        indices = [index for index, tensor in enumerate(numbers) if tensor.device == device]
        values = torch.stack([numbers[index] for index in indices]).tolist()
        values_by_index.update(zip(indices, values, strict=True))
    return [values_by_index[index] for index in range(len(numbers))]
