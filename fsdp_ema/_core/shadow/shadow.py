"""The shadow: the averaged tensors of one rank, and the memory in which they are stored."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..._base.messages import listing
from ...errors import EMAError, warn
from ..model.filters import Selection
from ..model.scan import Entry, Model, Scan, parts_of, require_values
from ..model.watch import Watch
from ..torch import aliasing, dtensor, overwriting, pinned_memory
from ..update import dither
from ..update.interface import Move
from ..update.plan import Updater
from .matching import finish_pruning, match_averages, pruning_masks
from .record import Tracked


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
        self.selection = selection
        self.device = device
        self.dtype = dtype
        self.records: list[Tracked] = []
        self.by_name: dict[str, Tracked] = {}
        self.tensors: dict[str, Tensor] = {}  # their averages, a tied one under each of its names
        # Averages whose tensor has left the model or has another shape, with what happened.
        self.lost: dict[Tracked, str] = {}
        self.accelerators: set[str] = set()  # the kinds of device that the weights are on
        self.updater: Updater | None = None
        # Set by a target. It gives the target's tensor that holds each entry's average.
        self.find_homes: Callable[[Scan], dict[Entry, Tensor]] | None = None
        self._homes: dict[str, Tensor] = {}  # as of the last scan, by the name in the model
        # The target's tensors that get a copy of an average, which a fused update can write too.
        self.mirrors: dict[str, Tensor] = {}
        self._fused = fused

    def tracked(self, scan: Scan) -> list[Entry]:
        return [entry for entry in scan.entries if entry.name in self.tensors]

    def is_in_target(self, entry: Entry) -> bool:
        return entry.name in self._homes

    def wants(self, entry: Entry) -> bool:
        """Whether `entry` is tracked, or will be from the next update on."""
        return entry.name in self.tensors or self.selection.picks(entry)

    # Following the model

    def rescan(self, allow_lost: bool = False) -> Scan:
        """Reshard and scan the model, and follow its changes. The shadow is then safe to touch."""
        self.finish()
        scan = Scan(self.parts)
        matching = match_averages(scan, [*self.records, *self.lost])
        if matching.lost and not allow_lost:
            raise EMAError(
                f"{listing(matching.lost.values(), 3)}. The model was changed after the EMA was "
                "made. To give up those averages and keep all the others, call reset_changed(). "
                "Until then, weights() still has them."
            )
        homes = self.find_homes(scan) if self.find_homes else {}
        self._homes = {entry.name: home for entry, home in homes.items()}
        averages = self._placed(matching.found)
        for entry, earlier in matching.found.items():
            finish_pruning(entry, earlier, averages[entry])
        if resized := matching.resized_buffers:
            warn(
                f"The buffer {listing(entry.name for entry in resized)} has changed its shape, so "
                "its average starts again as a copy."
            )
            averages.update(zip(resized, self.new_tensors(resized), strict=True))
        self.lost = matching.lost
        live = {entry for entry, earlier in matching.found.items() if earlier.follows_live}
        self._set([Tracked.of(e, averages[e], e in live) for e in scan.entries if e in averages])
        return scan

    def _placed(self, found: dict[Entry, Tracked]) -> dict[Entry, Tensor]:
        """The average of each entry, copied if it is on the wrong device or is needed twice."""
        averages: dict[Entry, Tensor] = {}
        to_copy: dict[Entry, Tensor] = {}
        taken: set[Tracked] = set()
        for entry, record in found.items():
            home = self._homes.get(entry.name)
            if home is not None:
                # If the target's tensor was replaced, as by a load, the new one is the average.
                has_moved = not aliasing.is_same(record.average, home)
                averages[entry] = _alias(home) if has_moved else record.average
            # Two entries have one average if assign=True or to_empty() has cut their tie.
            elif record not in taken and self._is_in_place(record.average, entry):
                averages[entry] = record.average
            else:
                to_copy[entry] = record.average
            taken.add(record)
        copies = self._copies([(entry, each, each.dtype) for entry, each in to_copy.items()])
        averages.update(zip(to_copy, copies, strict=True))
        return averages

    def _set(self, records: list[Tracked]) -> None:
        averages = {name: record.average for record in records for name in record.names}
        is_unchanged = averages.keys() == self.tensors.keys() and all(
            self.tensors[name] is average for name, average in averages.items()
        )
        self.records = records
        self.by_name = {name: record for record in records for name in record.names}
        if not is_unchanged:  # those who keep plans tell by the identity of `tensors`
            self.tensors, self.updater = averages, None

    def drop_lost(self) -> list[str]:
        """Give up the averages that no longer fit the model. Returns their names."""
        self.rescan(allow_lost=True)
        names = [name for record in self.lost for name in record.names]
        self.lost = {}
        return names

    def drop(self, names: Collection[str]) -> None:
        self._set([record for record in self.records if record.names[0] not in names])

    def leave_homes(self) -> None:
        """Move the averages that the target stores into memory of their own."""
        for record in self.records:
            if record.names[0] in self._homes:
                record.average = dtensor.clone(record.average)
        self.find_homes, self._homes = None, {}
        self._set(self.records)

    # Making averages

    def would_make(self, tensor: Tensor, entry: Entry) -> bool:
        """Whether `tensor` has the dtype and the place that the average of `entry` would have."""
        return tensor.dtype == self.dtype_for(entry) and self._is_in_place(tensor, entry)

    def _place(self, entry: Entry) -> tuple[torch.device, bool]:
        """Where the average of `entry` lives, and whether that is pinned memory."""
        live = dtensor.local(entry.tensor)
        device = self.device or live.device
        is_offloaded = device.type == "cpu" and not live.is_cpu
        return device, is_offloaded and live.numel() > 0

    def dtype_for(self, entry: Entry) -> torch.dtype:
        own = entry.tensor.dtype
        if own.is_complex:
            return torch.promote_types(own, torch.complex64)
        if self.dtype:
            return self.dtype
        return own if own.itemsize > 4 else torch.float32

    def _is_in_place(self, average: Tensor, entry: Entry) -> bool:
        device, must_pin = self._place(entry)
        shard = dtensor.local(average)
        return shard.device == device and (not must_pin or shard.is_pinned())

    def _copies(self, sources: Sequence[tuple[Entry, Tensor, torch.dtype]]) -> list[Tensor]:
        """A copy of each tensor in the dtype beside it, where the average of its entry belongs."""
        copies: dict[Entry, Tensor] = {}
        to_pin: dict[Entry, tuple[Tensor, torch.dtype]] = {}
        for entry, tensor, dtype in sources:
            device, must_pin = self._place(entry)
            if must_pin:
                to_pin[entry] = tensor, dtype
            else:
                copies[entry] = dtensor.clone(tensor, dtype, device)
        copies.update(zip(to_pin, pinned_memory.pinned_copies(list(to_pin.values())), strict=True))
        return [copies[entry] for entry, _, _ in sources]

    def new_tensors(self, entries: Sequence[Entry]) -> list[Tensor]:
        """Copies of the live tensors, stored as their averages would be. It changes nothing, so
        a tensor of the target comes with the values that it has."""
        for entry in entries:
            require_values(entry)
            if dtensor.is_encoded(entry.tensor):
                raise EMAError(
                    f"{entry.name} is a {type(dtensor.local(entry.tensor)).__name__}, which keeps "
                    "its values in a form that cannot be averaged or swapped. Leave it out with "
                    "exclude=, or train it unquantized."
                )
        homeless = [entry for entry in entries if entry.name not in self._homes]
        copies = iter(self._copies([(e, e.tensor, self.dtype_for(e)) for e in homeless]))
        return [
            _alias(self._homes[e.name]) if e.name in self._homes else next(copies) for e in entries
        ]

    def add(self, entries: Sequence[Entry], averages: Sequence[Tensor], follow_live: bool) -> None:
        added = map(partial(Tracked.of, follows_live=follow_live), entries, averages)
        self._set([*self.records, *added])

    def join(self, scan: Scan, follows_live: bool = False) -> None:
        """Start to track what the filters pick now, as a copy.

        With `follows_live`, it is left to the target to write the tensors that it stores.
        """
        untracked = [entry for entry in scan.entries if entry.name not in self.tensors]
        joining = list(filter(self.selection.picks, untracked))
        self.add(joining, self.new_tensors(joining), follows_live)
        if not follows_live:
            self.copy_live(scan, {entry.name for entry in joining} & self._homes.keys())
        self.accelerators = {dtensor.local(e.tensor).device.type for e in self.tracked(scan)}
        self.accelerators.discard("cpu")

    # Moving

    @torch.no_grad()
    def copy_live(self, scan: Scan, only: Collection[str] | None = None) -> None:
        entries = [entry for entry in self.tracked(scan) if only is None or entry.name in only]
        averages = (dtensor.local(self.tensors[entry.name]) for entry in entries)
        lives = (dtensor.local(entry.tensor) for entry in entries)
        overwriting.overwrite_all(zip(averages, lives, strict=True))

    def set_following(self, follows_live: bool, but_for: Collection[str] = ()) -> None:
        for record in self.records:
            record.follows_live = follows_live and record.names[0] not in but_for

    def copy_following(self, scan: Scan) -> None:
        """Copy the live values of the tensors that follow them, but not into the target."""
        names = {name for name, record in self.by_name.items() if record.follows_live}
        self.copy_live(scan, names - self._homes.keys())

    def average(self, decay: float, step: int, count: int, overlap: bool) -> Collection[str]:
        """`shadow.lerp_(live, 1 - decay)`. With `overlap`, the caller calls `release_weights`.

        `step` and `count`, which rises by 1 with each update, seed the noise of rounding. Returns
        the names whose `mirrors` it has written.
        """
        if decay == 0:
            self.join(scan := self.rescan())
            self.copy_live(scan)  # lerp_ with weight 1 would keep a NaN
            return ()
        live_shards = self.updater.watch.shards() if self.updater else None
        if live_shards is None:
            self.updater = self._plan()
            live_shards = self.updater.watch.shards()
        assert self.updater and live_shards is not None
        if decay < 1:
            move = Move(1 - decay, dither.dither_gain(1 - decay, count), str(step))
            self.updater.run(live_shards, move, overlap)
        return self.updater.mirrored if decay < 1 else ()

    def _plan(self) -> Updater:
        scan = self.rescan()
        self.join(scan)
        tracked = self.tracked(scan)
        untracked = [entry for entry in scan.entries if entry.name not in self.tensors]
        frozen = list(filter(self.selection.allows, untracked))
        is_pruned = any(record.masks for record in self.records)
        masks = pruning_masks(scan) if is_pruned else []
        watch = Watch(scan, tracked + masks, frozen)
        return Updater(tracked, self.tensors, self.mirrors, watch, self._fused)

    def set_mirrors(self, mirrors: dict[str, Tensor]) -> None:
        if self._fused:
            self.finish()
            self.mirrors, self.updater = mirrors, None

    def release_weights(self) -> None:
        """After this, whatever writes the weights does so only once the update has read them."""
        if self.updater:
            for bus in self.updater.buses.values():
                bus.release_weights()

    def finish(self) -> None:
        """After this, the shadow may be read or written from anywhere."""
        if self.updater:
            for bus in self.updater.buses.values():
                bus.finish()


def _alias(tensor: Tensor) -> Tensor:
    """A tensor over the same memory, which stays there when FSDP2 unshards the parameter.

    It has a version counter of its own, so that our writes do not look like loads of the target.
    """
    return dtensor.wrap(dtensor.local(tensor).data, tensor)
