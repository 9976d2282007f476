"""The plan of one update: the tracked tensors sorted into groups, with a kernel for each."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.scan import Entry
from ..model.watch import Watch
from ..torch import dtensor, layouts
from . import fusing, kernels
from .batching import Scratch
from .interface import Kernel, Move
from .offload import OffloadKernel, TransferStreams, route_between

_SINGLE_PRECISION = (torch.float32, torch.complex64)


class _Kind(NamedTuple):
    """What the tensors of one group have in common."""

    live_dtype: torch.dtype
    live_device: torch.device
    shadow_dtype: torch.dtype
    shadow_device: torch.device
    is_buffer: bool
    fused: bool
    teacher_dtype: torch.dtype | None  # set if the kernel writes the teacher too
    # A 16-bit value's rounding noise depends on its position in the group. Ranks that hold
    # replicas must round alike, so 16-bit averages on different meshes are kept apart.
    mesh_and_placements: object


@dataclass
class _TensorGroup:
    name: str  # of its first tensor
    pick: Callable[[list[Tensor]], Sequence[Tensor]]  # its live shards, from the watch's
    kernel: Kernel
    streams: TransferStreams | None
    kind: _Kind


def _picker(positions: list[int]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Takes these positions of a list, with no Python loop."""
    span = slice(positions[0], positions[0] + len(positions))
    is_one_run = positions == list(range(span.start, span.stop))
    return itemgetter(span) if is_one_run else itemgetter(*positions)


def _kind_of(
    entry: Entry, shadow_tensor: Tensor, teacher_copy: Tensor | None, fused: bool
) -> _Kind:
    live, shard = dtensor.local(entry.tensor), dtensor.local(shadow_tensor)
    fusion = fusing.choose(entry, shard, teacher_copy, fused)
    layout = layouts.layout(entry.tensor)[1:] if shard.itemsize < 4 else None
    return _Kind(
        live.dtype,
        live.device,
        shard.dtype,
        shard.device,
        entry.is_buffer,
        fusion.is_fused,
        fusion.teacher_dtype,
        layout,
    )


class UpdatePlan:
    """Moves `shadow_tensors` towards the live tensors. Make a new plan once `live_shards` fails."""

    def __init__(
        self,
        entries: Sequence[Entry],
        shadow_tensors: Mapping[str, Tensor],
        teacher_copies: Mapping[str, Tensor],
        watch: Watch,
        fused: bool,
    ) -> None:
        self._watch, self._teacher_copies = watch, teacher_copies
        # Each tells, from the watch's shards, whether a kernel's table of addresses is still right.
        self._table_checks: list[Callable[[list[Tensor]], bool]] = []
        # The names whose `teacher_copies` an update writes.
        self.copied_to_teacher: set[str] = set()
        self.streams_by_device: dict[torch.device, TransferStreams] = {}
        self._scratches: dict[torch.device, Scratch] = {}
        alike: dict[_Kind, list[str]] = defaultdict(list)
        # Buffers go first, since an overlapped update has to wait for them.
        for entry in sorted(entries, key=lambda entry: not entry.is_buffer):
            if dtensor.local(entry.tensor).numel():
                kind = _kind_of(
                    entry, shadow_tensors[entry.name], teacher_copies.get(entry.name), fused
                )
                alike[kind].append(entry.name)
        with torch.inference_mode(False):
            self._groups = [
                self._group(kind, names, shadow_tensors) for kind, names in alike.items()
            ]

    def _group(
        self, kind: _Kind, names: list[str], shadow_tensors: Mapping[str, Tensor]
    ) -> _TensorGroup:
        shards = [dtensor.local(shadow_tensors[name]) for name in names]
        pick = _picker([self._watch.index[name] for name in names])
        kernel: Kernel
        if kind.fused and kind.live_device.type in fusing.TRITON_DEVICES:
            from .triton_kernel import TritonKernel  # importing Triton takes a second

            teacher_copies = [self._teacher_copies[name] for name in names if kind.teacher_dtype]
            self.copied_to_teacher.update(names if teacher_copies else ())
            lives = pick(self._watch.shards() or [])
            one_pass = TritonKernel(shards, lives, teacher_copies, kind.is_buffer)
            self._table_checks.append(lambda watched: one_pass.still_fits(pick(watched)))
            return _TensorGroup(names[0], pick, one_pass, None, kind)
        make_kernel = partial(
            kernels.make, live_dtype=kind.live_dtype, buffers=kind.is_buffer, fused=kind.fused
        )
        route = route_between(kind.live_device, kind.shadow_device)
        if route is None:
            device = kind.live_device
            scratch = self._scratches.setdefault(device, Scratch(device))
            kernel = make_kernel(shards, scratch=scratch)
            return _TensorGroup(names[0], pick, kernel, None, kind)
        if route.device not in self.streams_by_device:
            self.streams_by_device[route.device] = TransferStreams(route.device)
        streams = self.streams_by_device[route.device]
        make_kernel = partial(make_kernel, scratch=streams.scratch)
        kernel = OffloadKernel(
            shards, kind.live_dtype, streams, make_kernel, route.shadow_is_remote
        )
        return _TensorGroup(names[0], pick, kernel, streams, kind)

    def live_shards(self) -> list[Tensor] | None:
        """The shards to give to `run`, or None if a tensor has changed since the plan was made."""
        shards = self._watch.shards()
        if shards is None or not all(check(shards) for check in self._table_checks):
            return None
        return shards

    @torch.no_grad()
    def run(self, live_shards: list[Tensor], move: Move, overlap: bool) -> None:
        """With `overlap`, it goes on reading the live shards after it has returned."""
        for group in self._groups:
            gain = move.gain if group.kind.shadow_dtype in _SINGLE_PRECISION else 1.0
            own_move = Move(move.weight, gain, f"{move.seed}/{group.name}")
            group.kernel(group.pick(live_shards), own_move)
            # The forward pass writes buffers, so they are never left to overlap with it.
            if group.streams and (group.kind.is_buffer or not overlap):
                group.streams.release_weights()
