"""Offload: updating a shadow that is on another device than its weights.

[Note: offload]
The arithmetic always runs on the accelerator. The *remote* side is the one that is not there.
Most often that is a shadow on the host, but it may also be the weights. The *staging buffer* is
memory on the accelerator, in two halves.

The remote side passes through the two halves in turn, one batch at a time. The upload stream copies
a batch into a half and runs the kernel. If the shadow is remote, the download stream then copies
the result back. So while one half is uploaded and averaged, the other half is downloaded.

Both streams are side streams, and the host only queues their work. An update may therefore still
be running when its call has returned. Whoever writes the weights must first call `release_weights`,
and whoever uses the shadow must first call `finish`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from . import batching
from .batching import Batches, Scratch
from .interface import Kernel, Move

# The size of the staging buffer, with both of its halves.
STAGING_BYTES = 128 << 20


class Route(NamedTuple):
    """The place where an offloaded update runs, and the side that has to be brought there."""

    device: torch.device  # where the arithmetic runs
    shadow_is_remote: bool  # if False, the weights are remote


def route_between(live_device: torch.device, shadow_device: torch.device) -> Route | None:
    """Return the route of an update, or None if the weights and the shadow are on one device."""
    if live_device == shadow_device:
        return None
    if shadow_device.type == "cpu":
        return Route(live_device, shadow_is_remote=True)
    return Route(shadow_device, shadow_is_remote=False)


class Transfer(NamedTuple):
    """A part of the shadow in host memory, and its place in the staging buffer."""

    host: Tensor
    staged: Tensor


class TransferStreams:
    """The side streams and the staging buffer of one accelerator. See [Note: offload].

    Attributes:
        halves: The two halves of the staging buffer.
        scratch: The working memory of the kernels that run on the upload stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._device_module = torch.get_device_module(device)
        self.halves = (Scratch(device), Scratch(device))
        self.scratch = Scratch(device)
        self._upload_stream = self._device_module.Stream(device)
        self._download_stream = self._device_module.Stream(device)
        # For each half: the event at the end of its last download. The half is free after that.
        self._download_events: list[torch.Event | None] = [None, None]
        # The live shards that the upload stream may still be reading. These references keep their
        # memory from being freed and reused meanwhile.
        self._lives_being_read: list[Sequence[Tensor]] = []

    def begin(self, lives: Sequence[Tensor]) -> None:
        """Start an update from `lives`, behind the caller's queued work such as the optimizer's."""
        self._lives_being_read.append(lives)
        self._upload_stream.wait_stream(self._device_module.current_stream(self._device))

    def uploading(self, half: int) -> AbstractContextManager[None]:
        """Return the context whose work fills and averages a half, once that half is free."""
        if self._download_events[half] is not None:
            self._upload_stream.wait_event(self._download_events[half])
        return self._device_module.stream(self._upload_stream)

    def download(self, half: int, transfers: Sequence[Transfer]) -> None:
        """Queue the copies from a half back to the host, behind the work of the upload stream."""
        self._download_stream.wait_stream(self._upload_stream)
        with self._device_module.stream(self._download_stream):
            for host, staged in transfers:
                host.copy_(staged, non_blocking=True)
        # If the average is dropped now, the allocator must not hand out this half too early. All
        # staged tensors are views of the half, so it is enough to record one of them.
        transfers[0].staged.record_stream(self._download_stream)
        self._download_events[half] = self._download_stream.record_event()

    def release_weights(self) -> None:
        """Make any later write to the weights wait until the queued updates have read them."""
        if any(lives[0].is_cpu for lives in self._lives_being_read):
            # Weights on the host are written by the host, so the host itself has to wait.
            self._upload_stream.synchronize()
        elif self._lives_being_read:
            self._device_module.current_stream(self._device).wait_stream(self._upload_stream)
        self._lives_being_read = []

    def finish(self) -> None:
        """Wait for the queued updates, so that the shadow may be read or written from anywhere."""
        self.release_weights()
        if any(event is not None for event in self._download_events):
            self._download_stream.synchronize()
        self._download_events = [None, None]


def _plan_transfers(host_shadows: Sequence[Tensor], flat_half: Tensor) -> list[Transfer]:
    """Return the transfers between a batch of shadows and a half of the staging buffer.

    Shadows that follow each other in host memory are joined into one transfer.
    """
    runs: list[Tensor] = []
    for shadow in host_shadows:
        if runs and _are_adjacent(runs[-1], shadow):
            joined_length = runs[-1].numel() + shadow.numel()
            runs[-1] = runs[-1].as_strided((joined_length,), (1,))
        else:
            runs.append(shadow)
    staged_runs = batching.lay_out(flat_half, runs)
    return [Transfer(run, staged) for run, staged in zip(runs, staged_runs, strict=True)]


def _are_adjacent(first: Tensor, second: Tensor) -> bool:
    """Return whether both tensors are contiguous, and `second` follows `first` in one storage."""
    share_storage = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    follows = first.data_ptr() + first.nbytes == second.data_ptr()
    return share_storage and follows and first.is_contiguous() and second.is_contiguous()


class _StagedBatch(NamedTuple):
    """One batch of an offloaded update."""

    staged: list[Tensor]  # views of the batch's half, with the shapes of the batch
    shadow_transfers: list[Transfer]  # empty if the weights are remote, and not the shadow
    kernel: Kernel  # updates `staged` if the shadow is remote, and else the shadow itself


class OffloadKernel:
    """A `Kernel` that brings the remote side to the accelerator, and runs another kernel there.

    See [Note: offload].

    Args:
        shadows: The shards to update, which all have one dtype.
        live_dtype: The dtype of their live tensors.
        streams: The streams and the staging buffer of the accelerator.
        make_kernel: Returns the kernel for one batch of shadows that are on the accelerator.
        shadow_is_remote: Whether the shadows are staged. If False, the live tensors are.
    """

    def __init__(
        self,
        shadows: Sequence[Tensor],
        live_dtype: torch.dtype,
        streams: TransferStreams,
        make_kernel: Callable[[Sequence[Tensor]], Kernel],
        shadow_is_remote: bool,
    ) -> None:
        self._streams = streams
        staged_dtype = shadows[0].dtype if shadow_is_remote else live_dtype
        values_in_half = STAGING_BYTES // 2 // staged_dtype.itemsize
        self._batches = Batches(shadows, values_in_half)

        self._staged_batches = []
        for index, shadow_batch in enumerate(self._batches.of(shadows)):
            half = streams.halves[index % 2]
            (flat_half,) = half.take(staged_dtype, rows=1, size=self._batches.largest)
            staged = batching.lay_out(flat_half, shadow_batch)
            if shadow_is_remote:
                transfers = _plan_transfers(shadow_batch, flat_half)
                kernel = make_kernel(staged)
            else:
                transfers = []
                kernel = make_kernel(shadow_batch)
            self._staged_batches.append(_StagedBatch(staged, transfers, kernel))

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        self._streams.begin(lives)
        for index, live_batch in enumerate(self._batches.of(lives)):
            batch = self._staged_batches[index]
            half = index % 2
            batch_move = move._replace(seed=f"{move.seed}/{index}")
            if batch.shadow_transfers:
                self._update_remote_shadows(batch, half, live_batch, batch_move)
            else:
                self._update_from_remote_lives(batch, half, live_batch, batch_move)

    def _update_remote_shadows(
        self, batch: _StagedBatch, half: int, lives: Sequence[Tensor], move: Move
    ) -> None:
        """Queue the upload of a batch of shadows, their update, and their download."""
        with self._streams.uploading(half):
            for host, staged in batch.shadow_transfers:
                staged.copy_(host, non_blocking=True)
            batch.kernel(lives, move)
        self._streams.download(half, batch.shadow_transfers)

    def _update_from_remote_lives(
        self, batch: _StagedBatch, half: int, lives: Sequence[Tensor], move: Move
    ) -> None:
        """Queue the upload of a batch of live tensors, and the update of their shadows."""
        with self._streams.uploading(half):
            for live, staged in zip(lives, batch.staged, strict=True):
                staged.copy_(live, non_blocking=True)
            batch.kernel(batch.staged, move)
