"""Cutting a list of tensors into batches that fit a bounded scratch buffer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..torch.tensors import segments

# Values in one batch. On the host a batch should stay in cache between its passes; on an
# accelerator it should outlast a kernel launch.
HOST_BATCH = 1 << 18
DEVICE_SCRATCH_BYTES = 64 << 20


class Batches:
    """Cuts large tensors and packs small ones into batches of at most `limit` values."""

    def __init__(self, tensors: Sequence[Tensor], limit: int) -> None:
        self._limit = limit
        self._large = [index for index, tensor in enumerate(tensors) if tensor.numel() > limit]
        self._spans: list[slice] = []
        self.largest = 0
        start = size = 0
        for index, segment in enumerate(self._cut(tensors)):
            if size + segment.numel() > limit:
                self._spans.append(slice(start, index))
                start, size = index, 0
            size += segment.numel()
            self.largest = max(self.largest, size)
        self._spans.append(slice(start, None))

    def _cut(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        cut: list[Tensor] = []
        start = 0
        for index in self._large:
            cut += [*tensors[start:index], *segments(tensors[index], self._limit)]
            start = index + 1
        return [*cut, *tensors[start:]]

    def of(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """The batches of any tensors with the shapes first given."""
        cut = self._cut(tensors)
        return [cut[span] for span in self._spans]


def lay_out(flat: Tensor, batch: Sequence[Tensor]) -> list[Tensor]:
    """Views of the start of `flat`, one after another, with the shapes of `batch`."""
    sizes = [segment.numel() for segment in batch]
    parts = flat[: sum(sizes)].split(sizes)
    return [part.view(segment.shape) for part, segment in zip(parts, batch, strict=True)]


class Scratch:
    """Working memory for kernels that run one after another on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)
        self._repeats: dict[Tensor, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return len(self._bytes)

    def limit(self, dtype: torch.dtype, rows: int) -> int:
        """The most values in a batch that needs `rows` buffers of `dtype`."""
        on_device = DEVICE_SCRATCH_BYTES // (dtype.itemsize * rows)
        return HOST_BATCH if self.device.type == "cpu" else on_device

    def take(self, dtype: torch.dtype, rows: int, size: int) -> Tensor:
        needed = rows * size * dtype.itemsize
        if needed > len(self._bytes):
            self._bytes.resize_(needed)  # in place, so that views taken earlier move along
        return self._bytes[:needed].view(dtype).view(rows, size)

    def repeated(self, table: Tensor, times: int) -> Tensor:
        """`table`, repeated at least so many `times`. Kernels only read it, and so share it."""
        repeats = self._repeats.setdefault(table, table.new_empty(0))
        if len(repeats) < times * len(table):
            repeats.resize_(times * len(table)).view(times, -1).copy_(table)
        return repeats
