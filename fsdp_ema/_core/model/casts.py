"""Undoing a cast that was made inside a swap, such as the `half()` of an inference pipeline.

[Note: casts inside a swap]
The *original memory* of a parameter or a gradient is the memory that it has when a swap begins. A
cast gives each parameter and gradient new memory, and leaves the original memory unchanged. So a
swap holds on to the original memory, and gives it back to each tensor at the end.

This restores the exact values of frozen parameters and of gradients, which have no backup. It also
matters for parameters that do have a backup, because a pending backward pass, or DeepSpeed's flat
buffer, still uses the original memory.

Buffers are not handled here. Each buffer's `Backup` undoes its cast.
"""

from collections.abc import Container
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..torch import aliasing, comparing, dtensor, layouts, module_internals, overwriting, tensors
from .scan import Entry, Scan, SlotId

# The dtypes through which a tensor may have passed on the way to its present dtype.
_USUAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Original(NamedTuple):
    """A parameter and its gradient as they were when the swap began."""

    parameters: list[Tensor]  # the objects that the modules held, one for each name
    data: Tensor  # a tensor over the parameter's original memory
    grad_data: Tensor | None  # the same for the gradient, if there was one that can be cast


def can_be_cast(tensor: Tensor | None) -> bool:
    """Return whether `tensor` is a dense floating-point tensor that is not lazy or quantized."""
    if tensor is None or nn.parameter.is_lazy(tensor) or dtensor.is_quantized(tensor):
        return False
    return tensor.is_floating_point() and tensor.layout == torch.strided


class CastGuard:
    """Holds the original memory of a model's parameters. See [Note: casts inside a swap]."""

    @torch.inference_mode(False)
    def __init__(self, scan: Scan) -> None:
        self._parts = scan.parts
        self._originals: dict[Entry, _Original] = {}
        for entry in scan.entries:
            if entry.is_buffer or not can_be_cast(entry.tensor_or_none):
                continue
            grad = _grad_of(entry.tensor)
            grad_data = grad.data if grad is not None and can_be_cast(grad) else None
            self._originals[entry] = _Original(entry.tensors, entry.tensor.data, grad_data)

    def values_before_cast(self, entry: Entry) -> Tensor | None:
        """Return the values that a parameter would have if `undo_casts` were called now.

        Return None for an entry that is gone, or whose memory this guard does not hold.
        """
        original = self._originals.get(entry)
        current = entry.tensor_or_none
        if original is None or current is None:
            return None
        uncast = _without_cast(current, original.data, original.data.dtype, has_backup=False)
        return current if uncast is None else uncast

    @torch.inference_mode(False)
    def undo_casts(
        self, backed_up: Container[SlotId], skipped_modules: Container[nn.Module]
    ) -> None:
        """Give the parameters and their gradients the original dtype and memory back.

        Args:
            backed_up: The slots of the parameters that have a backup. Their values do not matter
                here, because the caller overwrites them afterwards.
            skipped_modules: The modules whose parameters are to stay as they are.
        """
        dtensor_replacements: dict[int, Tensor] = {}
        for entry, original in self._originals.items():
            for (table, key), owner in zip(entry.slots, entry.owners, strict=True):
                parameter = table.get(key)
                if owner in skipped_modules or parameter is None:
                    continue
                has_backup = entry.slot_id in backed_up
                _undo_cast(parameter, original, has_backup, dtensor_replacements)

        # Replace the DTensors as `Module.to` would. FSDP2 has its own references to the shards,
        # and renews them only on that path.
        if dtensor_replacements:
            for part in self._parts:
                module_internals.convert_tensors(
                    part, lambda tensor: dtensor_replacements.pop(id(tensor), tensor)
                )


def _grad_of(parameter: Tensor) -> Tensor | None:
    return parameter.grad if parameter.is_leaf else None


def _undo_cast(
    parameter: Tensor,
    original: _Original,
    has_backup: bool,
    dtensor_replacements: dict[int, Tensor],
) -> None:
    """Undo the cast of one parameter and of its gradient."""
    is_new_object = not any(parameter is held for held in original.parameters)
    if is_new_object and parameter.itemsize < 2:
        # A new 8-bit parameter is quantized, and its scale may be kept elsewhere.
        return

    # A new parameter object may have memory of its own, so it gets only the original dtype.
    original_data = None if is_new_object else original.data
    dtype = original.data.dtype
    grad = _grad_of(parameter)

    uncast = _without_cast(parameter, original_data, dtype, has_backup)
    if uncast is not None:
        _set_data(parameter, uncast, dtensor_replacements)

    if grad is not None:
        uncast = _without_cast(grad, original.grad_data, dtype, has_backup=False)
        if uncast is not None:
            _set_data(grad, uncast, dtensor_replacements)


def _without_cast(
    current: Tensor, original_data: Tensor | None, dtype: torch.dtype, has_backup: bool
) -> Tensor | None:
    """Return the tensor whose memory `current` should take, or None if it needs no change.

    Args:
        current: A parameter or gradient as it is now.
        original_data: The original memory of `current`, or None if there is none to go back to.
        dtype: The dtype that the parameter had when the swap began.
        has_backup: Whether a backup will overwrite the values afterwards.
    """
    if not can_be_cast(current) or aliasing.is_same(current, original_data):
        return None

    if original_data is not None and layouts.layout(current) == layouts.layout(original_data):
        shard = dtensor.local(current).detach()
        original_shard = dtensor.local(original_data)
        was_moved = shard.device != original_shard.device
        if was_moved and current.dtype == original_data.dtype:
            return None  # A move to another device is not undone.
        # Go back to the original values, unless that would lose a write that no backup undoes.
        if has_backup or _is_rounded_copy(shard, original_shard):
            if was_moved:
                return dtensor.clone(original_data, device=shard.device)
            return original_data.detach()

    # Keep the present values, and restore only the dtype.
    if current.dtype == dtype:
        return None
    return current.detach().to(dtype)


def _set_data(tensor: Tensor, data: Tensor, dtensor_replacements: dict[int, Tensor]) -> None:
    """Give `tensor` the memory of `data`, or the closest thing that a DTensor allows.

    A DTensor that needs another dtype is not changed here. `data` is added to
    `dtensor_replacements` under the `id` of that DTensor, and the caller makes the replacement.
    """
    if not dtensor.is_dtensor(tensor):
        tensor.data = data
    elif tensor.dtype != data.dtype:
        dtensor_replacements[id(tensor)] = data
    else:
        # The DTensor was cast and cast back. FSDP2 now uses the new memory, so copy the values.
        overwriting.overwrite(dtensor.local(tensor), dtensor.local(data))


def _is_rounded_copy(current: Tensor, original: Tensor) -> bool:
    """Return whether `current` is only a cast of `original`, and the user has not written it.

    The values may have been rounded by up to two casts on the way to the dtype of `current`.
    """
    return any(
        _equals_after_casts(current, original, dtypes)
        for dtypes in product(_USUAL_DTYPES, repeat=2)
    )


def _equals_after_casts(current: Tensor, original: Tensor, dtypes: tuple[torch.dtype, ...]) -> bool:
    """Return whether casting `original` to each of `dtypes` in turn gives `current`'s values."""
    for current_segment, expected in tensors.zip_segments(current, original):
        for dtype in dtypes:
            expected = expected.to(dtype)
        if not comparing.has_values(current_segment, expected):
            return False
    return True
