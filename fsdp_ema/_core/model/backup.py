"""Keeping each live parameter and buffer during a swap, and putting it back at the end."""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import EMAError
from ..torch import chunking, dtensor, layouts, overwriting, pinned_memory
from .casts import can_be_cast
from .scan import Entry


def can_be_copied(buffer: Tensor) -> bool:
    return not buffer.is_meta and not dtensor.is_quantized(buffer)


def make_backup_copies(entries: list[Entry], device: torch.device | None) -> list[Tensor]:
    def leaves_its_device(shard: Tensor) -> bool:
        return device == torch.device("cpu") and not shard.is_cpu and shard.layout == torch.strided

    leaving = [entry for entry in entries if leaves_its_device(dtensor.local(entry.tensor))]
    on_host = dict(
        zip(
            leaving,
            pinned_memory.host_copies([(e.tensor, e.tensor.dtype) for e in leaving]),
            strict=True,
        )
    )
    return [on_host[e] if e in on_host else dtensor.clone(e.tensor, device=device) for e in entries]


@dataclass
class Backup:
    """The live value of one tensor during a swap."""

    entry: Entry
    # The objects that the modules held, one for each of the entry's names.
    held_tensors: list[Tensor]
    values: Tensor
    scale: Tensor | None

    def put_back(self, successor: Tensor | None, backed_up_ids: Container[int]) -> None:
        """Write the live value wherever it belongs now.

        `successor` is the tensor of a new module that has taken this tensor's name, as a copy of a
        layer does. `backed_up_ids` are the `id`s of all tensors that have a backup.
        """
        for tensor in self._destinations(backed_up_ids):
            self._put_into(tensor)
        if successor is not None:
            if can_be_cast(successor) and not dtensor.is_sharded(successor):
                successor.data = successor.data.to(self.values.dtype)
            self._put_into(successor)

    def _destinations(self, backed_up_ids: Container[int]) -> list[Tensor]:
        """Where the live value belongs now. The model may have changed inside the swap."""
        if self.entry.is_buffer:
            return self._rebound_buffer()
        # A parameter that was deleted or renamed may still be the optimizer's. One that took its
        # place, as after `to()`, holds the average. One that was tied in has a backup of its own.
        present = [table.get(key) for table, key in self.entry.slots]
        present = [each for each in present if id(each) not in backed_up_ids]
        held = [each for each in self.held_tensors if self._is_held_or_fits(each)]
        found = {id(each): each for each in (*held, *present) if each is not None}
        return list(found.values())

    def _is_held_or_fits(self, tensor: Tensor) -> bool:
        """Tell whether to write `tensor`. One that was cast and then left the model is skipped."""
        is_in_the_model = any(table.get(key) is tensor for table, key in self.entry.slots)
        return is_in_the_model or tensor.dtype == self.values.dtype

    def _rebound_buffer(self) -> list[Tensor]:
        """Undo a cast, or a forward pass's `self.buffer = ...`."""
        original = self.held_tensors[0]
        table, key = self.entry.slots[0]
        if key not in table:
            return []  # it was deleted
        now = table[key]
        has_old_shape = now is not None and now.shape == self.values.shape
        if has_old_shape and now.device != original.device:  # the model was moved, and perhaps cast
            table[key] = now.to(original.dtype)
            return [table[key]]
        if not has_old_shape and not self.entry.persistent:
            return []  # a cache that was regrown: its module keeps the new length beside it
        if original.dtype != self.values.dtype:
            original.data = original.data.to(self.values.dtype)
        if original.shape != self.values.shape:
            original.resize_(self.values.shape)
        for (table, key), tensor in zip(self.entry.slots, self.held_tensors, strict=True):
            table[key] = tensor
        return [original]

    def _put_into(self, tensor: Tensor) -> None:
        if dtensor.is_quantized(tensor) or tensor.dtype != self.values.dtype:
            raise EMAError(
                f"{self.entry.name} was {self.values.dtype} before the swap, and was quantized or "
                "converted in it. Put a plain tensor back, and quantize a copy of the model"
            )
        now, before = layouts.layout(tensor), layouts.layout(self.values)
        if now == before:
            values = dtensor.local(self.values)
        elif now.shape == before.shape and not dtensor.is_sharded(self.values):
            values = chunking.shard_of(self.entry.name, self.values, tensor)  # it was sharded
        else:
            raise EMAError(
                f"{self.entry.name} had {before} before the swap, and has {now} now. Change it "
                "back, and make such changes outside a swap"
            )
        # A backup is never written again, so a copy from the host needs no wait.
        into = dtensor.local(tensor)
        overwriting.overwrite(into, values, non_blocking=not into.is_cpu)
        overwriting.set_scale(tensor, self.scale)
