"""Cutting a nested value into the leaves that DCP would store, and putting it together again.

[Note: outlines]
A *leaf* is a value that DCP stores under one flat key: a tensor, or any other object, which is
pickled whole. DCP *cuts up* every mapping, and every list that holds tensors or mappings: it stores
their contents under longer flat keys. In doing so, it forgets the types of the containers and of
their keys, and it drops empty mappings.

An *outline* records what DCP forgets. The outline of the value at the flat key `key` is stored
under `OUTLINES + key`. It is a tree of *nodes*, which are plain tuples of three kinds:

    (MAP, an empty mapping of the saved type, [(key, node), ...])
    (LIST, [node, ...])
    (LEAF, the leaf's flat key, a DTensor's placements as text)

The empty mapping is None if it could not be made or pickled. The placements are None for a leaf
that was no DTensor. Checkpoints hold these tuples, so their form must not change.

Format 1 and other tools' checkpoints have no outlines. `Contents.guessed_outline` then makes an
outline from the paths of the flat keys.
"""

import copy
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._core.torch import dtensor, module_internals
from . import configs, containers

# The keys and list indices that lead from the top of a state to one value.
KeyPath = tuple[str | int, ...]
# One node of an outline. Its first item is its kind: MAP, LIST or LEAF.
Node = tuple[Any, ...]
MAP = "map"
LIST = "list"
LEAF = "leaf"
# The start of an outline's flat key. The keys in `by_rank.py` start with it too.
OUTLINES = "__fsdp_ema__."


class LeafSlot(NamedTuple):
    """The place of a leaf in a nested value: the leaf is `container[key]`."""

    path: KeyPath
    container: Any
    key: object


def flat(path: KeyPath) -> str:
    """Return the flat key of a path."""
    return ".".join(map(str, path))


def is_weight(value: object) -> bool:
    """Return whether `value` is a DTensor or a parameter, and so is taken for a model's weight.

    A model holds the memory of such a tensor, so a load has to fill it, and cannot replace it.
    """
    return dtensor.is_dtensor(value) or isinstance(value, nn.Parameter)


def holds_weights(mapping: Mapping[Any, object]) -> bool:
    """Return whether `mapping` is a module's state dict, or directly holds a weight."""
    return module_internals.is_module_state(mapping) or any(map(is_weight, mapping.values()))


def is_leaf(node: Node) -> bool:
    return node[0] == LEAF


def was_dtensor(node: Node) -> bool:
    """Return whether `node` is a leaf that was saved from a DTensor, and so has placements."""
    return is_leaf(node) and bool(node[2])


def leaf_keys(node: Node) -> Iterator[str]:
    """Yield the flat key of each leaf in an outline."""
    kind = node[0]
    if kind == LEAF:
        yield node[1]
    elif kind == LIST:
        for child in node[1]:
            yield from leaf_keys(child)
    else:
        for _, child in node[2]:
            yield from leaf_keys(child)


def _is_cut_up(value: object) -> bool:
    """Return whether `value` is a list that is stored item by item, and not as one leaf.

    This is DCP's rule, so a tuple is always one leaf. A config among the items counts as a mapping
    does, because a pickled `ListConfig` would include the whole config around it.

    `_weights/stored.py` has a similar rule that differs on purpose. It looks for weights in other
    tools' files and states, and does not have to match DCP's keys. So it also opens tuples, and it
    has no case for configs.
    """
    if not isinstance(value, list):
        return False
    for item in value:
        if isinstance(item, Mapping | Tensor) or configs.is_config(item) or _is_cut_up(item):
            return True
    return False


def leaf_slots(container: Any, key: object, path: KeyPath) -> Iterator[LeafSlot]:
    """Yield the place of each leaf of the value `container[key]`, whose path is `path`.

    An empty mapping is yielded as a leaf too, although DCP stores nothing of it.
    """
    value = container[key]
    if isinstance(value, Mapping) and value:
        for child_key in value:
            yield from leaf_slots(value, child_key, (*path, str(child_key)))
    elif _is_cut_up(value):
        for index in range(len(value)):
            yield from leaf_slots(value, index, (*path, index))
    else:
        yield LeafSlot(path, container, key)


def empty_copy(mapping: object) -> object | None:
    """Return an empty mapping of the same type as `mapping`, or None if none can be made."""
    try:
        # A dict is copied and cleared, which keeps the factory of a `defaultdict`.
        empty: Any = copy.copy(mapping) if isinstance(mapping, dict) else type(mapping)()
        empty.clear()
    except Exception:  # a user's class can raise anything
        return None
    return empty


def _picklable_empty_copy(mapping: object) -> object | None:
    """Return the empty mapping for a MAP node, or None if it does not survive pickling."""
    if type(mapping) is dict:
        return {}
    try:
        return pickle.loads(pickle.dumps(empty_copy(mapping)))
    except Exception:  # such as a local class, or a factory that is a lambda
        return None


def to_devices_of(saved: Any, current: Any) -> Any:
    """Return `saved`, with each tensor on the device of the tensor at the same place in `current`.

    This is for a value that was unpickled whole, which puts all its tensors on the CPU. The dicts
    in `saved` are changed in place.
    """
    if isinstance(saved, Tensor) and isinstance(current, Tensor) and not current.is_meta:
        return saved.to(current.device)
    if isinstance(saved, dict) and isinstance(current, dict):
        for key in saved.keys() & current.keys():
            saved[key] = to_devices_of(saved[key], current[key])
    is_sequence = type(saved) in (list, tuple) or hasattr(saved, "_make")  # or a named tuple
    if is_sequence and type(current) is type(saved) and len(current) == len(saved):
        make_sequence = getattr(saved, "_make", type(saved))
        return make_sequence(map(to_devices_of, saved, current))
    return saved


def cut_up(
    value: object,
    path: KeyPath,
    store_leaf: Callable[[KeyPath, object, bool], Node],
    among_weights: bool = False,
) -> Node:
    """Hand each leaf of `value` to `store_leaf`, and return the value's outline.

    Args:
        value: Any value. A config is cut up as its plain data.
        path: The path of `value`.
        store_leaf: Called with a leaf's path, the leaf, and its `among_weights`. It returns the
            leaf's node.
        among_weights: Whether `value` lies directly in a mapping that `holds_weights`, such as a
            model's state dict.
    """
    plain = configs.as_plain_data(value)
    if isinstance(plain, Mapping):
        has_weights = holds_weights(plain)
        entries = []
        for key, child in plain.items():
            node = cut_up(child, (*path, str(key)), store_leaf, has_weights)
            entries.append((key, node))
        return MAP, _picklable_empty_copy(value), entries
    if _is_cut_up(plain):
        nodes = [cut_up(item, (*path, index), store_leaf) for index, item in enumerate(plain)]
        return LIST, nodes
    return store_leaf(path, plain, among_weights)


def stored_values(value: object, path: KeyPath) -> list[tuple[KeyPath, object]]:
    """Return `(path, leaf)` for each leaf that a save would store of `value`."""
    leaves = []

    def collect(leaf_path: KeyPath, leaf: object, among_weights: bool) -> Node:
        leaves.append((leaf_path, leaf))
        return (LEAF,)  # the outline is not used

    cut_up(value, path, collect)
    return leaves


def build(node: Node, read: Callable[[str], object]) -> Any:
    """Return the value that an outline describes, with `read(flat key)` for each leaf."""
    kind = node[0]
    if kind == LEAF:
        return read(node[1])
    if kind == LIST:
        return [build(child, read) for child in node[1]]
    empty_mapping = node[1]
    values = {key: build(child, read) for key, child in node[2]}
    return containers.filled(empty_mapping, values)
