"""Offload: updating a shadow that is on another device than its weights.

The arithmetic always runs on the accelerator. Whichever side is on the host passes through the
two halves of a staging buffer in turn, on side streams, so the host only queues work. While one
half is uploaded and averaged, the other is downloaded.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import batching
from .batching import Batches, Scratch
from .interface import Kernel, Move

STAGING_BYTES = 128 << 20


class Route(NamedTuple):
    device: torch.device  # where the arithmetic runs
    shadow_is_remote: bool  # else the weights are


def route_between(live: torch.device, shadow: torch.device) -> Route | None:
    """How an update is staged, or None if the two are on one device."""
    if live == shadow:
        return None
    return Route(live, True) if shadow.type == "cpu" else Route(shadow, False)


class TransferStreams:
    """The side streams and staging memory of one accelerator, and who has to wait for them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self.halves = Scratch(device), Scratch(device)
        self.scratch = Scratch(device)
        self._up, self._down = self._api.Stream(device), self._api.Stream(device)
        self._downloaded: list[Any] = [None, None]  # for each half, the event that frees it
        # Keeps the weights' memory from being freed and reused while a stream reads it.
        self._reading: list[Sequence[Tensor]] = []

    def begin(self, lives: Sequence[Tensor]) -> None:
        """Put what follows behind all that the caller has queued, such as the optimizer's step."""
        self._reading.append(lives)
        self._up.wait_stream(self._api.current_stream(self._device))

    def uploading(self, half: int) -> Any:
        """A block whose work fills `half`, and averages it."""
        if self._downloaded[half] is not None:
            self._up.wait_event(self._downloaded[half])
        return self._api.stream(self._up)

    def download(self, half: int, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._down.wait_stream(self._up)
        with self._api.stream(self._down):
            for host, staged in pairs:
                host.copy_(staged, non_blocking=True)
        # If the average is dropped now, the allocator must not hand this memory out too early.
        pairs[0][1].record_stream(self._down)
        self._downloaded[half] = self._down.record_event()

    def release_weights(self) -> None:
        """After this, whatever writes the weights does so only once they have been read."""
        if any(lives[0].is_cpu for lives in self._reading):
            self._up.synchronize()
        elif self._reading:
            self._api.current_stream(self._device).wait_stream(self._up)
        self._reading = []

    def finish(self) -> None:
        """After this, the shadow may be read or written from anywhere."""
        self.release_weights()
        if any(event is not None for event in self._downloaded):
            self._down.synchronize()
        self._downloaded = [None, None]


def _joined(hosts: Sequence[Tensor], flat: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each run of neighbours in host memory as one tensor, with its place in `flat`."""
    runs: list[Tensor] = []
    for host in hosts:
        last = runs[-1] if runs else host
        same_slab = last.untyped_storage().data_ptr() == host.untyped_storage().data_ptr()
        follows = last.data_ptr() + last.nbytes == host.data_ptr()
        if same_slab and follows and last.is_contiguous() and host.is_contiguous():
            runs[-1] = last.as_strided((last.numel() + host.numel(),), (1,))
        else:
            runs.append(host)
    return list(zip(runs, batching.lay_out(flat, runs), strict=True))


class OffloadKernel:
    """A kernel whose shadows, or else whose live tensors, are brought to the accelerator."""

    def __init__(
        self,
        shadows: Sequence[Tensor],
        live_dtype: torch.dtype,
        streams: TransferStreams,
        make_kernel: Callable[[Sequence[Tensor]], Kernel],
        shadow_is_remote: bool,
    ) -> None:
        self._streams = streams
        dtype = shadows[0].dtype if shadow_is_remote else live_dtype
        self._batches = Batches(shadows, STAGING_BYTES // 2 // dtype.itemsize)
        self._work = []
        for index, batch in enumerate(self._batches.of(shadows)):
            (flat,) = streams.halves[index % 2].take(dtype, 1, self._batches.largest)
            staged = batching.lay_out(flat, batch)
            transfers = _joined(batch, flat) if shadow_is_remote else []
            self._work.append((staged, transfers, make_kernel(staged if transfers else batch)))

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        self._streams.begin(lives)
        for index, batch in enumerate(self._batches.of(lives)):
            staged, transfers, kernel = self._work[index]
            with self._streams.uploading(index % 2):
                for host, on_device in transfers or zip(batch, staged, strict=True):
                    on_device.copy_(host, non_blocking=True)
                kernel(batch if transfers else staged, move._replace(seed=f"{move.seed}/{index}"))
            if transfers:
                self._streams.download(index % 2, transfers)
