"""`Shadow`: the averaged tensors of one rank, and the memory in which they are stored."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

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


class _MemoryKind(NamedTuple):
    """The kind of memory in which a shadow tensor belongs."""

    device: torch.device
    must_be_pinned: bool


class _CopyRequest(NamedTuple):
    """A request for a copy of `source` in `dtype`, to serve as the shadow tensor of `entry`."""

    entry: Entry
    source: Tensor
    dtype: torch.dtype


class Shadow:
    """The averages of one rank: one *shadow tensor* for each tracked tensor of a model.

    A shadow tensor has the shape, mesh and placements of its live tensor. It has memory of its own,
    unless it is *stored in the teacher*: then it is an alias of the teacher's tensor.

    `Tracker` decides when the shadow is scanned, copied and updated.

    Attributes:
        parts: The bare model, or this rank's pipeline parts.
        is_pipeline: Whether the model was given as a list of parts. Other ranks may then have
            tensors that this rank lacks.
        selection: The filters that pick the tensors to track.
        device: The device that the user chose for the shadow. None is that of each live tensor.
        dtype: The dtype that the user chose for the shadow, or None. See `dtype_for`.
        records: One record for each tracked tensor. Each scan makes a new list.
        record_by_name: The same records, under each of their names.
        tensors: The shadow tensor of each tracked name. A tied tensor is there under all its names.
            The dict is replaced only when a name or a shadow tensor changes, so a plan can tell by
            the identity of the dict whether the plan still holds.
        lost: The averages whose live tensor has left the model or has another shape, each with a
            sentence that says what happened. They are not among `records`.
        accelerators: The device types of the tracked live tensors, other than "cpu".
        update_plan: The plan of the update, or None if the next update has to make one.
    """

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
        self.record_by_name: dict[str, ShadowRecord] = {}
        self.tensors: dict[str, Tensor] = {}
        self.lost: dict[ShadowRecord, str] = {}
        self.accelerators: set[str] = set()
        self.update_plan: UpdatePlan | None = None
        # The teacher's tensors that store an average as of the last scan, by the model's names.
        self._stored_in_teacher: dict[str, Tensor] = {}
        # The teacher's tensors that get a copy of an average, which a fused update can write too.
        self._teacher_copies: dict[str, Tensor] = {}
        self._fused = fused

    def tracked_entries(self, scan: Scan) -> list[Entry]:
        return [entry for entry in scan.entries if entry.name in self.tensors]

    def _untracked_entries(self, scan: Scan) -> list[Entry]:
        return [entry for entry in scan.entries if entry.name not in self.tensors]

    def is_stored_in_teacher(self, entry: Entry) -> bool:
        return entry.name in self._stored_in_teacher

    def wants(self, entry: Entry) -> bool:
        """Return whether `entry` is tracked, or will be from the next update on."""
        return entry.name in self.tensors or self.selection.picks(entry)

    # Following a model that changes

    def scan(self) -> Scan:
        """Wait for any update that is under way, and then reshard and scan the model."""
        self.finish()
        return Scan(self.parts)

    def match(self, scan: Scan, allow_lost: bool) -> Matching:
        """Find the live tensor of each average in `scan`, and change nothing.

        An average that was lost is looked for again. Unless `allow_lost`, an average that cannot
        be found is refused. See [Note: matching averages to tensors].
        """
        matching = match_records(scan, [*self.records, *self.lost])
        if matching.lost and not allow_lost:
            raise EMAError(
                f"{listing(matching.lost.values(), 3)}. The model was changed after the EMA was "
                "made. To give up those averages and keep all the others, call reset_changed(). "
                "Until then, weights() still has them."
            )
        return matching

    def apply_matching(
        self, scan: Scan, matching: Matching, stored_in_teacher: Mapping[Entry, Tensor]
    ) -> None:
        """Give each average the names and the device that its live tensor now calls for.

        Args:
            scan: The scan that was given to `match`.
            matching: What `match` returned.
            stored_in_teacher: The teacher's tensors that are to serve as shadow tensors.
        """
        self._stored_in_teacher = {
            entry.name: teacher_tensor for entry, teacher_tensor in stored_in_teacher.items()
        }
        shadow_tensors = self._shadow_tensors_for(matching.found)
        for entry, earlier_record in matching.found.items():
            finish_pruning(entry, earlier_record, shadow_tensors[entry])

        resized = matching.resized_buffers
        if resized:
            warn(
                f"The buffer {listing(entry.name for entry in resized)} has changed its shape, so "
                "its average starts again as a copy."
            )
            shadow_tensors.update(zip(resized, self.new_tensors(resized), strict=True))

        self.lost = matching.lost
        records = []
        for entry in scan.entries:
            if entry in shadow_tensors:
                records.append(ShadowRecord.from_entry(entry, shadow_tensors[entry]))
        self._set_records(records)

    def _shadow_tensors_for(self, found: dict[Entry, ShadowRecord]) -> dict[Entry, Tensor]:
        """Return the tensor that holds the average of each entry from now on.

        Most often that is the shadow tensor of the entry's record. It is copied if it is in the
        wrong kind of memory, or if an earlier entry has the same record. Two entries have the same
        record if `load_state_dict(assign=True)` or `to_empty()` has cut their tie.
        """
        shadow_tensors: dict[Entry, Tensor] = {}
        to_copy: list[_CopyRequest] = []
        taken: set[ShadowRecord] = set()
        for entry, record in found.items():
            shadow_tensor = record.shadow_tensor
            teacher_tensor = self._stored_in_teacher.get(entry.name)
            if teacher_tensor is not None:
                # If the teacher's tensor was replaced, as by a load, the new tensor is the average.
                if not aliasing.is_same(shadow_tensor, teacher_tensor):
                    shadow_tensor = _alias(teacher_tensor)
                shadow_tensors[entry] = shadow_tensor
            elif record not in taken and self._is_in_right_memory(shadow_tensor, entry):
                shadow_tensors[entry] = shadow_tensor
            else:
                to_copy.append(_CopyRequest(entry, shadow_tensor, shadow_tensor.dtype))
            taken.add(record)
        shadow_tensors.update(self._make_copies(to_copy))
        return shadow_tensors

    def _set_records(self, records: list[ShadowRecord]) -> None:
        """Replace the records. Keep `tensors` and the plan if no name or shadow tensor changes."""
        record_by_name = {name: record for record in records for name in record.names}
        shadow_tensors = {name: record.shadow_tensor for name, record in record_by_name.items()}
        is_unchanged = _has_same_tensors(self.tensors, shadow_tensors)
        self.records = records
        self.record_by_name = record_by_name
        if not is_unchanged:
            self.tensors = shadow_tensors
            self.update_plan = None

    def drop_lost(self) -> list[str]:
        """Give up the averages that did not fit the model at the last scan. Return their names."""
        names = [name for record in self.lost for name in record.names]
        self.lost = {}
        return names

    def drop(self, names: Collection[str]) -> None:
        """Stop tracking each tensor whose first name is among `names`."""
        self._set_records([record for record in self.records if record.names[0] not in names])

    def move_out_of_teacher(self) -> None:
        """Move the averages that are stored in the teacher into memory of their own."""
        for record in self.records:
            if record.names[0] in self._stored_in_teacher:
                record.shadow_tensor = dtensor.clone(record.shadow_tensor)
        self._stored_in_teacher = {}
        self._set_records(self.records)

    # Making shadow tensors

    def has_dtype_and_memory_for(self, tensor: Tensor, entry: Entry) -> bool:
        """Return whether `tensor` has the dtype and the memory of a new average of `entry`."""
        return tensor.dtype == self.dtype_for(entry) and self._is_in_right_memory(tensor, entry)

    def dtype_for(self, entry: Entry) -> torch.dtype:
        """Return the dtype of a new average of `entry`.

        That is the user's `dtype`, or else float32 or the live dtype, whichever is wider. A complex
        tensor ignores the user's `dtype`, and gets at least complex64.
        """
        live_dtype = entry.tensor.dtype
        if live_dtype.is_complex:
            return torch.promote_types(live_dtype, torch.complex64)
        if self.dtype is not None:
            return self.dtype
        return live_dtype if live_dtype.itemsize > 4 else torch.float32

    def _memory_kind_for(self, entry: Entry) -> _MemoryKind:
        """Return where the average of `entry` belongs. A shard offloaded to the host is pinned."""
        live_shard = dtensor.local(entry.tensor)
        device = live_shard.device if self.device is None else self.device
        is_offloaded_to_host = device.type == "cpu" and not live_shard.is_cpu
        return _MemoryKind(device, must_be_pinned=is_offloaded_to_host and live_shard.numel() > 0)

    def _is_in_right_memory(self, tensor: Tensor, entry: Entry) -> bool:
        """Return whether `tensor` is where the average of `entry` belongs."""
        wanted = self._memory_kind_for(entry)
        shard = dtensor.local(tensor)
        if shard.device != wanted.device:
            return False
        return not wanted.must_be_pinned or shard.is_pinned()

    def _make_copies(self, requests: Sequence[_CopyRequest]) -> dict[Entry, Tensor]:
        """Return the requested copies, each in the memory where its entry's average belongs."""
        copies: dict[Entry, Tensor] = {}
        to_pin: dict[Entry, tuple[Tensor, torch.dtype]] = {}
        for entry, source, dtype in requests:
            memory = self._memory_kind_for(entry)
            if memory.must_be_pinned:
                to_pin[entry] = (source, dtype)
            else:
                copies[entry] = dtensor.clone(source, dtype, memory.device)
        # The pinned copies are made in one call, which packs them into shared blocks of memory.
        pinned_copies = pinned_memory.pinned_copies(list(to_pin.values()))
        copies.update(zip(to_pin, pinned_copies, strict=True))
        return copies

    def new_tensors(self, entries: Sequence[Entry]) -> list[Tensor]:
        """Return a new shadow tensor for each entry, and change nothing.

        A tensor with memory of its own is a copy of the live tensor. A tensor that is stored in the
        teacher keeps the teacher's values, since writing it would change the teacher.
        """
        for entry in entries:
            _require_averageable(entry)

        requests = []
        for entry in entries:
            if entry.name not in self._stored_in_teacher:
                requests.append(_CopyRequest(entry, entry.tensor, self.dtype_for(entry)))
        copies = self._make_copies(requests)

        shadow_tensors = []
        for entry in entries:
            if entry.name in self._stored_in_teacher:
                shadow_tensors.append(_alias(self._stored_in_teacher[entry.name]))
            else:
                shadow_tensors.append(copies[entry])
        return shadow_tensors

    def add(self, shadow_tensors: Mapping[Entry, Tensor]) -> None:
        """Start to track these entries, with the shadow tensors that `new_tensors` made."""
        added = [ShadowRecord.from_entry(entry, tensor) for entry, tensor in shadow_tensors.items()]
        self._set_records([*self.records, *added])

    def join(self, scan: Scan) -> list[Entry]:
        """Start to track each further entry that the filters pick now. Return those entries.

        `new_tensors` says which values the new shadow tensors have.
        """
        joining = [entry for entry in self._untracked_entries(scan) if self.selection.picks(entry)]
        self.add(dict(zip(joining, self.new_tensors(joining), strict=True)))

        tracked = self.tracked_entries(scan)
        device_types = {dtensor.local(entry.tensor).device.type for entry in tracked}
        self.accelerators = device_types - {"cpu"}
        return joining

    # Copying and updating

    def copy_live(self, entries: Iterable[Entry]) -> None:
        """Copy the live tensor of each tracked entry among `entries` into its shadow tensor.

        A live tensor that is gone or unsharded, as in the middle of a backward pass, is left out.
        """
        copies = []
        for entry in entries:
            shadow_tensor = self.tensors.get(entry.name)
            live = entry.tensor_or_none
            if shadow_tensor is None or live is None:
                continue
            if sharded_alike(shadow_tensor, live):
                copies.append((dtensor.local(shadow_tensor), dtensor.local(live)))
        overwriting.overwrite_all(copies)

    def watch(self, scan: Scan, entries: Sequence[Entry]) -> Watch:
        """Return a watch over `entries` that also notices when a frozen tensor is due to join.

        If a tracked tensor is pruned, the watch covers the model's pruning masks too.
        """
        frozen = [entry for entry in self._untracked_entries(scan) if self.selection.allows(entry)]
        watched = list(entries)
        if any(record.masks for record in self.records):
            watched += pruning_masks(scan)
        return Watch(scan, watched, frozen)

    def planned_live_shards(self) -> list[Tensor] | None:
        """Return the live shards to give to `update`, or None if `plan_update` has to run first."""
        return self.update_plan.live_shards() if self.update_plan else None

    def plan_update(self, scan: Scan) -> list[Tensor]:
        """Make a new `update_plan`. Return the live shards to give to `update`."""
        tracked = self.tracked_entries(scan)
        watch = self.watch(scan, tracked)
        plan = UpdatePlan(tracked, self.tensors, self._teacher_copies, watch, self._fused)
        self.update_plan = plan
        live_shards = plan.live_shards()
        assert live_shards is not None
        return live_shards

    def update(self, live_shards: list[Tensor], update: Update) -> Collection[str]:
        """Do `shadow.lerp_(live, 1 - decay)` for every tracked tensor.

        After an update with `overlap`, the caller has to call `release_weights` before anything
        writes the live weights.

        Returns:
            The names whose new averages a fused kernel has also written into the teacher.
        """
        assert self.update_plan
        if update.decay == 1:
            return ()
        weight = 1 - update.decay
        gain = dither.dither_gain(weight, update.number)
        move = Move(weight, gain, seed=str(update.step))
        self.update_plan.run(live_shards, move, update.overlap)
        return self.update_plan.copied_to_teacher

    def set_teacher_copies(self, teacher_copies: dict[str, Tensor]) -> None:
        """Name the teacher's tensors that a fused update may write along with the averages."""
        if self._fused:
            self.finish()
            self._teacher_copies = teacher_copies
            self.update_plan = None

    def release_weights(self) -> None:
        """Make later writes to the live weights wait until an offloaded update has read them."""
        if self.update_plan:
            for streams in self.update_plan.streams_by_device.values():
                streams.release_weights()

    def finish(self) -> None:
        """Wait for an offloaded update, so that any code may read or write the shadow tensors."""
        if self.update_plan:
            for streams in self.update_plan.streams_by_device.values():
                streams.finish()


def _require_averageable(entry: Entry) -> None:
    """Raise if the tensor of `entry` has no values, or is quantized."""
    require_values(entry)
    if dtensor.is_quantized(entry.tensor):
        raise EMAError(
            f"{entry.name} is a {type(dtensor.local(entry.tensor)).__name__}, which keeps "
            "its values in a form that cannot be averaged or swapped. Leave it out with "
            "exclude=, or train it unquantized."
        )


def _has_same_tensors(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    """Return whether two dicts have the same names, with the same tensor objects under them."""
    if first.keys() != second.keys():
        return False
    return all(first[name] is tensor for name, tensor in second.items())


def _alias(teacher_tensor: Tensor) -> Tensor:
    """Return a tensor over the memory of a teacher's parameter, to serve as a shadow tensor.

    The alias stays on that memory when FSDP2 unshards the parameter. It also has a version counter
    of its own, so that our writes do not look like loads into the teacher.
    """
    return dtensor.wrap(dtensor.local(teacher_tensor).data, teacher_tensor)
