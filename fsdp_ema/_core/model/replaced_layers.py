"""Finding the layers that were replaced or rebuilt between two scans of a model, as in a swap."""

from collections.abc import Iterable

from torch import Tensor

from .backup import Backup
from .scan import Scan


def successors(before: Scan, now: Scan) -> dict[str, Tensor]:
    """Return the tensors of modules that have replaced others, by the names that they took."""
    if now.modules == before.modules:
        return {}
    modules_before, modules_now = set(before.modules), set(now.modules)
    found = {}
    for name, earlier in before.by_name.items():
        entry = now.by_name.get(name)
        if entry is None or not modules_before.isdisjoint(entry.owners):
            continue
        has_left = modules_now.isdisjoint(earlier.owners)  # and was not just renumbered
        is_another_buffer = entry.is_buffer and not _has_shape(earlier.present, entry.tensor)
        if has_left and not is_another_buffer:
            found[earlier.name] = entry.tensor
    return found


def _has_shape(tensor: Tensor | None, of: Tensor) -> bool:
    return tensor is not None and tensor.shape == of.shape


def rebuilt_names(backups: Iterable[Backup], before: Scan, now: Scan) -> list[str]:
    """Return the backed-up tensors that have left a model which has also gained new state.

    That is what `weight_norm`, fusing and quantizing do. They compute the new from the old.
    """
    slots_before = {slot_id for entry in before.entries for slot_id in entry.slot_ids}
    slots_now = {slot_id for entry in now.entries for slot_id in entry.slot_ids}
    new_modules = set(now.modules) - set(before.modules)
    # A quantized module has its weights only in its state dict.
    if slots_now <= slots_before and not any(module.state_dict() for module in new_modules):
        return []
    tensors_now = {id(tensor) for entry in now.entries for tensor in entry.tensors}
    succeeded = successors(before, now)
    names = []
    for backup in backups:
        entry = backup.entry
        is_held = not tensors_now.isdisjoint(map(id, backup.held_tensors))
        has_a_place = entry.name in succeeded or not slots_now.isdisjoint(entry.slot_ids)
        if not is_held and not has_a_place:
            names.append(entry.name)
    return names
