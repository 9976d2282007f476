"""The swap: putting the average into a model, and the order in which open swaps end.

[Note: the swap]
A *swap* is the time for which an average is applied to a model. It is *open* from the first write
until the live weights are back. An *inner* swap is one that was opened later, on some of the same
modules. Inner swaps must end first.

A swap backs up this rank's shards, copies the averages over them, and at its end copies the backups
back. Nothing is communicated: the next forward pass all-gathers the new shards as it always does.
That only works from the sharded state, so the model is resharded at both ends. A forward pass with
no backward pass leaves unsharded parameters behind, which FSDP2 would otherwise use again.

Being swapped is a state of the model and not of one EMA. A second EMA or a checkpoint must be able
to tell that the model's values are not the live weights, whichever EMA swapped them. So this module
lists all open swaps of the process, each with the modules that it has touched.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ..._base.messages import cause, listing
from ...errors import EMAError, warn
from ..torch import dtensor, overwriting
from . import adapters, replaced_layers
from .backup import Backup, can_be_copied, make_backup_copies
from .casts import CastGuard
from .scan import Entry, Scan, SlotId

# All open swaps by their serial numbers, outermost first. With this list, a swap is also found from
# an ancestor or a child of the module that was swapped.
_open_swaps: WeakValueDictionary[int, "Swap"] = WeakValueDictionary()
_serial_numbers = count()


def open_swaps_on(modules: Iterable[nn.Module]) -> list["Swap"]:
    """Return the open swaps that have backed up a tensor of any of `modules`, outermost first."""
    if not _open_swaps:
        return []
    module_ids = set(map(id, modules))
    return [swap for swap in _open_swaps.values() if not module_ids.isdisjoint(swap.owner_ids)]


def holds_any(entries: Iterable[Entry]) -> bool:
    """Return whether any of `entries` has a backup in an open swap, so may hold other values."""
    swaps = list(_open_swaps.values())
    if not swaps:
        return False  # Each update of a teacher asks this, so `entries` is not even iterated.
    return any(entry.slot_id in swap.backups for entry in entries for swap in swaps)


def refuse_if_applied(parts: Sequence[nn.Module], action: str) -> None:
    """Raise if a swap is open on any module of `parts`. The message begins "Cannot <action>"."""
    # Each optimizer step calls this, so with no open swap it does not even begin to walk the model.
    if not _open_swaps:
        return
    if open_swaps_on(module for part in parts for module in part.modules()):
        raise EMAError(
            f"Cannot {action} while averaged weights are applied to the model: they would be "
            "taken for the training weights. Leave apply_to_model(), or call restore(), first."
        )


def live_tensors_by_name(scan: Scan) -> dict[str, Tensor]:
    """Return the live value of each entry by name: its backup if it is swapped, else its tensor."""
    live_values = {entry.name: entry.tensor for entry in scan.entries}
    swaps = open_swaps_on(scan.modules)
    if not swaps:
        return live_values

    for entry in scan.entries:
        backups = [swap.backups[entry.slot_id] for swap in swaps if entry.slot_id in swap.backups]
        if not backups:
            continue
        backup = backups[0]  # Only the outermost swap has backed up the live value.
        is_resized_buffer = entry.is_buffer and backup.values.shape != entry.tensor.shape
        if not is_resized_buffer:
            live_values[entry.name] = backup.values
    return live_values


def applied_by(modules: Iterable[nn.Module]) -> object:
    """Return the `applier` of the innermost open swap on `modules`, or None if no swap is open."""
    swaps = open_swaps_on(modules)
    return swaps[-1].applier if swaps else None


class _Anchor:
    """An attribute of the model that keeps an open swap alive for as long as the model lives."""

    def __init__(self, swap: "Swap") -> None:
        self.swap = swap

    def __reduce__(self) -> tuple[object, ...]:
        # A copy or a pickle of the model gets an empty tuple in place of the anchor and its swap.
        return tuple, ()


class Swap:
    """One swap of a model. The constructor writes the values, and `restore()` undoes that.

    See [Note: the swap].

    Args:
        applier: The average whose values are applied. `applied_by` returns it.
        scan: A new scan of the model.
        values: What each entry is to hold during the swap, by name. An entry whose value is its own
            tensor is not written.
        tracked: The shadow tensors, by name. These entries get a backup even if they are not
            written, as does every buffer that `can_be_copied`.
        backup_device: The device of the backups. None is the device of each tensor.

    Attributes:
        backups: The backup of each entry that has one, by the entry's `slot_id`.
        owner_ids: The `id`s of the modules that hold those entries.
        on_close: Functions to call, in order, once the live weights are back.
        is_ending: Whether `restore()` has been called. If the swap is still open, that call is
            under way, was interrupted, or has failed.
    """

    def __init__(
        self,
        applier: object,
        scan: Scan,
        values: Mapping[str, Tensor],
        tracked: Mapping[str, Tensor],
        backup_device: torch.device | None,
    ) -> None:
        self.applier = applier
        self.backups: dict[SlotId, Backup] = {}
        self.owner_ids: set[int] = set()
        self.on_close: list[Callable[[], object]] = []
        self.is_ending = False
        self._scan = scan
        self._began_in_accumulation = scan.fsdp.has_unreduced_gradients()

        # See [Note: derived weights].
        self._modes_at_start = scan.modes.current()
        self._modes_at_end: dict[nn.Module, bool] | None = None
        self._had_derived_at_start = scan.modes.any_derived()

        writes = []  # each tensor of the model that changes, with its new value
        to_back_up = []
        for entry in scan.entries:
            tensor = entry.tensor
            is_written = values[entry.name] is not tensor
            if is_written:
                writes.append((tensor, values[entry.name]))
            if is_written or entry.name in tracked or self._may_change_by_itself(entry):
                to_back_up.append(entry)
                self.owner_ids.update(map(id, entry.owners))
        self._refuse_merged_adapters()

        self._take_backups(to_back_up, backup_device)
        self._cast_guard: CastGuard | None = CastGuard(scan)
        self._averaged_parameter_names = {
            entry.name for entry in to_back_up if entry.name in tracked and not entry.is_buffer
        }

        self._serial_number = next(_serial_numbers)
        self._anchor_name = f"_fsdp_ema_swap_{self._serial_number}"
        try:
            self._open()
            self._write(writes)
        except BaseException:
            self.restore()
            raise

    @property
    def is_open(self) -> bool:
        return self._serial_number in _open_swaps

    def _may_change_by_itself(self, entry: Entry) -> bool:
        """Return whether using the model may write the entry, and a backup of it can be made."""
        # A forward pass writes buffers, and a change of mode may write frozen weights.
        may_change = entry.is_buffer or self._scan.modes.may_rewrite(entry.owners)
        return may_change and can_be_copied(entry.tensor)

    def _refuse_merged_adapters(self) -> None:
        """Raise if a tensor that the swap touches is in a layer whose peft adapter is merged."""
        if adapters.merged_layers_around(self._scan.modules, self.owner_ids):
            raise EMAError(
                "Cannot apply the average while a peft adapter is merged into the base weights, "
                "which then hold the live adapter. Call unmerge_adapter() first."
            )

    def _take_backups(self, entries: list[Entry], device: torch.device | None) -> None:
        copies = make_backup_copies(entries, device)
        for entry, copy in zip(entries, copies, strict=True):
            self._add_backup(entry, copy)

    def _add_backup(self, entry: Entry, values: Tensor) -> None:
        scale = overwriting.float8_scale_of(entry.tensor)
        self.backups[entry.slot_id] = Backup(entry, entry.tensors, values, scale)

    def _open(self) -> None:
        """Register this swap as open, and begin to listen for merges of peft's adapters."""
        vars(self._scan.parts[0])[self._anchor_name] = _Anchor(self)
        _open_swaps[self._serial_number] = self
        stop_listening = adapters.listen_for_merges(self._scan.modules, self._back_up_base_layers)
        self.on_close.append(stop_listening)

    def _write(self, writes: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Copy the value of each `(tensor, value)` into the tensor."""
        with self._scan.rewriting(tensor for tensor, _ in writes):
            # Copy the values, and do not exchange pointers: FSDP2 gathers from its own storage, of
            # which the shards are only views.
            overwriting.overwrite_all(
                (dtensor.local(tensor), dtensor.local(value)) for tensor, value in writes
            )

    def _back_up_base_layers(self, tuner: nn.Module) -> None:
        """Back up, on the host, the frozen weights that a merge of `tuner` is about to write."""
        base_layers = adapters.unmerged_base_layers(tuner)
        for entry in self._scan.entries:
            if entry.slot_id in self.backups or base_layers.isdisjoint(entry.owners):
                continue
            values = self._cast_guard.values_before_cast(entry) if self._cast_guard else None
            if values is not None:
                self._add_backup(entry, dtensor.clone(values, device="cpu"))
                # Count these modules as touched, so that the end of the swap unmerges them too.
                self.owner_ids.update(map(id, entry.owners))

    def _inner_swaps(self) -> list["Swap"]:
        """Return the open swaps that began after this swap on the same modules, outermost first."""
        inner_swaps = []
        for serial_number, swap in _open_swaps.items():
            began_later = serial_number > self._serial_number
            if began_later and not self.owner_ids.isdisjoint(swap.owner_ids):
                inner_swaps.append(swap)
        return inner_swaps

    def require_innermost(self) -> None:
        """Raise if an inner swap is open and has not begun to end."""
        if any(not swap.is_ending for swap in self._inner_swaps()):
            raise EMAError(
                "Another swap was applied to the model after this one and is still open. "
                "Swaps end in reverse order: restore that one first."
            )

    def restore(self) -> None:
        """Undo this swap, and before it any inner swaps that were left open.

        Raises:
            EMAError: A tensor could not get its live value back. The swap then stays open.
        """
        self.is_ending = True
        try:
            self._undo()
        except (KeyboardInterrupt, SystemExit):
            # Finish the work first. A handler further up may save the model, and must not find a
            # mix of live and averaged weights.
            self._undo()
            raise

    def _undo(self) -> None:
        """Put the live weights back and close the swap.

        While the swap is open, this method can be interrupted anywhere and run again. A second run
        does not finish an interrupted `_close`. A step that fails does not stop the later steps, so
        that as many tensors as possible get their live values back.
        """
        if not self.is_open:
            return
        failures: list[Exception] = []

        for swap in reversed(self._inner_swaps()):
            with _collecting_errors(failures):
                swap.restore()

        # The model may have changed inside the swap. If it cannot be scanned, use the first scan.
        scan_now = self._scan
        has_mixed_gradients = False
        with _collecting_errors(failures):
            has_mixed_gradients = self._began_in_accumulation and self._scan.fsdp.is_in_backward()
            self._scan.fsdp.forget_interrupted_pass(
                keep_unreduced_gradients=self._began_in_accumulation
            )
            scan_now = Scan(self._scan.parts)  # This also reshards the model.

        # A model that `merge_and_unload()` has made keeps the average. Its base weights contain
        # the averaged adapter, so live values in its other tensors would give a mix of the two.
        permanently_merged = adapters.permanently_merged_modules(
            self._scan.modules, scan_now.modules
        )
        backups = self._backups_outside(permanently_merged)

        with _collecting_errors(failures):
            self._scan.prepare_to_overwrite(backup.held_tensors[0] for backup in backups)
        with _collecting_errors(failures):
            self._unmerge_and_drop_derived(scan_now)
        with _collecting_errors(failures):
            assert self._cast_guard
            self._cast_guard.undo_casts(self.backups, skipped_modules=permanently_merged)
        self._put_back(backups, scan_now, failures)
        if not permanently_merged:  # Such a merge removes the adapter's parameters on purpose.
            with _collecting_errors(failures):
                self._refuse_rebuilt_layers(scan_now)
        with _collecting_errors(failures):
            self._restore_modes(backups, scan_now, failures)
            scan_now.fsdp.after_write()

        if failures:
            # The swap stays open, so that the backups last and no step or save can follow.
            raise EMAError(
                f"Could not give all of the model's tensors their live values back "
                f"({cause(failures[0])}). The backup is kept. Once that is fixed, call restore() "
                "on the EMA."
            ) from failures[0]

        restored_names = {backup.entry.name for backup in backups}
        still_averaged = self._averaged_parameter_names - restored_names
        self._close()
        if has_mixed_gradients:
            warn(
                "An exception ended a backward pass inside the swap, while FSDP2 held the "
                "gradients of earlier microbatches. Those may now be lost, or mixed with that "
                "pass's. After the last microbatch, call zero_grad() in place of this step."
            )
        if still_averaged:
            warn(
                "The adapter was merged and unloaded inside the swap, so the merged model stays "
                f"as it was there, with the average of {listing(sorted(still_averaged))}. Their "
                "live values are gone. To go on training, merge a copy of the model."
            )

    def _backups_outside(self, modules: Collection[nn.Module]) -> list[Backup]:
        """Return the backups of the entries that none of `modules` holds."""
        backups = []
        for backup in self.backups.values():
            if not any(owner in modules for owner in backup.entry.owners):
                backups.append(backup)
        return backups

    def _unmerge_and_drop_derived(self, scan_now: Scan) -> None:
        """Undo what peft's merges and eval mode have computed from the averaged weights."""
        # Unmerging subtracts the adapter that the layer holds now. So this has to come before
        # `_put_back`, which replaces the averaged adapter by the live one.
        for layer in adapters.merged_layers_around(scan_now.modules, self.owner_ids):
            layer.unmerge()
        # Note the user's modes only once. A second attempt would see the modes that we have set.
        if not self._modes_at_end:
            self._modes_at_end = self._scan.modes.current()
        self._scan.modes.drop_derived()

    def _put_back(
        self, backups: Sequence[Backup], scan_now: Scan, failures: list[Exception]
    ) -> None:
        """Write each backup into the model, and add the error of each that fails to `failures`."""
        successors = replaced_layers.find_successors(self._scan, scan_now)
        backed_up_ids = {id(tensor) for backup in backups for tensor in backup.held_tensors}
        for backup in backups:
            with _collecting_errors(failures):
                backup.put_back(successors.get(backup.entry.name), backed_up_ids)

    def _refuse_rebuilt_layers(self, scan_now: Scan) -> None:
        """Raise if an averaged parameter is gone, and new state may have been computed from it."""
        averaged = [
            backup
            for backup in self.backups.values()
            if backup.entry.name in self._averaged_parameter_names
        ]
        rebuilt = replaced_layers.rebuilt_names(averaged, self._scan, scan_now)
        if rebuilt:
            raise EMAError(
                f"The model no longer has {listing(rebuilt)}, and what it has instead may be made "
                "from the average. Change that back, and make such changes on a copy of the model"
            )

    def _restore_modes(
        self, backups: Sequence[Backup], scan_now: Scan, failures: list[Exception]
    ) -> None:
        """Give the modules the modes that the user left them in. See [Note: derived weights]."""
        # The backups were taken in the modes of the start, so go to those modes first.
        self._scan.modes.switch_to(self._modes_at_start)
        if self._had_derived_at_start:
            # Entering eval mode has derived the values once more, such as by merging an adapter.
            # The backups contain that merge already, so write them again.
            self._put_back(backups, scan_now, failures)
        # The modes of the end are unknown if an earlier step has failed.
        final_modes = self._modes_at_end if self._modes_at_end else self._modes_at_start
        self._scan.modes.switch_to(final_modes)

    def _close(self) -> None:
        """Unregister this swap, free its memory, and call the functions in `on_close`."""
        del _open_swaps[self._serial_number]
        vars(self._scan.parts[0]).pop(self._anchor_name, None)
        self.backups = {}
        self._cast_guard = None
        while self.on_close:
            callback = self.on_close.pop(0)
            callback()


@contextmanager
def _collecting_errors(failures: list[Exception]) -> Iterator[None]:
    """Append an `Exception` of the block to `failures`, in place of raising it."""
    try:
        yield
    except Exception as error:
        failures.append(error)
