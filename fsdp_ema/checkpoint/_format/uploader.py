"""Copying stored values to a device in large batches, so that a load seldom waits for it."""

import torch
from torch import Tensor

from ..._core.torch import dtensor, overwriting, tensors

# How many bytes a save or a load moves between a device and the host for each wait.
DEVICE_BATCH_BYTES = 200 << 20
# Each tensor starts in the pinned buffer at a multiple of the size of the widest dtype.
_ALIGNMENT = 16


def _needs_pinned_buffer(into: Tensor) -> bool:
    """Return whether `into` is a plain tensor on a device. Others are written directly."""
    return not into.is_cpu and not dtensor.is_quantized(into)


def _aligned_bytes(tensor: Tensor) -> int:
    """Return the tensor's size in bytes, rounded up to a multiple of `_ALIGNMENT`."""
    padding = -tensor.nbytes % _ALIGNMENT
    return tensor.nbytes + padding


class Uploader:
    """Copies host values into tensors on any device.

    A reader reuses its memory for the next piece, so the host would have to wait for each copy that
    went straight from that memory to a device. The values go through a pinned buffer instead, and
    the host waits only when the buffer is full.

    Call `expect` for every destination, then `allocate`, then `copy`. Call `finish` before anything
    else reads the destinations.
    """

    def __init__(self) -> None:
        self._total_bytes = 0  # of all expected tensors that need the buffer
        self._largest_bytes = 0  # of the largest such tensor
        self._buffer: Tensor | None = None
        self._used_bytes = 0
        self._in_flight: list[Tensor] = []  # both sides of the copies that may still be running

    def expect(self, into: Tensor) -> None:
        """Note a tensor that `copy` is going to write, whole or in parts."""
        if _needs_pinned_buffer(into):
            self._total_bytes += _aligned_bytes(into)
            self._largest_bytes = max(self._largest_bytes, _aligned_bytes(into))

    def allocate(self) -> None:
        """Allocate the pinned buffer. A load calls this while a failure still changes nothing."""
        # As in a save, a batch ends with the tensor that takes it past `DEVICE_BATCH_BYTES`.
        size = min(self._total_bytes, DEVICE_BATCH_BYTES + self._largest_bytes)
        if size:
            self._buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, into: Tensor, values: Tensor) -> None:
        """Start to copy the host tensor `values` to `into`. The caller may then reuse `values`."""
        if not _needs_pinned_buffer(into) or dtensor.is_quantized(values):
            overwriting.overwrite(into, values)
            return
        assert self._buffer is not None
        if self._used_bytes + into.nbytes > len(self._buffer):
            self.finish()
        pinned_bytes = self._buffer[self._used_bytes : self._used_bytes + into.nbytes]
        pinned = tensors.from_bytes(pinned_bytes, into.dtype, into.shape)
        pinned.copy_(values.detach())
        overwriting.overwrite(into, pinned, non_blocking=True)
        self._used_bytes += _aligned_bytes(into)
        self._in_flight += [into, pinned]

    def finish(self) -> None:
        """Wait for all copies that were started, which frees the buffer for the next batch."""
        overwriting.wait_for_transfers(self._in_flight)
        self._in_flight = []
        self._used_bytes = 0
