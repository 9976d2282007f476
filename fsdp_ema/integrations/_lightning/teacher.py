"""`target=` in the Lightning callback: finding a teacher inside the module, and its student."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from ..._base.messages import listing, nearest
from ..._core.model.scan import Scan, unwrap
from ..._core.torch.module_internals import without_wrappers


def teacher_options(pl_module: nn.Module, options: Mapping[str, Any]) -> dict[str, Any]:
    """For a teacher inside the module: the teacher itself, and which submodule it follows."""
    target = options.get("target")
    submodules = {without_wrappers(name): each for name, each in pl_module.named_modules()}
    if isinstance(target, str):
        if target not in submodules:
            raise ValueError(f"target={target!r} is no submodule. {nearest(target, submodules)}")
        target = submodules[target]
    if (
        not is_inside(target, pl_module)
        or options.get("target_names") is not None
        or target is pl_module
    ):
        return {"target": target}
    assert target is not None
    prefix = _student_prefix(Scan(pl_module), Scan(target))
    return {"target": target, "target_names": partial(_without_prefix, prefix)}


def is_inside(target: object, pl_module: nn.Module) -> bool:
    return isinstance(target, nn.Module) and unwrap(target) in pl_module.modules()


def _without_prefix(prefix: str, name: str) -> str | None:
    return name.removeprefix(prefix) if name.startswith(prefix) else None


def _student_prefix(whole: Scan, teacher: Scan) -> str:
    """The start of the names of the one trained submodule that has all the teacher's parameters."""
    in_teacher = {slot_id for entry in teacher.entries for slot_id in entry.slot_ids}
    wanted = {name: e for name, e in teacher.by_name.items() if not e.is_buffer}
    first = next(iter(wanted), "")
    prefixes = []
    for prefix in (n.removesuffix(first) for n in whole.by_name if f".{n}".endswith(f".{first}")):
        found = [whole.by_name.get(prefix + name) for name in wanted]
        fitting = [
            entry
            for entry, own in zip(found, wanted.values(), strict=True)
            if entry and entry.tensor.shape == own.tensor.shape
        ]
        trained = [e for e in fitting if e.requires_grad and e.slot_id not in in_teacher]
        if len(fitting) == len(wanted) and trained:
            prefixes.append(prefix)
    if len(prefixes) != 1:
        raise ValueError(
            f"The target could be the average of {listing(map(repr, prefixes))} of the module's "
            'parts. Say which it follows, as in target_names={"student.": ""}.'
        )
    return prefixes[0]
