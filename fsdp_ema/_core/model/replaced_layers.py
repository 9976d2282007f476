"""Finding the layers that were replaced or rebuilt between two scans of a model, as in a swap."""

from collections.abc import Iterable

from torch import Tensor

from .backup import Backup
from .scan import Scan


def successors(before: Scan, now: Scan) -> dict[str, Tensor]:
    """Return the tensors of modules that have replaced others, by the names that they took."""
    if now.modules == before.modules:
        return {}
    known_modules = set(before.modules)
    found = {}
    for name, earlier in before.by_name.items():
        entry = now.by_name.get(name)
        if entry and known_modules.isdisjoint(entry.owners):
            found[earlier.name] = entry.tensor
    return found


def rebuilt_names(backups: Iterable[Backup], before: Scan, now: Scan) -> list[str]:
    """Return the backed-up tensors that have left a model which has also gained something new.

    That is what `weight_norm`, fusing and quantizing do. They compute the new from the old.
    """
    slots_before = {slot_id for entry in before.entries for slot_id in entry.slot_ids}
    slots_now = {slot_id for entry in now.entries for slot_id in entry.slot_ids}
    if slots_now <= slots_before and set(now.modules) <= set(before.modules):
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
