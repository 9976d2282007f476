"""The shadow: the averaged tensors of one rank, and the memory in which they are stored."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..._base.messages import listing
from ...errors import EMAError, warn
from ..model.filters import Selection
from ..model.scan import Entry, Model, Scan, parts_of, require_values
from ..model.watch import Watch
from ..torch import aliasing, dtensor, overwriting, pinned_memory
from ..torch.layouts import sharded_alike
from ..update import dither
from ..update.interface import Move, Update
from ..update.plan import UpdatePlan
from .matching import Matching, finish_pruning, match_records, pruning_masks
from .record import ShadowRecord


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
        self.records: list[ShadowRecord] = []
        self.by_name: dict[str, ShadowRecord] = {}
        self.tensors: dict[str, Tensor] = {}  # their averages, a tied one under each of its names
        # Averages whose tensor has left the model or has another shape, with what happened.
        self.lost: dict[ShadowRecord, str] = {}
        self.accelerators: set[str] = set()  # the kinds of device that the weights are on
        self.update_plan: UpdatePlan | None = None
        # The tensors that the teacher stores as of the last scan, by their names in the model.
        self._stored_in_teacher: dict[str, Tensor] = {}
        # The teacher's tensors that get a copy of an average, which a fused update can write too.
        self._teacher_copies: dict[str, Tensor] = {}
        self._fused = fused

    def tracked(self, scan: Scan) -> list[Entry]:
        return [entry for entry in scan.entries if entry.name in self.tensors]

    def is_stored_in_teacher(self, entry: Entry) -> bool:
        return entry.name in self._stored_in_teacher

    def wants(self, entry: Entry) -> bool:
        """Whether `entry` is tracked, or will be from the next update on."""
        return entry.name in self.tensors or self.selection.picks(entry)

    # Following the model

    def scan(self) -> Scan:
        """Wait for any update that is under way, and then reshard and scan the model."""
        self.finish()
        return Scan(self.parts)

    def match(self, scan: Scan, allow_lost: bool) -> Matching:
        """Find the tensor of each average in `scan`. It changes nothing."""
        matching = match_records(scan, [*self.records, *self.lost])
        if matching.lost and not allow_lost:
            raise EMAError(
                f"{listing(matching.lost.values(), 3)}. The model was changed after the EMA was "
                "made. To give up those averages and keep all the others, call reset_changed(). "
                "Until then, weights() still has them."
            )
        return matching

    def follow(
        self, scan: Scan, matching: Matching, stored_in_teacher: Mapping[Entry, Tensor]
    ) -> None:
        """Give each average the names and the device that its live tensor has now.

        `stored_in_teacher` has the teacher's tensors that are to serve as shadow tensors.
        """
        self._stored_in_teacher = {
            entry.name: in_teacher for entry, in_teacher in stored_in_teacher.items()
        }
        shadow_tensors = self._moved_where_needed(matching.found)
        for entry, earlier in matching.found.items():
            finish_pruning(entry, earlier, shadow_tensors[entry])
        if resized := matching.resized_buffers:
            warn(
                f"The buffer {listing(entry.name for entry in resized)} has changed its shape, so "
                "its average starts again as a copy."
            )
            shadow_tensors.update(zip(resized, self.new_tensors(resized), strict=True))
        self.lost = matching.lost
        tracked = [entry for entry in scan.entries if entry in shadow_tensors]
        self._set([ShadowRecord.of(entry, shadow_tensors[entry]) for entry in tracked])

    def _moved_where_needed(self, found: dict[Entry, ShadowRecord]) -> dict[Entry, Tensor]:
        """The average of each entry, copied if it is on the wrong device or is needed twice."""
        shadow_tensors: dict[Entry, Tensor] = {}
        to_copy: dict[Entry, Tensor] = {}
        taken: set[ShadowRecord] = set()
        for entry, record in found.items():
            in_teacher = self._stored_in_teacher.get(entry.name)
            if in_teacher is not None:
                # If the teacher's tensor was replaced, as by a load, the new one is the average.
                has_moved = not aliasing.is_same(record.shadow_tensor, in_teacher)
                shadow_tensors[entry] = _alias(in_teacher) if has_moved else record.shadow_tensor
            # Two entries have one average if assign=True or to_empty() has cut their tie.
            elif record not in taken and self._is_on_its_device(record.shadow_tensor, entry):
                shadow_tensors[entry] = record.shadow_tensor
            else:
                to_copy[entry] = record.shadow_tensor
            taken.add(record)
        copies = self._copies([(entry, each, each.dtype) for entry, each in to_copy.items()])
        shadow_tensors.update(zip(to_copy, copies, strict=True))
        return shadow_tensors

    def _set(self, records: list[ShadowRecord]) -> None:
        shadow_tensors = {name: record.shadow_tensor for record in records for name in record.names}
        is_unchanged = shadow_tensors.keys() == self.tensors.keys() and all(
            self.tensors[name] is shadow_tensor for name, shadow_tensor in shadow_tensors.items()
        )
        self.records = records
        self.by_name = {name: record for record in records for name in record.names}
        if not is_unchanged:  # those who keep plans tell by the identity of `tensors`
            self.tensors, self.update_plan = shadow_tensors, None

    def drop_lost(self) -> list[str]:
        """Give up the averages that did not fit the model at the last scan. Return their names."""
        names = [name for record in self.lost for name in record.names]
        self.lost = {}
        return names

    def drop(self, names: Collection[str]) -> None:
        self._set([record for record in self.records if record.names[0] not in names])

    def move_out_of_teacher(self) -> None:
        """Move the averages that the teacher stores into memory of their own."""
        for record in self.records:
            if record.names[0] in self._stored_in_teacher:
                record.shadow_tensor = dtensor.clone(record.shadow_tensor)
        self._stored_in_teacher = {}
        self._set(self.records)

    # Making averages

    def would_make(self, tensor: Tensor, entry: Entry) -> bool:
        """Whether `tensor` has the dtype and the place that the average of `entry` would have."""
        return tensor.dtype == self.dtype_for(entry) and self._is_on_its_device(tensor, entry)

    def _device_for(self, entry: Entry) -> tuple[torch.device, bool]:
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

    def _is_on_its_device(self, shadow_tensor: Tensor, entry: Entry) -> bool:
        device, must_pin = self._device_for(entry)
        shard = dtensor.local(shadow_tensor)
        return shard.device == device and (not must_pin or shard.is_pinned())

    def _copies(self, sources: Sequence[tuple[Entry, Tensor, torch.dtype]]) -> list[Tensor]:
        """A copy of each tensor in the dtype beside it, where the average of its entry belongs."""
        copies: dict[Entry, Tensor] = {}
        to_pin: dict[Entry, tuple[Tensor, torch.dtype]] = {}
        for entry, tensor, dtype in sources:
            device, must_pin = self._device_for(entry)
            if must_pin:
                to_pin[entry] = tensor, dtype
            else:
                copies[entry] = dtensor.clone(tensor, dtype, device)
        copies.update(zip(to_pin, pinned_memory.pinned_copies(list(to_pin.values())), strict=True))
        return [copies[entry] for entry, _, _ in sources]

    def new_tensors(self, entries: Sequence[Entry]) -> list[Tensor]:
        """Copies of the live tensors, stored as their averages would be. It changes nothing, so
        a tensor of the teacher comes with the values that it has."""
        for entry in entries:
            require_values(entry)
            if dtensor.is_quantized(entry.tensor):
                raise EMAError(
                    f"{entry.name} is a {type(dtensor.local(entry.tensor)).__name__}, which keeps "
                    "its values in a form that cannot be averaged or swapped. Leave it out with "
                    "exclude=, or train it unquantized."
                )
        needing_memory = [entry for entry in entries if entry.name not in self._stored_in_teacher]
        copies = iter(self._copies([(e, e.tensor, self.dtype_for(e)) for e in needing_memory]))
        return [
            _alias(self._stored_in_teacher[e.name])
            if e.name in self._stored_in_teacher
            else next(copies)
            for e in entries
        ]

    def add(self, shadow_tensors: Mapping[Entry, Tensor]) -> None:
        added = [ShadowRecord.of(entry, tensor) for entry, tensor in shadow_tensors.items()]
        self._set([*self.records, *added])

    def join(self, scan: Scan) -> list[Entry]:
        """Start to track what the filters pick now, with `new_tensors`. Return those entries."""
        untracked = [entry for entry in scan.entries if entry.name not in self.tensors]
        joining = list(filter(self.selection.picks, untracked))
        self.add(dict(zip(joining, self.new_tensors(joining), strict=True)))
        self.accelerators = {dtensor.local(e.tensor).device.type for e in self.tracked(scan)}
        self.accelerators.discard("cpu")
        return joining

    # Moving

    def copy_live(self, entries: Iterable[Entry]) -> None:
        """Copy the live tensor of each tracked entry into its shadow tensor.

        It leaves out a tensor that is gone or unsharded, as in the middle of a backward pass.
        """
        copies = []
        for entry in entries:
            shadow_tensor, live = self.tensors.get(entry.name), entry.present
            if shadow_tensor is None or live is None:
                continue
            if sharded_alike(shadow_tensor, live):
                copies.append((dtensor.local(shadow_tensor), dtensor.local(live)))
        overwriting.overwrite_all(copies)

    def watch(self, scan: Scan, entries: Sequence[Entry]) -> Watch:
        """Return a watch over `entries` that also notices any tensor that is due to join."""
        untracked = [entry for entry in scan.entries if entry.name not in self.tensors]
        frozen = list(filter(self.selection.allows, untracked))
        is_pruned = any(record.masks for record in self.records)
        masks = pruning_masks(scan) if is_pruned else []
        return Watch(scan, [*entries, *masks], frozen)

    def planned_live_shards(self) -> list[Tensor] | None:
        """Return the shards to give to `update`, or None if that needs a new plan."""
        return self.update_plan.live_shards() if self.update_plan else None

    def plan_update(self, scan: Scan) -> list[Tensor]:
        """Make a new plan. Return the shards to give to `update`."""
        tracked = self.tracked(scan)
        watch = self.watch(scan, tracked)
        plan = UpdatePlan(tracked, self.tensors, self._teacher_copies, watch, self._fused)
        self.update_plan = plan
        live_shards = plan.live_shards()
        assert live_shards is not None
        return live_shards

    def update(self, live_shards: list[Tensor], update: Update) -> Collection[str]:
        """Do `shadow.lerp_(live, 1 - decay)`. Return the names that it wrote in the teacher too.

        After an update with `overlap`, the caller has to call `release_weights`.
        """
        assert self.update_plan
        if update.decay == 1:
            return ()
        weight = 1 - update.decay
        move = Move(weight, dither.dither_gain(weight, update.number), str(update.step))
        self.update_plan.run(live_shards, move, update.overlap)
        return self.update_plan.copied_to_teacher

    def set_teacher_copies(self, teacher_copies: dict[str, Tensor]) -> None:
        if self._fused:
            self.finish()
            self._teacher_copies, self.update_plan = teacher_copies, None

    def release_weights(self) -> None:
        """After this, whatever writes the weights does so only once the update has read them."""
        if self.update_plan:
            for streams in self.update_plan.streams_by_device.values():
                streams.release_weights()

    def finish(self) -> None:
        """After this, the shadow may be read or written from anywhere."""
        if self.update_plan:
            for streams in self.update_plan.streams_by_device.values():
                streams.finish()


def _alias(tensor: Tensor) -> Tensor:
    """A tensor over the same memory, which stays there when FSDP2 unshards the parameter.

    It has a version counter of its own, so that our writes do not look like loads of the teacher.
    """
    return dtensor.wrap(dtensor.local(tensor).data, tensor)
