"""Undoing a cast that was made inside a swap, such as the `half()` of an inference pipeline.

A cast gives each parameter and gradient new memory, and leaves the old memory as it was. So a swap
holds on to the old memory, and its end gives that back. This restores the exact values of frozen
parameters and of gradients, which have no backup. It also matters for those that have one: a
pending backward pass, or DeepSpeed's flat buffer, still uses the old memory.

Buffers all have a backup, and `Backup` undoes their casts.
"""

from collections.abc import Container
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..torch import aliasing, comparing, dtensor, layouts, module_internals, overwriting, tensors
from .scan import Entry, Scan, SlotId

_USUAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Original(NamedTuple):
    """A parameter and its gradient, over the memory that they had when the swap began."""

    parameters: list[Tensor]  # the objects that the modules held, one for each name
    data: Tensor
    grad: Tensor | None


def can_be_cast(tensor: Tensor | None) -> bool:
    if tensor is None or nn.parameter.is_lazy(tensor) or dtensor.is_quantized(tensor):
        return False
    return tensor.is_floating_point() and tensor.layout == torch.strided


class CastGuard:
    """Holds the memory that a model's parameters have when a swap begins."""

    @torch.inference_mode(False)
    def __init__(self, scan: Scan) -> None:
        self._parts = scan.parts
        self._originals: dict[Entry, _Original] = {}
        for entry in scan.entries:
            if not entry.is_buffer and can_be_cast(entry.present):
                grad = entry.tensor.grad if entry.tensor.is_leaf else None
                grad_data = grad.data if grad is not None and can_be_cast(grad) else None
                self._originals[entry] = _Original(entry.tensors, entry.tensor.data, grad_data)

    def before_any_cast(self, entry: Entry) -> Tensor | None:
        """Return the values that a parameter would have if `undo_casts` came now."""
        original, now = self._originals.get(entry), entry.present
        if original is None or now is None:
            return None
        uncast = _uncast(now, original.data, original.data.dtype, has_backup=False)
        return now if uncast is None else uncast

    @torch.inference_mode(False)
    def undo_casts(self, backed_up: Container[SlotId], but_for: Container[nn.Module]) -> None:
        """Give the parameters their memory back, except in the modules `but_for`.

        The values of those that are `backed_up` are left to the caller.
        """
        sharded: dict[int, Tensor] = {}  # what is to replace each DTensor, by its `id`
        for entry, (parameters, data, grad_data) in self._originals.items():
            for (table, key), owner in zip(entry.slots, entry.owners, strict=True):
                parameter = table.get(key)
                if owner in but_for or parameter is None:
                    continue
                is_another = not any(parameter is each for each in parameters)
                if is_another and parameter.itemsize < 2:
                    continue  # a quantized one, whose scale may be elsewhere
                before = None if is_another else data  # another may have memory of its own
                grad = parameter.grad if parameter.is_leaf else None
                has_backup = entry.slot_id in backed_up
                _replace(parameter, _uncast(parameter, before, data.dtype, has_backup), sharded)
                if grad is not None:
                    _replace(grad, _uncast(grad, grad_data, data.dtype, has_backup=False), sharded)
        # FSDP2 has references of its own to the shards, and renews them only in `Module.to`.
        for part in self._parts if sharded else ():
            module_internals.convert_tensors(part, lambda each: sharded.pop(id(each), each))


def _uncast(
    now: Tensor, before: Tensor | None, dtype: torch.dtype, has_backup: bool
) -> Tensor | None:
    """Return the tensor whose memory `now` should take, or None if it is fine as it is."""
    if not can_be_cast(now) or aliasing.is_same(now, before):
        return None
    if before is not None and layouts.layout(now) == layouts.layout(before):
        shard, original_shard = dtensor.local(now).detach(), dtensor.local(before)
        was_moved = shard.device != original_shard.device
        if was_moved and now.dtype == before.dtype:
            return None
        if has_backup or _is_rounded_copy(shard, original_shard):
            return dtensor.clone(before, device=shard.device) if was_moved else before.detach()
    return None if now.dtype == dtype else now.detach().to(dtype)


def _replace(tensor: Tensor, by: Tensor | None, sharded: dict[int, Tensor]) -> None:
    """Give `tensor` the memory of `by`. A DTensor of another dtype is only noted in `sharded`."""
    if by is None:
        return
    if dtensor.is_sharded(tensor) and tensor.dtype != by.dtype:
        sharded[id(tensor)] = by
    elif dtensor.is_sharded(tensor):  # it was cast there and back, and FSDP2 has the new memory
        overwriting.overwrite(dtensor.local(tensor), dtensor.local(by))
    else:
        tensor.data = by


def _is_rounded_copy(now: Tensor, before: Tensor) -> bool:
    """Tell a tensor that was only cast, once or twice, from one that the user has also written."""

    def was_cast_through(dtypes: tuple[torch.dtype, ...]) -> bool:
        for ours, theirs in tensors.zip_segments(now, before):
            for dtype in dtypes:
                theirs = theirs.to(dtype)
            if not comparing.has_values(ours, theirs):
                return False
        return True

    return any(map(was_cast_through, product(_USUAL_DTYPES, repeat=2)))
