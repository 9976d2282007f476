"""Finding and replacing the tensors in a checkpoint, at any depth of dicts, lists and tuples.

A checkpoint hook may nest these containers as it likes.
"""

from collections import UserDict
from collections.abc import Callable, Set
from copy import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from ..._core.torch import aliasing

# The mappings that are searched. Other mappings are skipped: a hook may have stored a config, and
# reading all values of a config can raise.
_DICTS = dict | UserDict

T = TypeVar("T")


def tensors_in(value: object) -> list[Tensor]:
    """Return all tensors that are nested in `value`."""
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    with_tensors_replaced(value, collect)
    return found


def with_tensors_replaced(
    value: Any, replace: Callable[[Tensor], Tensor], enclosing_ids: Set[int] = frozenset()
) -> Any:
    """Return `value` with `replace(tensor)` in place of each tensor in it.

    A parameter stays a parameter. A container may belong to the user, so it is never changed in
    place: a container with a replaced tensor is copied, and any other is returned as it is.

    Args:
        value: A tensor, a container, or anything else, which is returned as it is.
        replace: Returns the new tensor, or its argument to leave that tensor alone.
        enclosing_ids: The `id` of each container around `value`. This ends the recursion in a
            container that contains itself.
    """
    if isinstance(value, Tensor):
        replacement = replace(value)
        if isinstance(value, nn.Parameter) and not isinstance(replacement, nn.Parameter):
            return nn.Parameter(replacement, value.requires_grad)
        return replacement
    if not isinstance(value, _DICTS | list | tuple) or id(value) in enclosing_ids:
        return value

    enclosing_ids = enclosing_ids | {id(value)}
    children = value.items() if isinstance(value, _DICTS) else enumerate(value)
    changes = {}  # the new children, by their keys or indices
    for key, child in children:
        new_child = with_tensors_replaced(child, replace, enclosing_ids)
        if new_child is not child:
            changes[key] = new_child
    if not changes:
        return value

    if isinstance(value, tuple):
        new_children = [changes.get(index, child) for index, child in enumerate(value)]
        # A named tuple is made from a list by its `_make`, and any other tuple by its class.
        make = getattr(type(value), "_make", type(value))
        return make(new_children)
    result = copy(value)  # `copy` keeps a state dict's `_metadata`, with the modules' versions
    for key, new_child in changes.items():
        result[key] = new_child
    return result


def with_copies(
    value: T, make_copy: Callable[[Tensor], Tensor], is_wanted: Callable[[Tensor], bool]
) -> T:
    """Return `value` with `make_copy(tensor)` in place of each tensor for which `is_wanted` holds.

    Tied tensors get one copy, so they stay tied.
    """
    copies_by_memory: dict[object, Tensor] = {}

    def copy_if_wanted(tensor: Tensor) -> Tensor:
        if not is_wanted(tensor):
            return tensor
        memory = aliasing.key_of(tensor)
        if memory not in copies_by_memory:
            copies_by_memory[memory] = make_copy(tensor)
        return copies_by_memory[memory]

    return with_tensors_replaced(value, copy_if_wanted)
