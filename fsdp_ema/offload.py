"""Updating a shadow that lives across the bus from its weights.

The arithmetic always runs on the accelerator. Whichever side is on the host passes through a
staging buffer in batches, on a side stream, so the host only queues work.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import kernels

STAGING_BYTES = 128 << 20


class Route(NamedTuple):
    device: torch.device  # where the arithmetic runs
    shadow_is_remote: bool  # else the weights are


def route(live: torch.device, shadow: torch.device) -> Route | None:
    """How an update is staged, or None if the two are on one device."""
    if live == shadow:
        return None
    return Route(live, True) if shadow.type == "cpu" else Route(shadow, False)


class SideStream:
    """The only part that needs a real accelerator."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api = torch.get_device_module(device)
        self._stream = self._api.Stream(device)

    def submit(self, work: Callable[[], None]) -> None:
        """Queue `work` behind all that the caller has queued so far."""
        self._stream.wait_stream(self._api.current_stream(self._device))
        with self._api.stream(self._stream):
            work()

    def hold_device(self) -> None:
        """Make the caller's later device work wait for what was submitted."""
        self._api.current_stream(self._device).wait_stream(self._stream)

    def hold_host(self) -> None:
        self._stream.synchronize()


class Staged:
    """A kernel whose shadows, or else whose live tensors, are brought to the accelerator."""

    def __init__(
        self,
        shadows: Sequence[Tensor],
        live_dtype: torch.dtype,
        staging: kernels.Scratch,
        make_kernel: Callable[[Sequence[Tensor]], kernels.Kernel],
        shadow_is_remote: bool,
    ) -> None:
        self._shadow_is_remote = shadow_is_remote
        dtype = shadows[0].dtype if shadow_is_remote else live_dtype
        self._batches = kernels.Batches(shadows, STAGING_BYTES // dtype.itemsize)
        (flat,) = staging.take(dtype, 1, self._batches.largest)
        self._work = []
        for batch in self._batches.of(shadows):
            staged = kernels.lay_out(flat, batch)
            self._work.append((batch, staged, make_kernel(staged if shadow_is_remote else batch)))

    def __call__(self, lives: Sequence[Tensor], weight: float, seed: str) -> None:
        for index, batch in enumerate(self._batches.of(lives)):
            shadows, staged, kernel = self._work[index]
            if self._shadow_is_remote:
                torch._foreach_copy_(staged, shadows, non_blocking=True)
                kernel(batch, weight, f"{seed}/{index}")
                torch._foreach_copy_(shadows, staged, non_blocking=True)
            else:
                torch._foreach_copy_(staged, batch, non_blocking=True)
                kernel(staged, weight, f"{seed}/{index}")


class Link:
    """The staged updates of one accelerator, and who has to wait for them."""

    def __init__(self, device: torch.device) -> None:
        self.staging = kernels.Scratch(device)
        self.scratch = kernels.Scratch(device)
        self._stream = SideStream(device)
        # Keeps the weights' memory from being freed and reused while the stream reads it.
        self._reading: list[Sequence[Tensor]] = []
        self._reads_host = False

    def submit(
        self,
        kernel: kernels.Kernel,
        lives: Sequence[Tensor],
        weight: float,
        seed: str,
        on_host: bool,
    ) -> None:
        self._reading.append(lives)
        self._reads_host |= on_host
        self._stream.submit(lambda: kernel(lives, weight, seed))

    def release_weights(self) -> None:
        """After this, whatever writes the weights does so only once they have been read."""
        if self._reads_host:
            self._stream.hold_host()
        elif self._reading:
            self._stream.hold_device()
        self._reading, self._reads_host = [], False

    def finish(self) -> None:
        """After this, the shadow may be read or written from anywhere."""
        self._stream.hold_host()
        self._reading, self._reads_host = [], False

    def __del__(self) -> None:
        self.finish()
