"""The swap: putting the average into a model, and the order in which open swaps end.

A swap backs up this rank's shards, copies the averages over them, and later copies the backups
back. Nothing is communicated: the next forward pass all-gathers the new shards as it always does.
That only works from the sharded state, so the model is resharded at both ends. A forward pass with
no backward pass leaves unsharded parameters behind, which FSDP2 would otherwise use again.

Being applied is a state of the model and not of one EMA. A second EMA or a checkpoint must be able
to tell that the model's values are not the training weights, whoever swapped them. So all open
swaps are listed here, each with the modules that it has touched.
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

# The open swaps, outermost first, for finding those of a module's ancestors and children.
_open: WeakValueDictionary[int, "Swap"] = WeakValueDictionary()
_numbers = count()


def over(modules: Iterable[nn.Module]) -> list["Swap"]:
    """The open swaps that hold tensors of any of these modules, outermost first."""
    if not _open:
        return []
    identities = set(map(id, modules))
    return [swap for swap in _open.values() if not identities.isdisjoint(swap.owners)]


def holds_any(entries: Iterable[Entry]) -> bool:
    """Whether an open swap has put other values into one of these tensors."""
    swaps = list(_open.values())
    return bool(swaps) and any(entry.slot_id in each.backups for entry in entries for each in swaps)


def refuse_if_applied(parts: Sequence[nn.Module], action: str) -> None:
    # Each optimizer step asks this, so with no open swap it does not even begin the walk.
    if _open and over(module for part in parts for module in part.modules()):
        raise EMAError(
            f"Cannot {action} while averaged weights are applied to the model: they would be "
            "taken for the training weights. Leave apply_to_model(), or call restore(), first."
        )


def unswapped(scan: Scan) -> dict[str, Tensor]:
    """The live value of each tensor: what it was before any swap."""
    values = {entry.name: entry.tensor for entry in scan.entries}
    swaps = over(scan.modules)
    if not swaps:
        return values
    for entry in scan.entries:
        backups = [swap.backups[entry.slot_id] for swap in swaps if entry.slot_id in swap.backups]
        if not backups:
            continue
        backup = backups[0]  # the outermost swap that touched a tensor has its live value
        if entry.is_buffer and backup.values.shape != entry.tensor.shape:
            continue
        values[entry.name] = backup.values
    return values


def applied_by(modules: Iterable[nn.Module]) -> object:
    """Whose values the model holds now, or None."""
    swaps = over(modules)
    return swaps[-1].applier if swaps else None


class _Anchor:
    """On a module, it keeps a swap alive for as long as the model. A copy of the model has none."""

    def __init__(self, swap: "Swap") -> None:
        self.swap = swap

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ()


class Swap:
    """Writes `values` into the model, with a backup of them, of `tracked` and of every buffer."""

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
        self.owners: set[int] = set()  # the modules that hold the tensors, by identity
        self.afterwards: list[Callable[[], object]] = []  # called once the live weights are back
        self.is_ending = False
        self._scan = scan
        self._modes_before = scan.modes.get()
        self._modes_after: dict[nn.Module, bool] | None = None
        self._had_derived = scan.modes.any_derived()
        writes, to_back_up = [], []
        for entry in scan.entries:
            tensor = entry.tensor
            changes = values[entry.name] is not tensor
            if changes:
                writes.append((tensor, values[entry.name]))
            # A forward pass writes buffers, and a change of mode may write frozen weights.
            is_volatile = entry.is_buffer or scan.modes.may_rewrite(entry.owners)
            may_change = entry.name in tracked or (is_volatile and can_be_copied(tensor))
            if changes or may_change:
                to_back_up.append(entry)
                self.owners.update(map(id, entry.owners))
        if adapters.merged_layers_around(scan.modules, self.owners):
            raise EMAError(
                "Cannot apply the average while a peft adapter is merged into the base weights, "
                "which then hold the live adapter. Call unmerge_adapter() first."
            )
        for entry, copy in zip(
            to_back_up, make_backup_copies(to_back_up, backup_device), strict=True
        ):
            self._add_backup(entry, copy)
        self._casts: CastGuard | None = CastGuard(scan)
        self._averaged_names = {e.name for e in to_back_up if e.name in tracked and not e.is_buffer}
        self._number = next(_numbers)
        self._anchor_name = f"_fsdp_ema_swap_{self._number}"
        try:
            vars(scan.parts[0])[self._anchor_name] = _Anchor(self)
            _open[self._number] = self
            self.afterwards.append(adapters.announce_merges(scan.modules, self._back_up_base))
            with scan.rewriting(tensor for tensor, _ in writes):
                # Values, not pointers: FSDP2 gathers from storage that the shards are views of.
                overwriting.overwrite_all((dtensor.local(t), dtensor.local(v)) for t, v in writes)
        except BaseException:
            self.restore()
            raise

    @property
    def is_open(self) -> bool:
        return self._number in _open

    def _add_backup(self, entry: Entry, values: Tensor) -> None:
        scale = overwriting.scale_of(entry.tensor)
        self.backups[entry.slot_id] = Backup(entry, entry.tensors, values, scale)

    def _back_up_base(self, tuner: nn.Module) -> None:
        """Back up the frozen weights that a merge is about to write, on the host."""
        base_modules = adapters.base_modules(tuner)
        for entry in self._scan.entries:
            if entry.slot_id in self.backups or base_modules.isdisjoint(entry.owners):
                continue
            original = self._casts.before_any_cast(entry) if self._casts else None
            if original is not None:
                self._add_backup(entry, dtensor.clone(original, device="cpu"))
                self.owners.update(map(id, entry.owners))  # so that the end unmerges these too

    def _inner(self) -> list["Swap"]:
        later = (swap for number, swap in _open.items() if number > self._number)
        return [swap for swap in later if not self.owners.isdisjoint(swap.owners)]

    def require_innermost(self) -> None:
        if any(not swap.is_ending for swap in self._inner()):
            raise EMAError(
                "Another swap was applied to the model after this one and is still open. "
                "Swaps end in reverse order: restore that one first."
            )

    def restore(self) -> None:
        """Undo this swap, and first any that were opened inside it and left open."""
        self.is_ending = True
        try:
            self._undo()
        except (KeyboardInterrupt, SystemExit):
            self._undo()  # half-averaged weights must not reach a handler that saves them
            raise

    def _undo(self) -> None:
        """It can be cut short anywhere and run again. No failure keeps it from other tensors."""
        if not self.is_open:
            return
        failures: list[Exception] = []
        for swap in reversed(self._inner()):
            with _noting(failures):
                swap.restore()
        now = self._scan  # the model as it is at the end, if it can be scanned
        with _noting(failures):
            self._scan.fsdp.forget_interrupted_pass()
            now = Scan(self._scan.parts)
        # After `merge_and_unload()` a model keeps the average. Live weights would make it a hybrid.
        merged_for_good = adapters.modules_merged_for_good(self._scan.modules, now.modules)
        backups = self._backups_outside(merged_for_good)
        with _noting(failures):
            self._scan.prepare_to_overwrite(backup.held_tensors[0] for backup in backups)
        with _noting(failures):
            for layer in adapters.merged_layers_around(now.modules, self.owners):
                layer.unmerge()  # while it still holds the adapter that was merged
            self._modes_after = self._modes_after or self._scan.modes.get()
            self._scan.modes.drop_derived()
        with _noting(failures):
            assert self._casts
            self._casts.undo_casts(self.backups, but_for=merged_for_good)
        self._put_back(backups, now, failures)
        if not merged_for_good:
            with _noting(failures):
                self._refuse_rebuilt_layers(now)
        # The backups are of the modes at the start. In those, the modules derive once more, and get
        # the backups again, since those have it already. Only then do they take the user's modes.
        with _noting(failures):
            self._scan.modes.set(self._modes_before)
            if self._had_derived:
                self._put_back(backups, now, failures)
            self._scan.modes.set(self._modes_after or self._modes_before)
            now.fsdp.after_write()
        if failures:
            # The swap stays open, so that the backups last and no step or save can follow.
            raise EMAError(
                f"Could not give all of the model's tensors their live values back "
                f"({cause(failures[0])}). The backup is kept. Once that is fixed, call restore() "
                "on the EMA."
            ) from failures[0]
        given_up = self._averaged_names - {backup.entry.name for backup in backups}
        self._close()
        if given_up:
            warn(
                "The adapter was merged and unloaded inside the swap, so the merged model stays "
                f"as it was there, with the average of {listing(sorted(given_up))}. Their live "
                "values are gone. To go on training, merge a copy of the model."
            )

    def _backups_outside(self, modules: Collection[nn.Module]) -> list[Backup]:
        backups = self.backups.values()
        return [b for b in backups if not any(owner in modules for owner in b.entry.owners)]

    def _put_back(self, backups: Sequence[Backup], now: Scan, failures: list[Exception]) -> None:
        successors = replaced_layers.successors(self._scan, now)
        backed_up_ids = {id(each) for backup in backups for each in backup.held_tensors}
        for backup in backups:
            with _noting(failures):
                backup.put_back(successors.get(backup.entry.name), backed_up_ids)

    def _refuse_rebuilt_layers(self, now: Scan) -> None:
        averaged = [b for b in self.backups.values() if b.entry.name in self._averaged_names]
        if gone := replaced_layers.rebuilt_names(averaged, self._scan, now):
            raise EMAError(
                f"The model no longer has {listing(gone)}, and what it has instead may be made "
                "from the average. Change that back, and make such changes on a copy of the model"
            )

    def _close(self) -> None:
        del _open[self._number]
        vars(self._scan.parts[0]).pop(self._anchor_name, None)
        self.backups, self._casts = {}, None
        while self.afterwards:
            self.afterwards.pop(0)()


@contextmanager
def _noting(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.append(error)
