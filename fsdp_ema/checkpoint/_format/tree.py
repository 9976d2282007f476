"""A nested value, cut into the leaves that DCP would store, and put together again.

DCP forgets the types of containers and keys, and drops empty mappings. So beside the leaves goes an
*outline*: nested tuples that are `(MAP, an empty mapping of the same type, [(key, node)])`,
`(LIST, [node])` or `(LEAF, flat key, how a DTensor was placed or None)`.
"""

import copy
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..._core.torch import dtensor, module_internals
from . import configs, containers

KeyPath = tuple[str | int, ...]
Node = tuple[Any, ...]
MAP, LIST, LEAF = "map", "list", "leaf"
OUTLINES = "__fsdp_ema__."  # the start of an outline's flat key


def flat(path: KeyPath) -> str:
    return ".".join(map(str, path))


def is_weight(value: object) -> bool:
    """Whether a model holds this very memory, so that it cannot be replaced."""
    return dtensor.is_sharded(value) or isinstance(value, nn.Parameter)


def holds_weights(mapping: Mapping[Any, Any]) -> bool:
    return module_internals.is_module_state(mapping) or any(map(is_weight, mapping.values()))


def was_dtensor(node: Node) -> bool:
    return node[0] == LEAF and bool(node[2])


def leaf_keys(node: Node) -> Iterator[str]:
    """Yield the flat key of each leaf in an outline."""
    if node[0] == LEAF:
        yield node[1]
        return
    children = node[1] if node[0] == LIST else [child for _, child in node[2]]
    for child in children:
        yield from leaf_keys(child)


def _is_cut_up(value: object) -> bool:
    """Whether DCP stores a list item by item."""
    return isinstance(value, list) and any(
        isinstance(item, Mapping | Tensor) or configs.is_config(item) or _is_cut_up(item)
        for item in value
    )


def leaves(holder: Any, slot: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any, Any]]:
    """Each value that DCP stores of `holder[slot]`, as its path, its container and its slot.

    An empty mapping is listed too, though DCP stores nothing of it.
    """
    value = holder[slot]
    if isinstance(value, Mapping) and value:
        for inner in value:
            yield from leaves(value, inner, (*path, str(inner)))
    elif _is_cut_up(value):
        for index in range(len(value)):
            yield from leaves(value, index, (*path, index))
    else:
        yield path, holder, slot


def empty_twin(mapping: Any) -> Any:
    """An empty mapping of the same type, with a `defaultdict`'s factory. None if there is none."""
    try:
        twin = copy.copy(mapping) if isinstance(mapping, dict) else type(mapping)()
        twin.clear()
    except Exception:  # a mapping of any class
        return None
    return twin


def _storable_twin(mapping: object) -> Any:
    try:
        return pickle.loads(pickle.dumps(empty_twin(mapping))) if type(mapping) is not dict else {}
    except Exception:  # a local class, or a factory that is a lambda
        return None


def placed_like(saved: Any, current: Any) -> Any:
    """A value that was read in one piece, with its tensors where those of `current` are."""
    if isinstance(saved, Tensor) and isinstance(current, Tensor) and not current.is_meta:
        return saved.to(current.device)
    if isinstance(saved, dict) and isinstance(current, dict):
        for key in saved.keys() & current.keys():
            saved[key] = placed_like(saved[key], current[key])
    is_sequence = type(saved) in (list, tuple) or hasattr(saved, "_make")  # or a named tuple
    if is_sequence and type(current) is type(saved) and len(current) == len(saved):
        make = getattr(saved, "_make", type(saved))
        return make(map(placed_like, saved, current))
    return saved


def cut_up(
    value: Any,
    path: KeyPath,
    store: Callable[[KeyPath, Any, bool], Node],
    among_weights: bool = False,
) -> Node:
    """The outline of `value`. `store` gets each leaf, and whether it is in a model's state dict."""
    given, value = value, configs.as_plain_data(value)
    if isinstance(value, Mapping):
        of_model = holds_weights(value)
        slots = [(k, cut_up(item, (*path, str(k)), store, of_model)) for k, item in value.items()]
        return MAP, _storable_twin(given), slots
    if _is_cut_up(value):
        return LIST, [cut_up(item, (*path, index), store) for index, item in enumerate(value)]
    return store(path, value, among_weights)


def stored_values(value: object, path: KeyPath) -> list[tuple[KeyPath, Any]]:
    """Return each leaf that a save stores of `value`, with its path."""
    found = []

    def note(inner: KeyPath, leaf: object, _: bool) -> Node:
        found.append((inner, leaf))
        return (LEAF,)

    cut_up(value, path, note)
    return found


def build(node: Node, read: Callable[[str], Any]) -> Any:
    """The value of an outline, with `read(flat key)` for each leaf."""
    if node[0] == LEAF:
        return read(node[1])
    if node[0] == LIST:
        return [build(child, read) for child in node[1]]
    return containers.filled(node[1], {key: build(child, read) for key, child in node[2]})
