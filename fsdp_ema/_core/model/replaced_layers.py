"""Finding the layers that were replaced or rebuilt between two scans of a model, as in a swap.

A layer is *replaced* if a new module has tensors under its names, as after a `deepcopy` of the
layer. Each such tensor is the *successor* of the old tensor, and gets its live value. A layer is
*rebuilt* if its tensors are gone and the model has new state instead, to which no backup fits.
"""

from collections.abc import Iterable

from torch import Tensor

from .backup import Backup
from .scan import Entry, Scan, SlotId


def find_successors(before: Scan, now: Scan) -> dict[str, Tensor]:
    """Return the tensors of modules that have replaced others, by the old entries' first names."""
    if now.modules == before.modules:
        return {}

    modules_before = set(before.modules)
    modules_now = set(now.modules)
    successors = {}
    for name, old_entry in before.by_name.items():
        new_entry = now.by_name.get(name)
        if new_entry is None:
            continue
        is_in_new_module = modules_before.isdisjoint(new_entry.owners)
        # If the old module is still in the model, it was only renumbered or renamed.
        old_module_has_left = modules_now.isdisjoint(old_entry.owners)
        if not (is_in_new_module and old_module_has_left):
            continue
        if new_entry.is_buffer and not _have_same_shape(old_entry, new_entry):
            continue  # This is a different buffer, which only has the same name.
        successors[old_entry.name] = new_entry.tensor
    return successors


def _have_same_shape(old_entry: Entry, new_entry: Entry) -> bool:
    old_tensor = old_entry.tensor_or_none
    return old_tensor is not None and old_tensor.shape == new_entry.tensor.shape


def rebuilt_names(backups: Iterable[Backup], before: Scan, now: Scan) -> list[str]:
    """Return the names of backed-up tensors that have left a model which has gained new state.

    `weight_norm`, fusing and quantizing change a model in this way. They compute the new state from
    the old tensors, which inside a swap hold the average.
    """
    slots_now = _all_slot_ids(now)
    has_new_slots = not slots_now <= _all_slot_ids(before)
    new_modules = set(now.modules) - set(before.modules)
    # A quantized module adds no slots. It has its weights only in its state dict.
    has_new_state = has_new_slots or any(module.state_dict() for module in new_modules)
    if not has_new_state:
        return []

    tensor_ids_now = {id(tensor) for entry in now.entries for tensor in entry.tensors}
    successors = find_successors(before, now)
    names = []
    for backup in backups:
        entry = backup.entry
        is_still_in_model = any(id(tensor) in tensor_ids_now for tensor in backup.held_tensors)
        is_slot_filled = not slots_now.isdisjoint(entry.slot_ids)
        if not (is_still_in_model or is_slot_filled or entry.name in successors):
            names.append(entry.name)
    return names


def _all_slot_ids(scan: Scan) -> set[SlotId]:
    return {slot_id for entry in scan.entries for slot_id in entry.slot_ids}
