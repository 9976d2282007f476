"""Undoing a cast that was made inside a swap, such as the `half()` of an inference pipeline.

The backups are exact, but a 16-bit tensor cannot take them. So the end of a swap first gives each
tensor its dtype back. A frozen parameter has no backup. A cast gives it new memory, though, so it
is enough to hold on to the old memory.
"""

from collections.abc import Collection, Container, Sequence

import torch
from torch import Tensor, nn

from ..torch import aliasing, dtensor, module_internals, overwriting, tensors
from .scan import Entry, Scan

_NARROWER_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _can_be_cast(tensor: Tensor | None) -> bool:
    if tensor is None or nn.parameter.is_lazy(tensor) or dtensor.is_quantized(tensor):
        return False
    return tensor.is_floating_point() and tensor.layout == torch.strided


class CastGuard:
    """Notes a model's dtypes at the beginning of a swap, and restores them at its end."""

    def __init__(self, scan: Scan, backed_up: Container[Entry]) -> None:
        self._parts = scan.parts
        self._dtypes: dict[Entry, torch.dtype] = {}
        self._memory_of_frozen: dict[Entry, Tensor] = {}
        for entry in scan.entries:
            if _can_be_cast(entry.present):
                self._dtypes[entry] = entry.tensor.dtype
                if entry not in backed_up:
                    self._memory_of_frozen[entry] = dtensor.local(entry.tensor).data

    def undo_casts(self, but_for: Collection[nn.Module]) -> None:
        """Restore the dtypes and the frozen values, except in the modules `but_for`."""
        entries = [e for e in self._dtypes if not any(owner in but_for for owner in e.owners)]
        self._restore_dtypes(entries)
        for entry in entries:
            before, tensor = self._memory_of_frozen.get(entry), entry.present
            if before is None or tensor is None or not _can_be_cast(tensor):
                continue
            if _is_rounded_copy(dtensor.local(tensor), before):
                overwriting.overwrite(dtensor.local(tensor), before)

    def _restore_dtypes(self, entries: Sequence[Entry]) -> None:
        dtype_by_id: dict[int, torch.dtype] = {}  # for the parameters, and for their gradients
        for entry in entries:
            dtype = self._dtypes[entry]
            for table, key in entry.slots:
                tensor = table.get(key)
                if tensor is None or tensor.dtype == dtype or not _can_be_cast(tensor):
                    continue
                if entry.is_buffer:
                    table[key] = tensor.to(dtype)
                    continue
                dtype_by_id[id(tensor)] = dtype
                if tensor.grad is not None:
                    dtype_by_id[id(tensor.grad)] = dtype

        def cast_back(tensor: Tensor) -> Tensor:
            dtype = dtype_by_id.get(id(tensor))
            return tensor if dtype is None else tensor.to(dtype)

        if dtype_by_id:
            with torch.inference_mode(False):
                for part in self._parts:
                    module_internals.convert_tensors(part, cast_back)


def _is_rounded_copy(now: Tensor, before: Tensor) -> bool:
    """Tell a tensor that was only cast from one that the user has also written."""
    if aliasing.is_same(now, before) or now.shape != before.shape:
        return False

    def was_cast_through(dtype: torch.dtype) -> bool:
        for ours, theirs in tensors.zip_segments(now.detach(), before):
            if not torch.equal(ours, theirs.to(dtype).to(ours)):
                return False
        return True

    return any(map(was_cast_through, _NARROWER_DTYPES))
