"""Putting other values into a model, and taking them out again.

Being applied is a state of the model and not of one EMA, so the model owns its open swaps.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .._base import fsdp, sharding, tensors
from ..errors import EMAError
from .scan import Entry, Scan

# The open swaps, outermost first, for finding those of a module's ancestors and children.
_open: WeakValueDictionary[int, "Swap"] = WeakValueDictionary()
_numbers = count()


def write(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy each second tensor's shard into the first, which is a tensor of a resharded model."""
    pairs = list(pairs)
    sharding.prepare_to_overwrite(tensor for tensor, _ in pairs)
    # Values, not pointers: FSDP2 gathers from storage of its own that the shards are views of.
    for tensor, value in pairs:
        tensors.overwrite(sharding.local(tensor), sharding.local(value))
    torch.clear_autocast_cache()


def over(modules: Iterable[nn.Module]) -> list["Swap"]:
    """The open swaps that hold tensors of any of these modules, outermost first."""
    identities = set(map(id, modules)) if _open else set()
    return [swap for swap in _open.values() if not identities.isdisjoint(swap.owners)]


def refuse_if_applied(parts: Sequence[nn.Module], action: str) -> None:
    if over(module for part in parts for module in part.modules()):
        raise EMAError(
            f"Cannot {action} while averaged weights are applied to the model: they would be "
            "taken for the training weights. Leave apply_to_model(), or call restore(), first."
        )


def unswapped(scan: Scan, reader: object) -> dict[str, Tensor]:
    """Each tensor as `reader` should see it live: as it was before any swap.

    Inside the reader's own swap, buffers are the model's present ones, which is how statistics
    are recalibrated for an average.
    """
    swaps = over(scan.modules)
    own = applied_by(scan) is reader
    values = {}
    for entry in scan.entries:
        backups = (swap.backups[entry.place] for swap in swaps if entry.place in swap.backups)
        value = next(backups, entry.tensor)
        current = entry.is_buffer and (own or value.shape != entry.tensor.shape)
        values[entry.name] = entry.tensor if current else value
    return values


def applied_by(scan: Scan) -> object:
    """Whose values the model holds now, or None."""
    swaps = over(scan.modules)
    return swaps[-1].applier if swaps else None


def _can_be_copied(buffer: Tensor) -> bool:
    return not buffer.is_meta and not sharding.is_encoded(buffer)


class _Anchor:
    """On a module, it keeps a swap alive for as long as the model. A copy of the model has none."""

    def __init__(self, swap: "Swap") -> None:
        self.swap = swap

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class Swap:
    """Writes `values` into the model, with a backup of them, of `tracked` and of every buffer."""

    def __init__(
        self,
        applier: object,
        scan: Scan,
        values: Mapping[str, Tensor],
        tracked: Mapping[str, Tensor],
        device: torch.device | None,
    ) -> None:
        self.applier, self._scan = applier, scan
        changed = [entry for entry in scan.entries if values[entry.name] is not entry.tensor]
        self._entries = [
            entry
            for entry in scan.entries
            if entry.name in tracked
            or values[entry.name] is not entry.tensor
            or (entry.is_buffer and _can_be_copied(entry.tensor))
        ]
        self.backups = {e.place: sharding.clone(e.tensor, device=device) for e in self._entries}
        self._buffers = {entry.place: entry.tensor for entry in self._entries if entry.is_buffer}
        self.owners = {id(module) for entry in self._entries for module in entry.owners}
        self._scales = [(entry, sharding.scale_of(entry.tensor)) for entry in self._entries]
        self.is_ending = False
        self._number = next(_numbers)
        self._anchor = vars(scan.parts[0]), f"_fsdp_ema_swap_{self._number}"
        try:
            self._anchor[0][self._anchor[1]], _open[self._number] = _Anchor(self), self
            write((entry.tensor, values[entry.name]) for entry in changed)
        except BaseException:
            self.restore()
            raise

    @property
    def is_open(self) -> bool:
        return self._number in _open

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
        """It can be cut short anywhere and run again."""
        if not self.is_open:
            return
        for swap in reversed(self._inner()):
            swap.restore()
        fsdp.forget_interrupted_pass(self._scan.fsdp)
        fsdp.reshard(self._scan.fsdp)
        entries = [entry for entry in self._entries if not entry.is_buffer or self._rebind(entry)]
        write((entry.tensor, self.backups[entry.place]) for entry in entries)
        for entry, scale in self._scales:
            if scale is not None:
                sharding.set_scale(entry.tensor, scale)
        del _open[self._number]
        self._anchor[0].pop(self._anchor[1], None)
        self.backups, self._buffers = {}, {}

    def _rebind(self, entry: Entry) -> bool:
        """Undo a forward pass's `self.buffer = ...`. True if the old values belong there."""
        original, backup = self._buffers[entry.place], self.backups[entry.place]
        table, key = entry.slots[0]
        now = table.get(key)
        kind = original.device, original.dtype
        if now is not None and now.shape == backup.shape and (now.device, now.dtype) != kind:
            return True  # the model was moved or cast
        if not entry.persistent and (now is None or now.shape != backup.shape):
            return False  # a cache that was regrown: its module keeps the new length beside it
        if original.shape != backup.shape:
            original.resize_(backup.shape)
        for table, key in entry.slots:
            table[key] = original
        return True
