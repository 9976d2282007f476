"""Which tensor of a teacher stands for which tensor of the model, and whether the two fit."""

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

TargetNames = Mapping[str, str] | Callable[[str], str | None]


class Paired(NamedTuple):
    scan: Scan  # of the teacher
    pairs: list[Pair]  # whose copies are to be written
    shared: list[Entry]  # the model's frozen tensors that the teacher uses as they are
    # The model's names for those copies, where the teacher is the model or a part of it.
    reserved: frozenset[str]


class Pairing:
    def __init__(self, module: nn.Module, names: TargetNames | None, follows_buffers: bool) -> None:
        if not isinstance(module, nn.Module):
            raise ValueError(f"target must be an nn.Module, not a {type(module).__name__}.")
        parts = [*names, *names.values()] if isinstance(names, Mapping) else None
        is_replacements = parts is not None and all(isinstance(part, str) for part in parts)
        if not (names is None or is_replacements or callable(names)):
            raise ValueError(
                'target_names must be parts of names to replace, such as {".default.": ".old."}, '
                f"or a function from a name in the model to that in the target, not {names!r}."
            )
        self.module = unwrap(module)
        self._names = names
        self._follows_buffers = follows_buffers

    def _name_in_teacher(self, name: str) -> str | None:
        if callable(self._names):
            try:
                return self._names(name)
            except KeyError:  # a lookup that has only the tensors which the user cares about
                return None
        for old, new in (self._names or {}).items():
            name = name.replace(old, new) if old else new + name
        return name

    def require_matches(self, model: Scan) -> None:
        """Refuse a part of a name that is most likely misspelt."""
        for old in self._names if isinstance(self._names, Mapping) else ():
            if not any(old in name for name in model.by_name):
                raise ValueError(
                    f"target_names replaces {old!r}, which is in none of the model's names: "
                    f"{listing(model.by_name)}."
                )

    def _originals(self, model: Scan, teacher: Scan) -> dict[str, Entry]:
        """The model's tensors, by the names that they would have in the teacher."""
        originals: dict[str, Entry] = {}
        for name, original in model.by_name.items():
            new_name = self._name_in_teacher(name)
            copy = teacher.by_name.get(new_name) if new_name else None
            if new_name is None or (
                self._is_inside(model) and copy and copy.slot_id == original.slot_id
            ):
                continue
            known = originals.setdefault(new_name, original)
            if copy and known is not original:
                raise ValueError(
                    f"target_names makes both {known.name} and {name} into {new_name}. Give each "
                    "tensor of the target one tensor to follow."
                )
        return originals

    def _is_inside(self, model: Scan) -> bool:
        """Whether the teacher is the model itself or a part of it, which takes `target_names`."""
        return self._names is not None and any(each is self.module for each in model.modules)

    def find(self, model: Scan, is_averaged: Callable[[Entry], bool]) -> Paired:
        """Reshard and scan the teacher, and check all of it. It changes nothing."""
        teacher = Scan(self.module)
        originals = self._originals(model, teacher)
        copies = teacher.entries
        if self._is_inside(model) and self.module in model.parts:
            copies = [entry for entry in copies if not originals.keys().isdisjoint(entry.names)]
            if not copies:
                raise ValueError(
                    "The target is the model itself, but target_names turns none of its names into "
                    f"another of them. They are: {listing(model.by_name)}."
                )
        if not self._follows_buffers:
            copies = [entry for entry in copies if not entry.is_buffer]
        pairs = pair_up(originals, copies, "The target", buffers_may_differ=True)
        reserved = self._reserved(model, pairs)
        live_memory: MemoryIndex[Entry] = MemoryIndex()
        for entry in model.entries:
            if entry.name not in reserved:
                live_memory.add(entry.tensor, entry)
        own, shared = [], []
        for pair in pairs:
            _require_alike(pair)
            copy, original = pair
            overlapped = live_memory.overlapping(copy.tensor)
            is_fixed = not original.requires_grad and not is_averaged(original)
            if not overlapped:
                own.append(pair)
            elif is_fixed and aliasing.is_same(copy.tensor, original.tensor):
                shared.append(original)  # such as a frozen encoder that both use
            else:
                raise EMAError(
                    f"The target's {copy.name} shares its memory with the model's "
                    f"{overlapped[0].name}, so the average would overwrite the training weights. "
                    "Give the target tensors of its own: load it without assign=True, and share "
                    "only layers that stay frozen."
                )
        return Paired(teacher, own, shared, reserved)

    def _reserved(self, model: Scan, pairs: list[Pair]) -> frozenset[str]:
        if not self._is_inside(model):
            return frozenset()
        written = {slot_id for pair in pairs for slot_id in pair.copy.slot_ids}
        reserved: set[str] = set()
        for entry in model.entries:
            if written.issuperset(entry.slot_ids):
                reserved.update(entry.names)
        if both := [pair.original.name for pair in pairs if pair.original.name in reserved]:
            raise ValueError(
                f"With these target_names, {listing(both)} would be both averaged and overwritten "
                "by an average. Use a second EMA for an average of an average."
            )
        return frozenset(reserved)


def _require_alike(pair: Pair) -> None:
    copy, original = pair.copy.tensor, pair.original.tensor
    is_plain_buffer = pair.copy.is_buffer and not any(map(dtensor.is_sharded, (copy, original)))
    if not is_plain_buffer and not sharded_alike(copy, original):
        raise EMAError(
            f"The target has {pair.copy.name} with {layouts.layout(copy)}, but the model's has "
            f"{layouts.layout(original)}. Shard the target as the model is sharded, or fill it "
            "with copy_to() when you need it."
        )
