"""One averaged tensor, with what is needed to find its live tensor again."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.scan import Entry, Table
from ..torch import aliasing
from ..torch.aliasing import MemoryView

# torch.nn.utils.prune renames `weight` to `weight_orig`, and puts a buffer `weight_mask` beside it.
PRUNED_SUFFIX, MASK_SUFFIX = "_orig", "_mask"


@dataclass(eq=False)
class ShadowRecord:
    """One average, with what its live tensor was at the last scan."""

    shadow_tensor: Tensor
    names: list[str]
    slots: list[tuple[Table, str]]
    live_id: int  # a reference would keep a replaced tensor alive, and a weak one breaks `to()`
    view: MemoryView | None
    live_dtype: torch.dtype
    is_buffer: bool
    masks: dict[str, Tensor]  # if it is pruned: the mask, by the name that it had before

    @classmethod
    def of(cls, entry: Entry, shadow_tensor: Tensor) -> "ShadowRecord":
        masks = {}
        for name, (_, key), owner in zip(entry.names, entry.slots, entry.owners, strict=True):
            if key.endswith(PRUNED_SUFFIX):
                mask = getattr(owner, key.removesuffix(PRUNED_SUFFIX) + MASK_SUFFIX, None)
                if isinstance(mask, Tensor):
                    masks[name.removesuffix(PRUNED_SUFFIX)] = mask
        tensor = entry.tensor
        return cls(
            shadow_tensor,
            entry.names,
            entry.slots,
            live_id=id(tensor),
            view=aliasing.view_of(tensor),
            live_dtype=tensor.dtype,
            is_buffer=entry.is_buffer,
            masks=masks,
        )
