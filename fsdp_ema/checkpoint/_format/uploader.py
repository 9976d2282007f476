"""Copying stored values to a device in large batches, so that a load seldom waits for it."""

import torch
from torch import Tensor

from ..._core.torch import dtensor, overwriting, tensors

# The values that a save or a load moves between a device and the host for each wait.
DEVICE_BATCH_BYTES = 200 << 20
_ALIGNMENT = 16  # the widest dtype's


def _is_staged(into: Tensor) -> bool:
    return not into.is_cpu and not dtensor.is_quantized(into)


def _room_for(into: Tensor) -> int:
    return into.nbytes + -into.nbytes % _ALIGNMENT


class Uploader:
    """Writes host values into tensors anywhere. Call `finish` before anyone else reads those.

    A reader reuses its memory for the next piece, so a copy straight from there would have to be
    waited for. The values go through a pinned buffer instead, and the host waits when that is full.
    """

    def __init__(self) -> None:
        self._total_bytes = self._largest_bytes = 0
        self._buffer: Tensor | None = None
        self._used_bytes = 0
        self._copying: list[Tensor] = []  # both sides of the copies that may still be running

    def expect(self, into: Tensor) -> None:
        """Note a tensor that `copy` is going to write, whole or in parts."""
        if _is_staged(into):
            self._total_bytes += _room_for(into)
            self._largest_bytes = max(self._largest_bytes, _room_for(into))

    def allocate(self) -> None:
        """Take the pinned memory, while a failure still changes nothing."""
        # As in a save, a batch ends with the tensor that fills it.
        size = min(self._total_bytes, DEVICE_BATCH_BYTES + self._largest_bytes)
        if size:
            self._buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, into: Tensor, values: Tensor) -> None:
        if not _is_staged(into) or dtensor.is_quantized(values):
            overwriting.overwrite(into, values)
            return
        assert self._buffer is not None
        if self._used_bytes + into.nbytes > len(self._buffer):
            self.finish()
        room = self._buffer[self._used_bytes : self._used_bytes + into.nbytes]
        staged = tensors.from_bytes(room, into.dtype, into.shape).copy_(values.detach())
        overwriting.overwrite(into, staged, non_blocking=True)
        self._used_bytes += _room_for(into)
        self._copying += into, staged

    def finish(self) -> None:
        overwriting.wait_for_transfers(self._copying)
        self._copying, self._used_bytes = [], 0
