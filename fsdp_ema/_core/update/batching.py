"""Cutting a list of tensors into batches that fit a bounded scratch buffer.

A *batch* is a list of tensors, or of segments of large tensors, that a kernel works on at once.
A *row* is working memory with one value for each value of a batch, such as a cast copy of it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..torch.tensors import segments

# The most values in a batch on the host, where a batch should stay in cache between its passes.
HOST_BATCH = 1 << 18
# The working memory of a batch on an accelerator, where a batch should outlast a kernel launch.
DEVICE_SCRATCH_BYTES = 64 << 20


class Batches:
    """A plan that cuts large tensors and packs small ones into batches of at most `limit` values.

    The plan depends only on the shapes of `tensors`, so `of` can apply it to the shadow tensors and
    to the live tensors alike.

    Attributes:
        largest: The number of values in the largest batch.
    """

    def __init__(self, tensors: Sequence[Tensor], limit: int) -> None:
        self._limit = limit
        self._large_indices = [
            index for index, tensor in enumerate(tensors) if tensor.numel() > limit
        ]
        self._spans: list[slice] = []  # for each batch, its part of the list of all segments
        self.largest = 0

        batch_start = 0
        batch_size = 0
        for index, segment in enumerate(self._cut_into_segments(tensors)):
            if batch_size + segment.numel() > limit:
                self._spans.append(slice(batch_start, index))
                batch_start = index
                batch_size = 0
            batch_size += segment.numel()
            self.largest = max(self.largest, batch_size)
        self._spans.append(slice(batch_start, None))

    def _cut_into_segments(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return `tensors`, with each tensor that is over the limit replaced by its segments."""
        # This runs at every update, so the small tensors are taken by slices and not one by one.
        all_segments: list[Tensor] = []
        start = 0
        for index in self._large_indices:
            all_segments.extend(tensors[start:index])
            all_segments.extend(segments(tensors[index], self._limit))
            start = index + 1
        all_segments.extend(tensors[start:])
        return all_segments

    def of(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """Return the batches of `tensors`, which must have the shapes that were planned for."""
        all_segments = self._cut_into_segments(tensors)
        return [all_segments[span] for span in self._spans]


def lay_out(flat: Tensor, batch: Sequence[Tensor]) -> list[Tensor]:
    """Return views with the shapes of `batch`, one after another from the start of `flat`."""
    sizes = [segment.numel() for segment in batch]
    parts = flat[: sum(sizes)].split(sizes)
    return [part.view(segment.shape) for part, segment in zip(parts, batch, strict=True)]


class Scratch:
    """Working memory that is shared by kernels that run one after another on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)
        self._repeats_by_table: dict[Tensor, Tensor] = {}

    @property
    def nbytes(self) -> int:
        """The size of the memory that `take` hands out."""
        return len(self._bytes)

    def limit(self, dtype: torch.dtype, rows: int) -> int:
        """Return the most values in a batch, so that `rows` rows of `dtype` fit the working memory.

        On an accelerator that memory is `DEVICE_SCRATCH_BYTES`, and `rows` may also count rows that
        do not come from `take`. On the host the limit is always `HOST_BATCH`.
        """
        if self.device.type == "cpu":
            return HOST_BATCH
        return DEVICE_SCRATCH_BYTES // (dtype.itemsize * rows)

    def take(self, dtype: torch.dtype, rows: int, size: int) -> Tensor:
        """Return a tensor of shape `(rows, size)`. The results of all calls share their memory."""
        needed_bytes = rows * size * dtype.itemsize
        if needed_bytes > len(self._bytes):
            # Grow in place, so that the views which earlier calls returned move along.
            self._bytes.resize_(needed_bytes)
        return self._bytes[:needed_bytes].view(dtype).view(rows, size)

    def repeated(self, table: Tensor, times: int) -> Tensor:
        """Return a tensor that holds the 1-D `table` at least `times` times in a row.

        Kernels only read the result, so all callers with the same table share one tensor.
        """
        repeats = self._repeats_by_table.setdefault(table, table.new_empty(0))
        needed_length = times * len(table)
        if len(repeats) < needed_length:
            repeats.resize_(needed_length)
            repeats.view(times, -1).copy_(table)
        return repeats
