"""One update: the groups of tensors, their kernels, and the way across the bus for offload."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import sharding
from .._model.scan import Entry
from .._model.watch import Watch
from . import kernels

# Updating a shadow that lives across the bus from its weights.
#
# The arithmetic always runs on the accelerator. Whichever side is on the host passes through the
# two halves of a staging buffer in turn, on side streams, so the host only queues work. While one
# half is uploaded and averaged, the other is downloaded.


STAGING_BYTES = 128 << 20


class Route(NamedTuple):
    device: torch.device  # where the arithmetic runs
    shadow_is_remote: bool  # else the weights are


def route_between(live: torch.device, shadow: torch.device) -> Route | None:
    """How an update is staged, or None if the two are on one device."""
    if live == shadow:
        return None
    return Route(live, True) if shadow.type == "cpu" else Route(shadow, False)


class Bus:
    """The side streams and staging memory of one accelerator, and who has to wait for them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self.halves = kernels.Scratch(device), kernels.Scratch(device)
        self.scratch = kernels.Scratch(device)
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
    return list(zip(runs, kernels.lay_out(flat, runs), strict=True))


class Staged:
    """A kernel whose shadows, or else whose live tensors, are brought to the accelerator."""

    def __init__(
        self,
        shadows: Sequence[Tensor],
        live_dtype: torch.dtype,
        bus: Bus,
        make_kernel: Callable[[Sequence[Tensor]], kernels.Kernel],
        shadow_is_remote: bool,
    ) -> None:
        self._bus = bus
        dtype = shadows[0].dtype if shadow_is_remote else live_dtype
        self._batches = kernels.Batches(shadows, STAGING_BYTES // 2 // dtype.itemsize)
        self._work = []
        for index, batch in enumerate(self._batches.of(shadows)):
            (flat,) = bus.halves[index % 2].take(dtype, 1, self._batches.largest)
            staged = kernels.lay_out(flat, batch)
            transfers = _joined(batch, flat) if shadow_is_remote else []
            self._work.append((staged, transfers, make_kernel(staged if transfers else batch)))

    def __call__(self, lives: Sequence[Tensor], move: kernels.Move) -> None:
        self._bus.begin(lives)
        for index, batch in enumerate(self._batches.of(lives)):
            staged, transfers, kernel = self._work[index]
            with self._bus.uploading(index % 2):
                for host, place in transfers or zip(batch, staged, strict=True):
                    place.copy_(host, non_blocking=True)
                kernel(batch if transfers else staged, move._replace(seed=f"{move.seed}/{index}"))
            if transfers:
                self._bus.download(index % 2, transfers)


# The plan of one update: the tracked tensors sorted into groups, with a kernel for each.


TRITON_DEVICES = ("cuda",)
_SINGLE_PRECISION = (torch.float32, torch.complex64)


class _Kind(NamedTuple):
    """What the tensors of one group have in common."""

    live_dtype: torch.dtype
    live_device: torch.device
    average_dtype: torch.dtype
    average_device: torch.device
    is_buffer: bool
    fused: bool
    mirror_dtype: torch.dtype | None  # set if the kernel writes the target too
    # A 16-bit value's rounding noise depends on its position in the group. Ranks that hold
    # replicas must round alike, so 16-bit averages on different meshes are kept apart.
    mesh_and_placements: object


@dataclass
class _Group:
    name: str  # of its first tensor
    pick: Callable[[list[Tensor]], Sequence[Tensor]]  # its live shards, from the watch's
    kernel: kernels.Kernel
    bus: Bus | None
    kind: _Kind


def _picker(positions: list[int]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Takes these positions of a list, with no Python loop."""
    span = slice(positions[0], positions[0] + len(positions))
    is_one_run = positions == list(range(span.start, span.stop))
    return itemgetter(span) if is_one_run else itemgetter(*positions)


def _fits_one_pass(live: Tensor, other: Tensor) -> bool:
    """Whether the Triton kernel can take the two tensors as flat memory, value for value."""
    is_dense = other.is_contiguous() or other.is_contiguous(memory_format=torch.channels_last)
    has_same_order = live.stride() == other.stride() or (
        live.is_contiguous() and other.is_contiguous()
    )
    are_floats = {live.dtype, other.dtype} <= {torch.float16, torch.bfloat16, torch.float32}
    return is_dense and has_same_order and are_floats and live.device == other.device


def _kind_of(entry: Entry, average: Tensor, mirror: Tensor | None, may_fuse: bool) -> _Kind:
    live, shard = sharding.local(entry.tensor), sharding.local(average)
    mirror_dtype = None
    if live.device.type in TRITON_DEVICES:
        fused = may_fuse and _fits_one_pass(live, shard)
        if fused and mirror is not None and _fits_one_pass(live, mirror):
            mirror_dtype = mirror.dtype
    else:
        # An offloaded update is bound by the bus, and each of its batches would be compiled anew.
        fused = may_fuse and live.device == shard.device and kernels.can_fuse(shard, live)
    layout = sharding.layout(entry.tensor)[1:] if shard.itemsize < 4 else None
    return _Kind(
        live.dtype,
        live.device,
        shard.dtype,
        shard.device,
        entry.is_buffer,
        fused,
        mirror_dtype,
        layout,
    )


class Updater:
    """Moves `averages` towards the live tensors. It is good for as long as `watch` holds."""

    def __init__(
        self,
        entries: Sequence[Entry],
        averages: Mapping[str, Tensor],
        mirrors: Mapping[str, Tensor],
        watch: Watch,
        fused: bool,
    ) -> None:
        self.watch, self._mirrors = watch, mirrors
        self.mirrored: set[str] = set()  # the names whose `mirrors` an update writes
        self.buses: dict[torch.device, Bus] = {}
        self._scratches: dict[torch.device, kernels.Scratch] = {}
        alike: dict[_Kind, list[str]] = defaultdict(list)
        # Buffers go first, since an overlapped update has to wait for them.
        for entry in sorted(entries, key=lambda entry: not entry.is_buffer):
            if sharding.local(entry.tensor).numel():
                kind = _kind_of(entry, averages[entry.name], mirrors.get(entry.name), fused)
                alike[kind].append(entry.name)
        with torch.inference_mode(False):
            self._groups = [self._group(kind, names, averages) for kind, names in alike.items()]

    def _group(self, kind: _Kind, names: list[str], averages: Mapping[str, Tensor]) -> _Group:
        shards = [sharding.local(averages[name]) for name in names]
        pick = _picker([self.watch.index[name] for name in names])
        kernel: kernels.Kernel
        if kind.fused and kind.live_device.type in TRITON_DEVICES:
            from .triton_kernel import OnePass  # importing Triton takes a second

            mirrors = [self._mirrors[name] for name in names if kind.mirror_dtype]
            self.mirrored.update(names if mirrors else ())
            kernel = OnePass(shards, pick(self.watch.shards() or []), mirrors, kind.is_buffer)
            return _Group(names[0], pick, kernel, None, kind)
        make_kernel = partial(
            kernels.make, live_dtype=kind.live_dtype, buffers=kind.is_buffer, fused=kind.fused
        )
        route = route_between(kind.live_device, kind.average_device)
        if route is None:
            device = kind.live_device
            scratch = self._scratches.setdefault(device, kernels.Scratch(device))
            kernel = make_kernel(shards, scratch=scratch)
            return _Group(names[0], pick, kernel, None, kind)
        if route.device not in self.buses:
            self.buses[route.device] = Bus(route.device)
        bus = self.buses[route.device]
        make_kernel = partial(make_kernel, scratch=bus.scratch)
        kernel = Staged(shards, kind.live_dtype, bus, make_kernel, route.shadow_is_remote)
        return _Group(names[0], pick, kernel, bus, kind)

    @torch.no_grad()
    def run(self, live_shards: list[Tensor], move: kernels.Move, overlap: bool) -> None:
        """With `overlap`, it goes on reading the live shards after it has returned."""
        for group in self._groups:
            gain = move.gain if group.kind.average_dtype in _SINGLE_PRECISION else 1.0
            own_move = kernels.Move(move.weight, gain, f"{move.seed}/{group.name}")
            group.kernel(group.pick(live_shards), own_move)
            # The forward pass writes buffers, so they are never left to overlap with it.
            if group.bus and (group.kind.is_buffer or not overlap):
                group.bus.release_weights()
