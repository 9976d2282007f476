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

# Only shadows of these dtypes are dithered. See [Note: slow decays].
_SINGLE_PRECISION = (torch.float32, torch.complex64)

# A function that takes one group's live shards out of the list of all watched shards.
_ShardPicker = Callable[[list[Tensor]], Sequence[Tensor]]


class _GroupKey(NamedTuple):
    """The properties that all tensors of one group have in common."""

    live_dtype: torch.dtype
    live_device: torch.device
    shadow_dtype: torch.dtype
    shadow_device: torch.device
    is_buffer: bool
    is_fused: bool
    teacher_dtype: torch.dtype | None  # None unless the kernel writes the teacher too
    # None unless the shadow has 16 bits. The rounding noise of a 16-bit value depends on its
    # position in the group. Ranks that hold replicas must round alike, so 16-bit averages with
    # different meshes or placements are kept in different groups.
    mesh_and_placements: object


@dataclass
class _TensorGroup:
    """Tensors that one kernel updates together."""

    key: _GroupKey
    first_name: str  # the name of the group's first tensor, which goes into the rounding seed
    pick_lives: _ShardPicker
    kernel: Kernel
    streams: TransferStreams | None  # None unless the group is offloaded


def _make_picker(positions: list[int]) -> _ShardPicker:
    """Return a function that takes these positions of a list, with no Python loop."""
    span = slice(positions[0], positions[0] + len(positions))
    are_consecutive = positions == list(range(span.start, span.stop))
    if are_consecutive:
        return itemgetter(span)
    return itemgetter(*positions)


def _group_key(
    entry: Entry, shadow_tensor: Tensor, teacher_copy: Tensor | None, fused: bool
) -> _GroupKey:
    """Return the key of the group to which the average of `entry` belongs."""
    live_shard = dtensor.local(entry.tensor)
    shadow_shard = dtensor.local(shadow_tensor)
    fusion = fusing.choose(entry, shadow_shard, teacher_copy, fused)
    mesh_and_placements = None
    if shadow_shard.itemsize < 4:
        mesh_and_placements = layouts.layout(entry.tensor)[1:]  # all of the layout but the shape
    return _GroupKey(
        live_dtype=live_shard.dtype,
        live_device=live_shard.device,
        shadow_dtype=shadow_shard.dtype,
        shadow_device=shadow_shard.device,
        is_buffer=entry.is_buffer,
        is_fused=fusion.is_fused,
        teacher_dtype=fusion.teacher_dtype,
        mesh_and_placements=mesh_and_placements,
    )


class UpdatePlan:
    """The groups and kernels that move the shadow tensors towards the live tensors.

    A plan serves for many updates. Make a new plan once `live_shards` returns None.

    Args:
        entries: The tracked entries.
        shadow_tensors: The average of each entry, by name.
        teacher_copies: The teacher's shards that get a copy of an average, by the model's names. A
            fused kernel writes those that it can.
        watch: A watch over `entries`, which hands out their live shards.
        fused: Whether to use one-pass kernels where they fit.

    Attributes:
        copied_to_teacher: The names whose `teacher_copies` an update writes.
        streams_by_device: The side streams of each accelerator that runs an offloaded group.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        shadow_tensors: Mapping[str, Tensor],
        teacher_copies: Mapping[str, Tensor],
        watch: Watch,
        fused: bool,
    ) -> None:
        self._watch = watch
        self._teacher_copies = teacher_copies
        self.copied_to_teacher: set[str] = set()
        self.streams_by_device: dict[torch.device, TransferStreams] = {}
        self._scratch_by_device: dict[torch.device, Scratch] = {}
        # One function for each Triton kernel. Given the watch's shards, it returns whether the
        # kernel's table of addresses is still right.
        self._address_table_checks: list[Callable[[list[Tensor]], bool]] = []

        # Buffers go first, because even an overlapped update has to wait for them.
        buffers_first = sorted(entries, key=lambda entry: not entry.is_buffer)
        names_by_key: dict[_GroupKey, list[str]] = defaultdict(list)
        for entry in buffers_first:
            if dtensor.local(entry.tensor).numel() == 0:
                continue
            name = entry.name
            key = _group_key(entry, shadow_tensors[name], teacher_copies.get(name), fused)
            names_by_key[key].append(name)

        with torch.inference_mode(False):
            self._groups = [
                self._make_group(key, names, shadow_tensors) for key, names in names_by_key.items()
            ]

    def _make_group(
        self, key: _GroupKey, names: list[str], shadow_tensors: Mapping[str, Tensor]
    ) -> _TensorGroup:
        """Return the group of the tensors in `names`, with the kernel that `key` calls for."""
        shadows = [dtensor.local(shadow_tensors[name]) for name in names]
        pick_lives = _make_picker([self._watch.index[name] for name in names])
        if key.is_fused and key.live_device.type in fusing.TRITON_DEVICES:
            kernel = self._make_triton_kernel(key, names, shadows, pick_lives)
            return _TensorGroup(key, names[0], pick_lives, kernel, streams=None)

        make_kernel = partial(
            kernels.make, live_dtype=key.live_dtype, buffers=key.is_buffer, fused=key.is_fused
        )
        route = route_between(key.live_device, key.shadow_device)
        if route is None:
            scratch = self._scratch_by_device.setdefault(key.live_device, Scratch(key.live_device))
            kernel = make_kernel(shadows, scratch=scratch)
            return _TensorGroup(key, names[0], pick_lives, kernel, streams=None)

        if route.device not in self.streams_by_device:
            self.streams_by_device[route.device] = TransferStreams(route.device)
        streams = self.streams_by_device[route.device]
        make_batch_kernel = partial(make_kernel, scratch=streams.scratch)
        kernel = OffloadKernel(
            shadows, key.live_dtype, streams, make_batch_kernel, route.shadow_is_remote
        )
        return _TensorGroup(key, names[0], pick_lives, kernel, streams)

    def _make_triton_kernel(
        self, key: _GroupKey, names: list[str], shadows: list[Tensor], pick_lives: _ShardPicker
    ) -> Kernel:
        """Return a group's Triton kernel, and note what it writes and when it goes out of date."""
        from .triton_kernel import TritonKernel  # imported late, because Triton takes a second

        teacher_copies = []
        if key.teacher_dtype is not None:
            teacher_copies = [self._teacher_copies[name] for name in names]
            self.copied_to_teacher.update(names)
        lives = pick_lives(self._watch.shards() or [])
        kernel = TritonKernel(shadows, lives, teacher_copies, key.is_buffer)
        self._address_table_checks.append(lambda shards: kernel.still_fits(pick_lives(shards)))
        return kernel

    def live_shards(self) -> list[Tensor] | None:
        """Return the shards to give to `run`, or None if the plan no longer fits the model."""
        shards = self._watch.shards()
        if shards is None:
            return None
        if not all(is_table_valid(shards) for is_table_valid in self._address_table_checks):
            return None
        return shards

    @torch.no_grad()
    def run(self, live_shards: list[Tensor], move: Move, overlap: bool) -> None:
        """Run each group's kernel.

        With `overlap`, an offloaded group of parameters goes on reading the live shards after this
        method has returned. See [Note: offload].
        """
        for group in self._groups:
            gain = move.gain if group.key.shadow_dtype in _SINGLE_PRECISION else 1.0
            group_move = Move(move.weight, gain, f"{move.seed}/{group.first_name}")
            group.kernel(group.pick_lives(live_shards), group_move)
            # The next forward pass writes buffers, so their update must never overlap with it.
            may_overlap = overlap and not group.key.is_buffer
            if group.streams is not None and not may_overlap:
                group.streams.release_weights()
