"""The tensors inside a checkpoint, whose hooks may nest dicts, lists and tuples as they like."""

from collections import UserDict
from collections.abc import Callable, Set
from copy import copy
from typing import Any

from torch import Tensor, nn

from ..._core.torch import aliasing

# Not any mapping: reading all values of a config that a hook has stored can raise.
_DICTS = dict | UserDict


def tensors_in(value: object) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    with_tensors_replaced(value, note)
    return found


def with_tensors_replaced(
    value: Any, replace: Callable[[Tensor], Tensor], enclosing: Set[int] = frozenset()
) -> Any:
    """Return `value` with `replace(tensor)` for each tensor in it. A parameter stays a parameter.

    A container may belong to the user, so one that has to change is copied. `enclosing` has the
    `id` of each container around `value`, since one may contain itself.
    """
    if isinstance(value, Tensor):
        new = replace(value)
        if isinstance(value, nn.Parameter) and not isinstance(new, nn.Parameter):
            return nn.Parameter(new, value.requires_grad)
        return new
    if not isinstance(value, _DICTS | list | tuple) or id(value) in enclosing:
        return value
    changes, enclosing = {}, enclosing | {id(value)}
    for key, old in value.items() if isinstance(value, _DICTS) else enumerate(value):
        new = with_tensors_replaced(old, replace, enclosing)
        if new is not old:
            changes[key] = new
    if not changes:
        return value
    if isinstance(value, tuple):
        items = [changes.get(index, old) for index, old in enumerate(value)]
        make = getattr(type(value), "_make", type(value))  # only a named tuple has `_make`
        return make(items)
    result = copy(value)  # which keeps the modules' versions in a state dict's `_metadata`
    for key, new in changes.items():
        result[key] = new
    return result


def with_copies(
    value: Any, make_copy: Callable[[Tensor], Tensor], is_wanted: Callable[[Tensor], bool]
) -> Any:
    """Return `value` with copies of the wanted tensors. Tied tensors stay tied."""
    copies: dict[object, Tensor] = {}  # by the memory

    def copy_if_wanted(tensor: Tensor) -> Tensor:
        if not is_wanted(tensor):
            return tensor
        memory = aliasing.key_of(tensor)
        if memory not in copies:
            copies[memory] = make_copy(tensor)
        return copies[memory]

    return with_tensors_replaced(value, copy_if_wanted)
