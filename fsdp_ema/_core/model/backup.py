"""Keeping each live parameter and buffer during a swap, and putting it back at the end.

See [Note: the swap].
"""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import EMAError
from ..torch import chunking, dtensor, layouts, overwriting, pinned_memory
from .casts import can_be_cast
from .scan import Entry


def can_be_copied(tensor: Tensor) -> bool:
    """Return whether `tensor` has plain values, which a backup can hold."""
    return not tensor.is_meta and not dtensor.is_quantized(tensor)


def make_backup_copies(entries: list[Entry], device: torch.device | None) -> list[Tensor]:
    """Return a copy of each entry's tensor on `device`. None is the device of the tensor.

    Copies that go from an accelerator to the host are made together, in pinned memory.
    """
    going_to_host = [entry for entry in entries if _goes_to_host(entry, device)]
    host_copies = pinned_memory.host_copies(
        [(entry.tensor, entry.tensor.dtype) for entry in going_to_host]
    )
    copies = dict(zip(going_to_host, host_copies, strict=True))
    for entry in entries:
        if entry not in copies:
            copies[entry] = dtensor.clone(entry.tensor, device=device)
    return [copies[entry] for entry in entries]


def _goes_to_host(entry: Entry, backup_device: torch.device | None) -> bool:
    """Return whether the entry is a dense tensor on an accelerator, with its backup on the host."""
    shard = dtensor.local(entry.tensor)
    is_backup_on_host = backup_device == torch.device("cpu")
    return is_backup_on_host and not shard.is_cpu and shard.layout == torch.strided


@dataclass
class Backup:
    """The live value of one tensor during a swap.

    Attributes:
        entry: The parameter or buffer, from the scan at the start of the swap.
        held_tensors: The objects that the modules held when the backup was taken, one for each of
            the entry's names.
        values: The copy of the live values.
        scale: The scale that torchao had computed for a float8 weight, or None.
    """

    entry: Entry
    held_tensors: list[Tensor]
    values: Tensor
    scale: Tensor | None

    def put_back(self, successor: Tensor | None, backed_up_ids: Container[int]) -> None:
        """Write the live value wherever it belongs now. The model may have changed in the swap.

        Args:
            successor: The tensor of a new module that has taken this tensor's name, as when a
                layer is replaced by its copy. None if there is no such tensor.
            backed_up_ids: The `id`s of all tensors that have a backup.
        """
        if self.entry.is_buffer:
            buffer = self._reinstate_buffer()
            if buffer is not None:
                self._write_into(buffer)
        else:
            for parameter in self._parameters_to_write(backed_up_ids):
                self._write_into(parameter)

        if successor is not None:
            if can_be_cast(successor) and not dtensor.is_dtensor(successor):
                successor.data = successor.data.to(self.values.dtype)
            self._write_into(successor)

    def _parameters_to_write(self, backed_up_ids: Container[int]) -> list[Tensor]:
        """Return each parameter object that must get the live value, once."""
        # An original parameter is written even if it was deleted or renamed, because the optimizer
        # may still hold it.
        candidates: list[Tensor | None] = [
            tensor for tensor in self.held_tensors if not self._was_cast_and_removed(tensor)
        ]
        # A new parameter in the same slot, as after `to()`, holds the average and is written too.
        # But another parameter of the model that was tied into the slot has its own backup.
        for table, key in self.entry.slots:
            current = table.get(key)
            if id(current) not in backed_up_ids:
                candidates.append(current)

        by_identity = {id(tensor): tensor for tensor in candidates if tensor is not None}
        return list(by_identity.values())

    def _was_cast_and_removed(self, tensor: Tensor) -> bool:
        """Return whether `tensor` has left the entry's slots, and has another dtype by now."""
        is_in_model = any(table.get(key) is tensor for table, key in self.entry.slots)
        return not is_in_model and tensor.dtype != self.values.dtype

    def _reinstate_buffer(self) -> Tensor | None:
        """Undo a cast of the buffer, or a forward pass's `self.buffer = ...`.

        Returns:
            The tensor that must get the live value, or None if the buffer is to stay as it is.
        """
        original = self.held_tensors[0]
        table, key = self.entry.slots[0]
        if key not in table:
            return None  # The buffer was deleted.

        current = table[key]
        has_old_shape = current is not None and current.shape == self.values.shape
        if has_old_shape and current.device != original.device:
            # The model was moved, and perhaps cast. The buffer stays on its new device.
            table[key] = current.to(original.dtype)
            return table[key]
        if not has_old_shape and not self.entry.persistent:
            # The buffer is a cache that was regrown. Its module has noted the new length, so the
            # old buffer would no longer fit.
            return None

        # Give the original object its old dtype and shape, and put it back into every slot.
        if original.dtype != self.values.dtype:
            original.data = original.data.to(self.values.dtype)
        if original.shape != self.values.shape:
            original.resize_(self.values.shape)
        for (table, key), tensor in zip(self.entry.slots, self.held_tensors, strict=True):
            table[key] = tensor
        return original

    def _write_into(self, tensor: Tensor) -> None:
        """Copy the live value into `tensor`. Raise if the tensor can no longer take that value."""
        if dtensor.is_quantized(tensor) or tensor.dtype != self.values.dtype:
            raise EMAError(
                f"{self.entry.name} was {self.values.dtype} before the swap, and was quantized or "
                "converted in it. Put a plain tensor back, and quantize a copy of the model"
            )

        layout_now = layouts.layout(tensor)
        layout_before = layouts.layout(self.values)
        if layout_now == layout_before:
            source = dtensor.local(self.values)
        elif layout_now.shape == layout_before.shape and not dtensor.is_dtensor(self.values):
            # The tensor was sharded inside the swap, so it takes only its part of the backup.
            source = chunking.shard_of(self.entry.name, self.values, tensor)
        else:
            raise EMAError(
                f"{self.entry.name} had {layout_before} before the swap, and has {layout_now} now. "
                "Change it back, and make such changes outside a swap"
            )

        # A backup is never written again, so a copy from the host needs no wait.
        destination = dtensor.local(tensor)
        overwriting.overwrite(destination, source, non_blocking=not destination.is_cpu)
        overwriting.set_float8_scale(tensor, self.scale)
