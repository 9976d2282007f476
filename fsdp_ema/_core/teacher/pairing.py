"""Finding the model's tensor that each tensor of a teacher stands for, and checking that they fit.

The teacher is most often a separate module. With `target_names` it may also be *inside* the model:
the model itself, or one of its submodules.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import nn

from ..._base.messages import listing
from ...errors import EMAError
from ..model.pairs import Pair, pair_up
from ..model.scan import Entry, Scan, unwrap
from ..torch import aliasing, dtensor, layouts
from ..torch.aliasing import MemoryIndex
from ..torch.layouts import sharded_alike

# The `target_names` argument: parts of names to replace, or a function from a name in the model to
# the name in the teacher. The function returns None for a tensor that the teacher does not have.
TargetNames = Mapping[str, str] | Callable[[str], str | None]


class PairedTensors(NamedTuple):
    """The result of pairing a teacher with a model.

    Attributes:
        teacher_scan: The scan of the teacher.
        pairs: The pairs whose teacher tensors we are to write.
        shared: The model's tensors that the teacher uses too, over the same memory. They need no
            copy. Each is a buffer or a frozen parameter, and is not averaged.
        reserved: If the teacher is inside the model, the model's names for the teacher's paired
            tensors. These tensors must not be averaged.
    """

    teacher_scan: Scan
    pairs: list[Pair]
    shared: list[Entry]
    reserved: frozenset[str]


class Pairing:
    """A teacher, and the rule by which its tensors are paired with the model's.

    Args:
        module: The teacher, which the user gave as `target`.
        names: The user's `target_names`. None means that the teacher has the model's names.
        follows_buffers: Whether the teacher's buffers are paired too. If False, the teacher keeps
            its own.
    """

    def __init__(self, module: nn.Module, names: TargetNames | None, follows_buffers: bool) -> None:
        if not isinstance(module, nn.Module):
            raise ValueError(f"target must be an nn.Module, not a {type(module).__name__}.")
        if not (names is None or _is_mapping_of_strings(names) or callable(names)):
            raise ValueError(
                'target_names must be parts of names to replace, such as {".default.": ".old."}, '
                f"or a function from a name in the model to that in the target, not {names!r}."
            )
        self.module = unwrap(module)
        self._target_names = names
        self._follows_buffers = follows_buffers

    def require_matches(self, model: Scan) -> None:
        """Raise if `target_names` replaces a text that no name has. It is then likely misspelt."""
        if not isinstance(self._target_names, Mapping):
            return
        for old in self._target_names:
            if not any(old in name for name in model.by_name):
                raise ValueError(
                    f"target_names replaces {old!r}, which is in none of the model's names: "
                    f"{listing(model.by_name)}."
                )

    def find(self, model: Scan, is_averaged: Callable[[Entry], bool]) -> PairedTensors:
        """Reshard and scan the teacher, pair its tensors, and check them all. No value is written.

        Args:
            model: A scan of the model.
            is_averaged: Returns whether an entry of the model is tracked, or is about to be.
        """
        teacher = Scan(self.module)
        model_entries = self._model_entries_by_teacher_name(model, teacher)
        teacher_entries = self._teacher_entries_to_pair(model, teacher, model_entries)
        pairs = pair_up(model_entries, teacher_entries, "The target", buffers_may_differ=True)
        reserved = self._reserved_names(model, pairs)

        live_memory: MemoryIndex[Entry] = MemoryIndex()
        for entry in model.entries:
            if entry.name not in reserved:
                live_memory.add(entry.tensor, entry)

        # We may write a tensor of the teacher only if that leaves the live weights alone.
        pairs_to_write = []
        shared = []
        for pair in pairs:
            _require_sharded_alike(pair)
            teacher_entry, model_entry = pair
            overlapped = live_memory.overlapping(teacher_entry.tensor)
            may_be_shared = not model_entry.requires_grad and not is_averaged(model_entry)
            if not overlapped:
                pairs_to_write.append(pair)
            elif may_be_shared and aliasing.is_same(teacher_entry.tensor, model_entry.tensor):
                shared.append(model_entry)  # such as a frozen encoder that both modules use
            else:
                raise EMAError(
                    f"The target's {teacher_entry.name} shares its memory with the model's "
                    f"{overlapped[0].name}, so the average would overwrite the training weights. "
                    "Give the target tensors of its own: load it without assign=True, and share "
                    "only layers that stay frozen."
                )
        return PairedTensors(teacher, pairs_to_write, shared, reserved)

    def _is_inside(self, model: Scan) -> bool:
        """Return whether the teacher is the model or a submodule, and `target_names` is given."""
        if self._target_names is None:
            return False
        return any(module is self.module for module in model.modules)

    def _name_in_teacher(self, name: str) -> str | None:
        """Return what `target_names` makes of a name of the model. None means no counterpart."""
        if callable(self._target_names):
            try:
                return self._target_names(name)
            except KeyError:
                # The function may be a lookup that has only the tensors which the user cares about.
                return None

        if self._target_names:
            for old, new in self._target_names.items():
                # An empty text to replace means that `new` is a prefix.
                name = name.replace(old, new) if old else new + name
        return name

    def _model_entries_by_teacher_name(self, model: Scan, teacher: Scan) -> dict[str, Entry]:
        """Return the model's entries, by the names that they would have in the teacher."""
        is_inside = self._is_inside(model)
        model_entries: dict[str, Entry] = {}
        for name, model_entry in model.by_name.items():
            teacher_name = self._name_in_teacher(name)
            if teacher_name is None:
                continue
            teacher_entry = teacher.by_name.get(teacher_name) if teacher_name else None
            if teacher_entry is None:
                # Keep the name, because the error of `pair_up` lists all that the model offers.
                model_entries.setdefault(teacher_name, model_entry)
                continue
            if is_inside and teacher_entry.slot_id == model_entry.slot_id:
                continue  # The name leads to the same tensor, which cannot follow itself.

            first_entry = model_entries.setdefault(teacher_name, model_entry)
            if first_entry is not model_entry:
                raise ValueError(
                    f"target_names makes both {first_entry.name} and {name} into {teacher_name}. "
                    "Give each tensor of the target one tensor to follow."
                )
        return model_entries

    def _teacher_entries_to_pair(
        self, model: Scan, teacher: Scan, model_entries: Mapping[str, Entry]
    ) -> list[Entry]:
        """Return the teacher's entries that are to follow one of the `model_entries`."""
        entries = teacher.entries
        is_model_itself = self._is_inside(model) and self.module in model.parts
        if is_model_itself:
            # The teacher then consists only of the tensors that `target_names` leads to.
            entries = [
                entry for entry in entries if not model_entries.keys().isdisjoint(entry.names)
            ]
            if not entries:
                raise ValueError(
                    "The target is the model itself, but target_names turns none of its names into "
                    f"another of them. They are: {listing(model.by_name)}."
                )
        if not self._follows_buffers:
            entries = [entry for entry in entries if not entry.is_buffer]
        return entries

    def _reserved_names(self, model: Scan, pairs: list[Pair]) -> frozenset[str]:
        """Return the model's names for the paired tensors of a teacher that is inside the model."""
        if not self._is_inside(model):
            return frozenset()

        teacher_slot_ids = {slot_id for pair in pairs for slot_id in pair.copy.slot_ids}
        reserved: set[str] = set()
        for entry in model.entries:
            if teacher_slot_ids.issuperset(entry.slot_ids):
                reserved.update(entry.names)

        conflicts = [pair.original.name for pair in pairs if pair.original.name in reserved]
        if conflicts:
            raise ValueError(
                f"With these target_names, {listing(conflicts)} would be both averaged and "
                "overwritten by an average. Use a second EMA for an average of an average."
            )
        return frozenset(reserved)


def _is_mapping_of_strings(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    return all(isinstance(text, str) for text in (*value, *value.values()))


def _require_sharded_alike(pair: Pair) -> None:
    """Raise if the two tensors have different layouts. An unsharded buffer may differ in shape."""
    teacher_tensor = pair.copy.tensor
    model_tensor = pair.original.tensor
    is_either_sharded = dtensor.is_dtensor(teacher_tensor) or dtensor.is_dtensor(model_tensor)
    if pair.copy.is_buffer and not is_either_sharded:
        return
    if not sharded_alike(teacher_tensor, model_tensor):
        raise EMAError(
            f"The target has {pair.copy.name} with {layouts.layout(teacher_tensor)}, but the "
            f"model's has {layouts.layout(model_tensor)}. Shard the target as the model is "
            "sharded, or fill it with copy_to() when you need it."
        )
