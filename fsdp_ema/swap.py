"""Putting other values into a model, and taking them out again.

Being applied is a state of the model and not of one EMA, so all open swaps are on one list.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from . import sharding
from .errors import EMAError
from .tracking import Entry, Scan

_open: list["Swap"] = []


def _values(tensor: Tensor) -> Tensor:
    """The memory behind a tensor, to read or write unseen by autograd."""
    shard = sharding.local(tensor)
    if shard.layout != torch.strided:
        return shard
    # An in-place write to a parameter would bump its version and break a pending backward.
    # An expanded buffer can be written only where it does not repeat.
    shard = shard.data
    if 0 in shard.stride():
        return shard[tuple(slice(None if stride else 1) for stride in shard.stride())]
    return shard


def write(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copy each second tensor's shard into the first, which is a tensor of a resharded model."""
    # Values, not pointers: FSDP2 gathers from storage of its own that the shards are views of.
    for tensor, value in pairs:
        into, values = _values(tensor), sharding.local(value).detach()
        if into.shape != values.shape:
            values = values[tuple(map(slice, into.shape))]
        with torch.inference_mode(into.is_inference()):
            into.copy_(values)
    torch.clear_autocast_cache()


def _over(modules: Iterable[nn.Module]) -> list["Swap"]:
    """The open swaps that hold tensors of any of these modules, outermost first."""
    identities = set(map(id, modules))
    return [swap for swap in _open if not identities.isdisjoint(swap.owners)]


def refuse_if_applied(parts: Sequence[nn.Module], action: str) -> None:
    if _open and _over(module for part in parts for module in part.modules()):
        raise EMAError(
            f"Cannot {action} while averaged weights are applied to the model: they would be "
            "taken for the training weights. Leave apply_to_model(), or call restore(), first."
        )


def unswapped(scan: Scan, reader: object) -> dict[str, Tensor]:
    """Each tensor as `reader` should see it live: as it was before any swap.

    Inside the reader's own swap, buffers are the model's present ones, which is how statistics
    are recalibrated for an average.
    """
    swaps = _over(scan.modules)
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
    swaps = _over(scan.modules)
    return swaps[-1].applier if swaps else None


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
            or (entry.is_buffer and not entry.tensor.is_meta)
        ]
        self.backups = {e.place: sharding.clone(e.tensor, device=device) for e in self._entries}
        self._buffers = {entry.place: entry.tensor for entry in self._entries if entry.is_buffer}
        self.owners = {id(module) for entry in self._entries for module in entry.owners}
        _open.append(self)
        try:
            write((entry.tensor, values[entry.name]) for entry in changed)
        except BaseException:
            self.restore()
            raise

    @property
    def is_open(self) -> bool:
        return self in _open

    def _inner(self) -> list["Swap"]:
        later = _open[_open.index(self) + 1 :]
        return [swap for swap in later if not self.owners.isdisjoint(swap.owners)]

    def require_innermost(self) -> None:
        if self._inner():
            raise EMAError(
                "Another swap was applied to the model after this one and is still open. "
                "Swaps end in reverse order: restore that one first."
            )

    def restore(self) -> None:
        """Undo this swap, and first any that were opened inside it and left open."""
        for swap in reversed(self._inner()):
            swap.restore()
        sharding.recover(self._scan.fsdp)
        sharding.reshard(self._scan.fsdp)
        entries = [entry for entry in self._entries if not entry.is_buffer or self._rebind(entry)]
        write((entry.tensor, self.backups[entry.place]) for entry in entries)
        _open.remove(self)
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
