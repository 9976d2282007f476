"""Where the average is stored, and how it keeps up with a model whose tensors get replaced."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._base import internals, sharding
from .._model.filters import Selection
from .._model.scan import Entry, Model, Scan, parts_of, require_values
from .._model.watch import Watch
from ..errors import EMAError
from . import kernels, offload, pinned


@dataclass
class _Group:
    """Tensors that one kernel call updates."""

    name: str
    indices: list[int]
    kernel: kernels.Kernel
    bus: offload.Bus | None
    buffers: bool


class Shadow:
    """One tensor for each tracked tensor of a model, with its mesh, placements and shape."""

    def __init__(
        self,
        model: Model,
        selection: Selection,
        device: torch.device | None,
        dtype: torch.dtype | None,
        fused: bool,
    ) -> None:
        self.parts = parts_of(model)
        self.is_pipeline = not isinstance(model, nn.Module)
        self.selection, self.device, self.dtype, self._fused = selection, device, dtype, fused
        self.tensors: dict[str, Tensor] = {}  # a tied tensor stands under each of its names
        self._watch: Watch | None = None
        self._groups: list[_Group] = []
        self._buses: dict[torch.device, offload.Bus] = {}
        self.accelerators: set[str] = set()  # the kinds of device that the weights are on

    @property
    def is_sharded(self) -> bool:
        return any(map(sharding.is_sharded, self.tensors.values()))

    def tracked(self, scan: Scan) -> list[Entry]:
        return [entry for entry in scan.entries if entry.name in self.tensors]

    def rescan(self) -> Scan:
        """Reshard and scan the model, and follow it by name. The shadow is then safe to touch."""
        self.finish()
        scan = Scan(self.parts)
        for name, held in self.tensors.items():
            if name not in scan.by_name:
                raise EMAError(
                    f"{name} has an average but is no longer in the model. Create the EMA after "
                    "all changes to the model's structure, such as adding adapters."
                )
            require_values(scan.by_name[name])
            now, before = sharding.layout(scan.by_name[name].tensor), sharding.layout(held)
            if now != before:
                raise EMAError(
                    f"{name} has {now}, but its average has {before}. The model was resharded "
                    "or resized after the EMA was made; create the EMA after fully_shard()."
                )
        followed: list[tuple[Entry, Tensor]] = []
        moving: list[tuple[Entry, Tensor]] = []
        taken = set()
        for entry in scan.entries:
            if known := [self.tensors[name] for name in entry.names if name in self.tensors]:
                # Two entries share an average if assign=True or to_empty() has cut their tie.
                stays = id(known[0]) not in taken and self._suits(known[0], entry)
                (followed if stays else moving).append((entry, known[0]))
                taken.add(id(known[0]))
        followed += zip([entry for entry, _ in moving], self._copies(moving), strict=True)
        held_now = {entry.name: held for entry, held in followed}
        tensors = {n: held_now[e.name] for e in scan.entries if e.name in held_now for n in e.names}
        if any(self.tensors.get(name) is not held for name, held in tensors.items()):
            self._watch, self._groups = None, []
        self.tensors = tensors
        return scan

    def _place(self, entry: Entry) -> tuple[torch.device, bool]:
        """Where the average of `entry` lives, and whether that is pinned memory."""
        live = sharding.local(entry.tensor)
        device = self.device or live.device
        return device, device.type == "cpu" and not live.is_cpu and live.numel() > 0

    def _dtype(self, entry: Entry) -> torch.dtype:
        own = entry.tensor.dtype
        if own.is_complex:
            return torch.promote_types(own, torch.complex64)
        return self.dtype or (own if own.itemsize > 4 else torch.float32)

    def _suits(self, held: Tensor, entry: Entry) -> bool:
        (device, pin), shard = self._place(entry), sharding.local(held)
        return shard.device == device and (not pin or shard.is_pinned())

    def _copies(self, sources: Sequence[tuple[Entry, Tensor | None]]) -> list[Tensor]:
        """A copy of each average, or for None of the live tensor, where its entry's belongs."""
        wanted = [
            (entry.tensor, self._dtype(entry)) if held is None else (held, held.dtype)
            for entry, held in sources
        ]
        places = [self._place(entry) for entry, _ in sources]
        to_pin = [each for each, (_, pin) in zip(wanted, places, strict=True) if pin]
        in_slabs = iter(pinned.copies(to_pin))
        return [
            next(in_slabs) if pin else sharding.clone(tensor, dtype, device)
            for (tensor, dtype), (device, pin) in zip(wanted, places, strict=True)
        ]

    def new_tensors(self, entries: Sequence[Entry]) -> list[Tensor]:
        """Copies of the live tensors, stored as their averages would be."""
        for entry in entries:
            require_values(entry)
            if sharding.is_encoded(entry.tensor):
                raise EMAError(
                    f"{entry.name} is a {type(sharding.local(entry.tensor)).__name__}, which keeps "
                    "its values in a form that cannot be averaged or swapped. Leave it out with "
                    "exclude=, or train it unquantized."
                )
        return self._copies([(entry, None) for entry in entries])

    def add(self, entries: Sequence[Entry], tensors: Sequence[Tensor]) -> None:
        for entry, tensor in zip(entries, tensors, strict=True):
            self.tensors.update(dict.fromkeys(entry.names, tensor))
            self._watch, self._groups = None, []

    def join(self, scan: Scan) -> None:
        """Start to track what the filters pick now, as a copy."""
        fresh = [e for e in scan.entries if e.name not in self.tensors and self.selection.picks(e)]
        self.add(fresh, self.new_tensors(fresh))
        self.accelerators = {sharding.local(e.tensor).device.type for e in self.tracked(scan)}
        self.accelerators.discard("cpu")

    @torch.no_grad()
    def copy_live(self, scan: Scan, only: Collection[str] | None = None) -> None:
        entries = [entry for entry in self.tracked(scan) if only is None or entry.name in only]
        internals.foreach_copy(
            [sharding.local(self.tensors[entry.name]) for entry in entries],
            [sharding.local(entry.tensor) for entry in entries],
        )

    def restart(self) -> None:
        """Become a copy of the live weights."""
        scan = self.rescan()
        self.join(scan)
        self.copy_live(scan)

    def average(self, decay: float, step: int, overlap: bool) -> None:
        """`shadow.lerp_(live, 1 - decay)`. With `overlap`, the caller calls `release_weights`."""
        if decay == 0:
            return self.restart()  # lerp_ with weight 1 would keep a NaN
        shards = self._watch.shards() if self._watch else None
        if shards is None:
            shards = self._plan()
        if decay == 1:
            return None
        with torch.no_grad():
            for group in self._groups:
                lives = [shards[index] for index in group.indices]
                seed = f"{step}/{group.name}"
                group.kernel(lives, 1 - decay, seed)
                # The forward pass writes buffers, so they are never left to overlap with it.
                if group.bus and (group.buffers or not overlap):
                    group.bus.release_weights()
        return None

    def _plan(self) -> list[Tensor]:
        """Sort the tracked tensors into groups, and return their live shards."""
        scan = self.rescan()
        self.join(scan)
        entries = self.tracked(scan)
        frozen = [
            e for e in scan.entries if e.name not in self.tensors and self.selection.allows(e)
        ]
        watch = Watch(scan, entries, frozen)
        alike: dict[Any, list[Entry]] = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: not entry.is_buffer):
            live, held = sharding.local(entry.tensor), sharding.local(self.tensors[entry.name])
            if live.numel():
                # A 16-bit value's rounding noise depends on its position in the group. Ranks that
                # hold replicas must round alike, so tensors on different meshes are kept apart.
                spread = sharding.layout(entry.tensor)[1:] if held.itemsize < 4 else None
                fused = self._fused and kernels.can_fuse(held, live)
                kind = live.dtype, live.device, held.dtype, held.device, entry.is_buffer
                alike[fused, spread, kind].append(entry)
        self._buses = {}
        scratches: dict[torch.device, kernels.Scratch] = {}
        with torch.inference_mode(False):
            self._groups = [
                self._group(members, watch, scratches, key[0]) for key, members in alike.items()
            ]
        self._watch = watch
        shards = watch.shards()
        assert shards is not None
        return shards

    def _group(
        self,
        entries: Sequence[Entry],
        watch: Watch,
        scratches: dict[torch.device, kernels.Scratch],
        fused: bool,
    ) -> _Group:
        shadows = [sharding.local(self.tensors[entry.name]) for entry in entries]
        live, buffers = sharding.local(entries[0].tensor), entries[0].is_buffer
        make = partial(kernels.make, live_dtype=live.dtype, buffers=buffers, fused=fused)
        indices = [watch.index[entry.name] for entry in entries]
        route = offload.route(live.device, shadows[0].device)
        if route is None:
            scratch = scratches.setdefault(live.device, kernels.Scratch(live.device))
            kernel = make(shadows, scratch=scratch)
            return _Group(entries[0].name, indices, kernel, None, buffers)
        device, shadow_is_remote = route
        bus = self._buses[device] = self._buses.get(device) or offload.Bus(device)
        staged = partial(make, scratch=bus.scratch)
        kernel = offload.Staged(shadows, live.dtype, bus, staged, shadow_is_remote)
        return _Group(entries[0].name, indices, kernel, bus, buffers)

    def release_weights(self) -> None:
        for bus in self._buses.values():
            bus.release_weights()

    def finish(self) -> None:
        for bus in self._buses.values():
            bus.finish()
