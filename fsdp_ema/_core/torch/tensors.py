"""Plain tensors as segments and as bytes, so that work on any size needs bounded memory."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Values that are cast to `widest` at a time.
WIDE_SEGMENT = 1 << 17
# Values that a device works on at a time, where the work needs a temporary.
DEVICE_SEGMENT = 1 << 22


def segments(tensor: Tensor, limit: int) -> Sequence[Tensor]:
    """Views of at most `limit` values that cover `tensor`. They depend on its shape alone."""
    if tensor.numel() <= limit:
        return [tensor]
    if rows := limit // (tensor.numel() // len(tensor)):
        return tensor.split(rows)
    return [segment for row in tensor.unbind() for segment in segments(row, limit)]


def zip_segments(*tensors: Tensor, limit: int | None = None) -> Iterator[tuple[Tensor, ...]]:
    """The matching segments of tensors of one shape. By default a device gets larger ones."""
    if limit is None:
        limit = WIDE_SEGMENT if all(tensor.is_cpu for tensor in tensors) else DEVICE_SEGMENT
    return zip(*(segments(tensor, limit) for tensor in tensors), strict=True)


def bounded_copy(into: Tensor, values: Tensor, non_blocking: bool = False) -> None:
    """`into.copy_(values)`, with no temporary that grows with the tensors.

    Only one run of bytes can cross from one device to another. For a cast, or another order in
    memory, torch first makes a temporary of the whole tensor. So such a copy goes in segments.
    """
    if into.device == values.device or not _needs_a_temporary(into, values):
        into.copy_(values, non_blocking)
        return
    for destination, source in zip_segments(into, values.expand_as(into)):
        destination.copy_(source, non_blocking)


def _needs_a_temporary(into: Tensor, values: Tensor) -> bool:
    for tensor in (into, values):
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
            return False  # a quantized or sparse tensor has its own way to copy, and cannot be cut
    return not (into.dtype == values.dtype and into.is_contiguous() and values.is_contiguous())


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
    copy = host_buffer(tensor.shape, dtype or tensor.dtype)
    bounded_copy(copy, tensor.detach())
    return copy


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


def read_all(numbers: Sequence[Tensor]) -> list[Any]:
    """`tolist()` of each of some small tensors of one shape, with one wait for each device."""
    found: dict[int, Any] = {}
    for device in {each.device for each in numbers}:
        there = [index for index, each in enumerate(numbers) if each.device == device]
        found.update(zip(there, torch.stack([numbers[at] for at in there]).tolist(), strict=True))
    return [found[index] for index in range(len(numbers))]


def flat_segments(tensor: Tensor) -> Iterator[Tensor]:
    for segment in segments(tensor.detach(), 1 << 20):
        if segment.numel():
            flat = segment.resolve_conj().reshape(-1).contiguous()
            yield torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
