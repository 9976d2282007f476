"""`Stored`: weights from any source, under the flat keys that a DCP folder would give them.

A DCP folder is read by the checkpoint's `Reader`. Anything else is a `ValuesReader`, which offers
the same calls: a `torch.save` file, safetensors files, or a state that is in memory.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata

from .._base.locations import Location
from .._core.average.step_rule import Position
from .._export.source import LazyValue, Spec
from ..checkpoint._format import tree
from ..checkpoint._format.contents import Contents
from ..checkpoint._format.manifest import Models
from ..checkpoint._format.reader import Reader
from ..checkpoint._format.tree import KeyPath
from ..errors import EMAError


def _is_cut_up(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(item, Mapping | Tensor) or _is_cut_up(item) for item in value
    )


def leaves_of(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    """Yield each value inside nested containers, with its path. Check their size first."""
    if isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from leaves_of(item, (*path, str(key)))
    elif _is_cut_up(value):
        for index, item in enumerate(value):
            yield from leaves_of(item, (*path, index))
    elif path:
        yield path, value


def in_memory(key: str, value: object) -> LazyValue:
    if isinstance(value, Tensor) and not value.is_nested:  # which has no shape
        return LazyValue(Spec(key, tuple(value.shape), value.dtype), value.detach)
    return LazyValue(Spec(key), lambda: value)


class ValuesReader(Contents):
    """Weights that are not in a DCP folder.

    Attributes:
        unreadable: The flat keys of values that may be weights, but were not built.
        position: The step count in the header of an export of ours.
        config_step: The step count that diffusers' `EMAModel` writes into a folder's config.
    """

    manifest = step = finite = None

    def __init__(self, path: Location | str, values: Mapping[KeyPath, LazyValue]) -> None:
        """For a state in memory, `path` is what messages call it."""
        self.path, self.models = path, Models()
        self.unreadable: set[str] = set()
        self.position: Position | None = None
        self.config_step: object = None
        self._values: dict[str, LazyValue] = {}
        described = metadata.Metadata({}, {}, {})
        for key_path, lazy in values.items():
            key = tree.flat(key_path)
            self._values[key], described.planner_data[key] = lazy, key_path
            described.state_dict_metadata[key] = _describe(lazy.spec)
        super().__init__(described)

    @property
    def nbytes(self) -> int:
        return sum(lazy.spec.nbytes for lazy in self._values.values())

    def items(self) -> Iterator[tuple[KeyPath, LazyValue]]:
        return ((path, self._values[key]) for key, path in self.keys.items())

    def require_readable(self, key: str) -> None:
        if key in self.unreadable:
            raise EMAError(
                f"Reading {key} in {self.path} would run code, or give no plain values. Save its "
                "tensors as .safetensors."
            )

    def value(self, key: str, like: Tensor | None = None) -> Any:
        """Return one value. Unlike a DCP folder's, a tensor is not cut to the shard of `like`."""
        self.require_readable(key)
        return self._values[key].read()

    def subtree(self, prefix: str) -> Any:
        return tree.build(self.guessed_outline(prefix), self.value)

    def each_chunk(self) -> Iterator[tuple[str, Tensor | None, int]]:
        for key, lazy in self._values.items():
            if lazy.spec.dtype:
                yield key, lazy.read(), lazy.spec.nbytes


def _describe(spec: Spec) -> metadata.STORAGE_TYPES:
    if spec.dtype is None:
        return metadata.BytesStorageMetadata()
    properties = metadata.TensorProperties(spec.dtype)
    return metadata.TensorStorageMetadata(properties, torch.Size(spec.shape), [])


Stored = Reader | ValuesReader
