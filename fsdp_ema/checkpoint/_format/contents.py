"""A checkpoint's keys and shapes, as far as DCP's metadata tells. Nothing here reads a file.

DCP flattens the state: `{"ema": {"shadow": {"fc.bias": t}}}` is stored under the *flat key*
`ema.shadow.fc.bias`. A name may have dots of its own, so a flat key cannot be split again. The
metadata therefore also has the key's *path*, here `("ema", "shadow", "fc.bias")`. A *prefix* is the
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
    """The shape and dtype of a whole stored tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Contents:
    """An index of a checkpoint's flat keys, and of the containers that they were in.

    `key in contents` is true for the flat key of a value. `has` also accepts a container's prefix.
    """

    def __init__(self, metadata: Metadata) -> None:
        self._metadata_by_key = metadata.state_dict_metadata
        self._paths = metadata.planner_data or {}

    def __contains__(self, key: str) -> bool:
        return key in self._metadata_by_key

    @cached_property
    def keys(self) -> dict[str, KeyPath]:
        """The path of each flat key of the user's state. Outlines and our records are left out."""
        paths = {}
        for key in self._metadata_by_key:
            if not key.startswith(tree.OUTLINES):
                paths[key] = tuple(self._paths.get(key, (key,)))
        return paths

    @cached_property
    def _keys_by_prefix(self) -> dict[str, list[str]]:
        """The flat keys inside each container, at any depth."""
        keys_by_prefix: dict[str, list[str]] = {}
        for key, path in self.keys.items():
            for depth in range(1, len(path)):
                prefix = tree.flat(path[:depth])
                keys_by_prefix.setdefault(prefix, []).append(key)
        return keys_by_prefix

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self._metadata_by_key)

    def has(self, prefix: str) -> bool:
        """Return whether a value or a container, even an empty one, was saved at `prefix`."""
        if prefix in self or prefix in self._keys_by_prefix:
            return True
        return tree.OUTLINES + prefix in self  # an empty container leaves only its outline

    def under(self, prefix: str) -> dict[str, str]:
        """Return the flat keys inside the container at `prefix`, by what follows the prefix.

        For example, `under("ema")` has `{"shadow.fc.bias": "ema.shadow.fc.bias"}`.
        """
        keys = self._keys_by_prefix.get(prefix, ())
        return {key[len(prefix) + 1 :]: key for key in keys}

    def at_or_below(self, prefix: str) -> list[str]:
        """Return the flat keys that equal `prefix`, or start with `prefix` and a dot.

        Unlike `under`, this compares only text, so `prefix` need not be that of a container.
        """
        # "/" is the character after ".", so these two bounds enclose exactly the keys below.
        start = bisect_left(self._sorted_keys, f"{prefix}.")
        end = bisect_left(self._sorted_keys, f"{prefix}/")
        below = self._sorted_keys[start:end]
        if prefix in self:
            return [prefix, *below]
        return below

    def prefixes(self) -> list[str]:
        """Return the prefix of each container that holds a stored value."""
        return list(self._keys_by_prefix)

    def top_keys(self) -> list[str]:
        """Return the top-level keys of the saved state, sorted."""
        return sorted({str(path[0]) for path in self.keys.values()})

    def children(self, prefix: str) -> dict[str | int, str]:
        """Return each key or index of the container at `prefix`, with the flat key of its value."""
        children = {}
        for key in self._keys_by_prefix.get(prefix, ()):
            path = self.keys[key]
            # Find how many parts of the path make up the prefix. The next part names the child.
            depth = 1
            while tree.flat(path[:depth]) != prefix:
                depth += 1
            children[path[depth]] = f"{prefix}.{path[depth]}"
        return children

    def spec(self, key: str) -> StoredSpec | None:
        """Return a stored tensor's shape and dtype, or None if no tensor is stored at `key`."""
        stored = self._metadata_by_key.get(key)
        if not isinstance(stored, TensorStorageMetadata):
            return None
        return StoredSpec(tuple(stored.size), stored.properties.dtype)

    def guessed_outline(self, prefix: str) -> Node:
        """Return an outline of the value at `prefix` that is made from the paths alone.

        Paths do not record types, so the containers are dicts with text keys, and lists. See
        [Note: outlines].
        """
        if prefix in self:
            return tree.LEAF, prefix, None
        nodes = {}
        for slot, key in self.children(prefix).items():
            nodes[slot] = self.guessed_outline(key)
        is_list = bool(nodes) and all(isinstance(slot, int) for slot in nodes)
        if not is_list:
            return tree.MAP, {}, list(nodes.items())
        # A gap in a list's indices was an empty dict, of which DCP stores nothing.
        length = int(max(nodes)) + 1
        return tree.LIST, [nodes.get(index, (tree.MAP, {}, [])) for index in range(length)]
