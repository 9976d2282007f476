"""What a checkpoint holds, as far as DCP's metadata tells."""

from functools import cached_property
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from .._format import tree


class Contents:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._items = metadata.state_dict_metadata

    @cached_property
    def keys(self) -> dict[str, tree.Path]:
        """Each item's flat key, with the keys that led to it in the saved state."""
        nested = self._metadata.planner_data or {}
        found = (key for key in self._items if not key.startswith(tree.OUTLINES))
        return {key: tuple(nested.get(key, (key,))) for key in found}

    @cached_property
    def _by_prefix(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for key, nested in self.keys.items():
            for depth in range(1, len(nested)):
                found.setdefault(tree.flat(nested[:depth]), []).append(key)
        return found

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self._items)

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def has(self, prefix: str) -> bool:
        """Whether a value or a container, even an empty one, was saved at `prefix`."""
        return prefix in self or prefix in self._by_prefix or tree.OUTLINES + prefix in self

    def under(self, prefix: str) -> dict[str, str]:
        """The flat keys inside the mapping or list at `prefix`, by what follows the prefix."""
        return {key[len(prefix) + 1 :]: key for key in self._by_prefix.get(prefix, ())}

    def prefixes(self) -> list[str]:
        return list(self._by_prefix)

    def top_keys(self) -> list[str]:
        return sorted({str(nested[0]) for nested in self.keys.values()})

    def children(self, prefix: str) -> dict[Any, str]:
        """Each slot of the mapping or list at `prefix`, with the flat key of its value."""
        found = {}
        for key in self._by_prefix.get(prefix, ()):
            path = self.keys[key]
            slot = next(path[at] for at in range(1, len(path)) if tree.flat(path[:at]) == prefix)
            found[slot] = f"{prefix}.{slot}"
        return found

    def spec(self, key: str) -> tuple[tuple[int, ...], torch.dtype] | None:
        """A stored tensor's shape and dtype, or None for any other value."""
        item = self._items.get(key)
        if not isinstance(item, TensorStorageMetadata):
            return None
        return tuple(item.size), item.properties.dtype

    def guessed_outline(self, prefix: str) -> tree.Node:
        """The containers as far as the index tells: dicts with text keys, and lists."""
        if prefix in self:
            return tree.LEAF, prefix, None
        nodes = {slot: self.guessed_outline(inner) for slot, inner in self.children(prefix).items()}
        if nodes and all(isinstance(slot, int) for slot in nodes):
            return tree.LIST, [
                nodes.get(slot, (tree.MAP, {}, [])) for slot in range(max(nodes) + 1)
            ]
        return tree.MAP, {}, list(nodes.items())
