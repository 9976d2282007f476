"""Where the average is stored, and how it keeps up with a model whose tensors get replaced."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import kernels, offload, sharding
from .errors import EMAError
from .tracking import Entry, Model, Scan, Selection, Watch, parts_of, require_values


@dataclass
class _Group:
    """Tensors that one kernel call updates."""

    name: str
    indices: list[int]
    kernel: kernels.Kernel
    link: offload.Link | None
    live_on_host: bool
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
        self._links: dict[torch.device, offload.Link] = {}

    def tracked(self, scan: Scan) -> list[Entry]:
        return [entry for entry in scan.entries if entry.name in self.tensors]

    def scan(self) -> Scan:
        """Scan the model and follow it, by name. Afterwards the shadow is safe to touch."""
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
        followed: dict[str, Tensor] = {}
        taken = set()
        for entry in scan.entries:
            if known := [self.tensors[name] for name in entry.names if name in self.tensors]:
                held = known[0]
                # Two entries share an average if assign=True or to_empty() has cut their tie.
                if id(held) in taken or not self._suits(held, entry):
                    held = sharding.clone(held, *self._placement(entry, held.dtype))
                taken.add(id(held))
                followed.update(dict.fromkeys(entry.names, held))
        if any(self.tensors.get(name) is not held for name, held in followed.items()):
            self._watch, self._groups = None, []
        self.tensors = followed
        return scan

    def _placement(
        self, entry: Entry, dtype: torch.dtype | None = None
    ) -> tuple[torch.dtype, torch.device, bool]:
        live = sharding.local(entry.tensor)
        if live.is_complex():
            dtype = dtype or torch.promote_types(live.dtype, torch.complex64)
        dtype = dtype or self.dtype or (live.dtype if live.itemsize > 4 else torch.float32)
        device = self.device or live.device
        return dtype, device, device.type == "cpu" and not live.is_cpu and live.numel() > 0

    def _suits(self, held: Tensor, entry: Entry) -> bool:
        _, device, pin = self._placement(entry)
        shard = sharding.local(held)
        return shard.device == device and (not pin or shard.is_pinned())

    def new_tensor(self, entry: Entry) -> Tensor:
        """A copy of the live tensor, stored as its average would be."""
        require_values(entry)
        return sharding.clone(entry.tensor, *self._placement(entry))

    def add(self, entry: Entry, tensor: Tensor) -> None:
        self.tensors.update(dict.fromkeys(entry.names, tensor))
        self._watch, self._groups = None, []

    def join(self, scan: Scan) -> None:
        """Start to track what the filters pick now, as a copy."""
        fresh = [e for e in scan.entries if e.name not in self.tensors and self.selection.picks(e)]
        for entry, tensor in [(entry, self.new_tensor(entry)) for entry in fresh]:
            self.add(entry, tensor)

    @torch.no_grad()
    def copy_live(self, scan: Scan, only: Collection[str] | None = None) -> None:
        entries = [entry for entry in self.tracked(scan) if only is None or entry.name in only]
        kernels.copy(
            [sharding.local(self.tensors[entry.name]) for entry in entries],
            [sharding.local(entry.tensor) for entry in entries],
        )

    def restart(self) -> None:
        """Become a copy of the live weights."""
        scan = self.scan()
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
                if group.link is None:
                    group.kernel(lives, 1 - decay, seed)
                    continue
                group.link.submit(group.kernel, lives, 1 - decay, seed, group.live_on_host)
                # The forward pass writes buffers, so they are never left to overlap with it.
                if group.buffers or not overlap:
                    group.link.release_weights()
        return None

    def _plan(self) -> list[Tensor]:
        """Sort the tracked tensors into groups, and return their live shards."""
        scan = self.scan()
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
                # Rounding noise goes by position in the group. Ranks that hold replicas of one
                # tensor must draw the same, so their groups must have the same shard sizes.
                spread = sharding.layout(entry.tensor)[1:] if held.itemsize < 4 else None
                fused = self._fused and kernels.can_fuse(held, live)
                kind = live.dtype, live.device, held.dtype, held.device, entry.is_buffer
                alike[fused, spread, kind].append(entry)
        self._links = {}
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
            return _Group(entries[0].name, indices, kernel, None, False, buffers)
        device, shadow_is_remote = route
        link = self._links[device] = self._links.get(device) or offload.Link(device)
        staged = partial(make, scratch=link.scratch)
        kernel = offload.Staged(shadows, live.dtype, link.staging, staged, shadow_is_remote)
        on_host = live.is_cpu and not shadow_is_remote
        return _Group(entries[0].name, indices, kernel, link, on_host, buffers)

    def release_weights(self) -> None:
        for link in self._links.values():
            link.release_weights()

    def finish(self) -> None:
        for link in self._links.values():
            link.finish()
