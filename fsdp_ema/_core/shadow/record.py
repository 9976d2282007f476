"""`ShadowRecord`: one averaged tensor, with what is needed to find its live tensor again."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.scan import Entry, Table
from ..torch import aliasing
from ..torch.aliasing import MemoryView

# torch.nn.utils.prune renames `weight` to `weight_orig`, and adds a buffer `weight_mask`.
PRUNED_SUFFIX = "_orig"
MASK_SUFFIX = "_mask"


@dataclass(eq=False)
class ShadowRecord:
    """One shadow tensor, and a description of its live tensor as of the last scan.

    Records are compared and hashed by identity.

    Attributes:
        shadow_tensor: The average.
        names: The live tensor's names. A tied tensor has several.
        slots: For each name, the module's table of parameters or buffers, and the key in it.
        live_id: The `id` of the live tensor. A reference would keep a replaced tensor alive, and
            a weak reference breaks `Module.to()`.
        view: The memory of the live tensor, or None if the tensor has no plain memory.
        live_dtype: The dtype of the live tensor, which the average need not have.
        is_buffer: Whether the live tensor is a buffer, as opposed to a parameter.
        masks: The pruning mask of the live tensor, by the name that the tensor had before it was
            pruned. Empty if the tensor is not pruned.
    """

    shadow_tensor: Tensor
    names: list[str]
    slots: list[tuple[Table, str]]
    live_id: int
    view: MemoryView | None
    live_dtype: torch.dtype
    is_buffer: bool
    masks: dict[str, Tensor]

    @classmethod
    def from_entry(cls, entry: Entry, shadow_tensor: Tensor) -> "ShadowRecord":
        """Return a record that pairs `shadow_tensor` with the live tensor of `entry`."""
        masks = _masks_by_unpruned_name(entry)
        live = entry.tensor
        return cls(
            shadow_tensor,
            entry.names,
            entry.slots,
            live_id=id(live),
            view=aliasing.view_of(live),
            live_dtype=live.dtype,
            is_buffer=entry.is_buffer,
            masks=masks,
        )


def _masks_by_unpruned_name(entry: Entry) -> dict[str, Tensor]:
    """Return the mask of each pruned name of `entry`, such as {"fc.weight": fc.weight_mask}."""
    masks = {}
    for name, (_, key), owner in zip(entry.names, entry.slots, entry.owners, strict=True):
        if not key.endswith(PRUNED_SUFFIX):
            continue
        mask_key = key.removesuffix(PRUNED_SUFFIX) + MASK_SUFFIX
        mask = getattr(owner, mask_key, None)
        if isinstance(mask, Tensor):
            masks[name.removesuffix(PRUNED_SUFFIX)] = mask
    return masks
