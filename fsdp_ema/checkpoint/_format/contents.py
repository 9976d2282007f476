"""What a checkpoint holds, as far as DCP's metadata tells. Nothing here reads a file.

DCP flattens the state: `{"ema": {"shadow": {"fc.bias": t}}}` is stored under the *flat key*
`ema.shadow.fc.bias`. A name may have dots of its own, so a flat key cannot be split again. The
metadata therefore also has its *path*, here `("ema", "shadow", "fc.bias")`. A *prefix* is the
flat key of a container: `ema` and `ema.shadow`, but not `ema.shadow.fc`.
"""

from bisect import bisect_left
from functools import cached_property
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from . import tree
from .tree import KeyPath, Node


class StoredSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Contents:
    def __init__(self, metadata: Metadata) -> None:
        self._items = metadata.state_dict_metadata
        self._paths = metadata.planner_data or {}

    def __contains__(self, key: str) -> bool:
        return key in self._items

    @cached_property
    def keys(self) -> dict[str, KeyPath]:
        """The path of each flat key that the user's state had."""
        paths = {}
        for key in self._items:
            if not key.startswith(tree.OUTLINES):
                paths[key] = tuple(self._paths.get(key, (key,)))
        return paths

    @cached_property
    def _keys_by_prefix(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for key, path in self.keys.items():
            for depth in range(1, len(path)):
                found.setdefault(tree.flat(path[:depth]), []).append(key)
        return found

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self._items)

    def has(self, prefix: str) -> bool:
        """Whether a value or a container, even an empty one, was saved at `prefix`."""
        return prefix in self or prefix in self._keys_by_prefix or tree.OUTLINES + prefix in self

    def under(self, prefix: str) -> dict[str, str]:
        """The flat keys inside the container at `prefix`, by what follows the prefix."""
        keys = self._keys_by_prefix.get(prefix, ())
        return {key[len(prefix) + 1 :]: key for key in keys}

    def at_or_below(self, prefix: str) -> list[str]:
        """The flat keys that are `prefix`, or start with it and a dot, whatever their paths."""
        # "/" is the character after ".", so these two bounds enclose exactly the keys below.
        first = bisect_left(self._sorted_keys, f"{prefix}.")
        end = bisect_left(self._sorted_keys, f"{prefix}/")
        below = self._sorted_keys[first:end]
        return [prefix, *below] if prefix in self else below

    def prefixes(self) -> list[str]:
        return list(self._keys_by_prefix)

    def top_keys(self) -> list[str]:
        return sorted({str(path[0]) for path in self.keys.values()})

    def children(self, prefix: str) -> dict[str | int, str]:
        """Each key or index of the container at `prefix`, with the flat key of its value."""
        found = {}
        for key in self._keys_by_prefix.get(prefix, ()):
            path = self.keys[key]
            depth = 1
            while tree.flat(path[:depth]) != prefix:
                depth += 1
            found[path[depth]] = f"{prefix}.{path[depth]}"
        return found

    def spec(self, key: str) -> StoredSpec | None:
        """A stored tensor's shape and dtype, or None for any other value."""
        item = self._items.get(key)
        if not isinstance(item, TensorStorageMetadata):
            return None
        return StoredSpec(tuple(item.size), item.properties.dtype)

    def guessed_outline(self, prefix: str) -> Node:
        """The containers as far as the paths tell: dicts with text keys, and lists."""
        if prefix in self:
            return tree.LEAF, prefix, None
        nodes = {}
        for slot, key in self.children(prefix).items():
            nodes[slot] = self.guessed_outline(key)
        is_list = bool(nodes) and all(isinstance(slot, int) for slot in nodes)
        if not is_list:
            return tree.MAP, {}, list(nodes.items())
        # A gap in a list was an empty dict, of which DCP stores nothing.
        length = int(max(nodes)) + 1
        return tree.LIST, [nodes.get(index, (tree.MAP, {}, [])) for index in range(length)]
