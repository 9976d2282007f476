"""`target=` in the Lightning callback: finding a teacher inside the module, and its student.

The *student* is the trained submodule whose average the teacher holds.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from ..._base.messages import listing, nearest
from ..._core.model.scan import Entry, Scan, SlotId, unwrap
from ..._core.torch.module_internals import without_wrappers


def teacher_options(pl_module: nn.Module, options: Mapping[str, object]) -> dict[str, Any]:
    """Return the keywords of `EMA` that describe the teacher, to be laid over `options`.

    The result always has `target`, as a module or None. If the teacher is a submodule of
    `pl_module`, and `options` have no `target_names`, the result also has `target_names` that pair
    the teacher with its student.
    """
    target = options.get("target")
    submodules = {without_wrappers(name): module for name, module in pl_module.named_modules()}
    if isinstance(target, str):
        if target not in submodules:
            raise ValueError(f"target={target!r} is no submodule. {nearest(target, submodules)}")
        target = submodules[target]
    is_a_submodule = is_inside(target, pl_module) and target is not pl_module
    if not is_a_submodule or options.get("target_names") is not None:
        return {"target": target}
    assert isinstance(target, nn.Module)
    prefix = _student_prefix(Scan(pl_module), Scan(target))
    return {"target": target, "target_names": partial(_without_prefix, prefix)}


def is_inside(target: object, pl_module: nn.Module) -> bool:
    """Return whether `target` is `pl_module` or one of its submodules."""
    return isinstance(target, nn.Module) and unwrap(target) in pl_module.modules()


def _without_prefix(prefix: str, name: str) -> str | None:
    """Return the teacher's name for the module's tensor `name`, or None outside the student."""
    return name.removeprefix(prefix) if name.startswith(prefix) else None


def _student_prefix(module: Scan, teacher: Scan) -> str:
    """Return the prefix of the student's names in the whole module, such as "student.".

    Raise unless exactly one submodule could be the student.
    """
    teacher_slots: set[SlotId] = set()
    for entry in teacher.entries:
        teacher_slots.update(entry.slot_ids)
    parameters = {name: entry for name, entry in teacher.by_name.items() if not entry.is_buffer}

    # Each name that ends in the name of the teacher's first parameter gives a candidate.
    first_name = next(iter(parameters), "")
    prefixes = []
    for name in module.by_name:
        if not f".{name}".endswith(f".{first_name}"):
            continue
        prefix = name.removesuffix(first_name)
        if _could_be_student(module, prefix, parameters, teacher_slots):
            prefixes.append(prefix)
    if len(prefixes) != 1:
        raise ValueError(
            f"The target could be the average of {listing(map(repr, prefixes))} of the module's "
            'parts. Say which it follows, as in target_names={"student.": ""}.'
        )
    return prefixes[0]


def _could_be_student(
    module: Scan, prefix: str, teacher_parameters: Mapping[str, Entry], teacher_slots: set[SlotId]
) -> bool:
    """Return whether the submodule at `prefix` is trained and has all the teacher's parameters.

    Args:
        module: The whole module.
        prefix: The start of the submodule's names in `module`.
        teacher_parameters: The teacher's parameters, by their names in the teacher.
        teacher_slots: The slots of the teacher's tensors. A tensor in one of these slots does not
            count as trained, so that the teacher is not taken for its own student.
    """
    matching = []
    for name, in_teacher in teacher_parameters.items():
        entry = module.by_name.get(prefix + name)
        if entry and entry.tensor.shape == in_teacher.tensor.shape:
            matching.append(entry)
    if len(matching) != len(teacher_parameters):
        return False
    return any(entry.requires_grad and entry.slot_id not in teacher_slots for entry in matching)
