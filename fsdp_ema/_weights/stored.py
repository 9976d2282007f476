"""`Stored`: weights from any source, under flat keys like those of a DCP folder.

A DCP folder is read by the checkpoint's `Reader`. Anything else is a `ValuesReader`, which offers
the same calls: a `torch.save` file, safetensors files, or a state that is in memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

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


def _has_keys_for_items(value: object) -> TypeGuard[Sequence[object]]:
    """Return whether `value` is a list or a tuple whose items each get a flat key of their own.

    That is so if it has a tensor or a mapping at any depth. The rule for a save, in
    `checkpoint/_format/tree.py`, differs on purpose: a save keeps a tuple in one piece, and also
    splits a list that has a config in it.
    """
    if not isinstance(value, list | tuple):
        return False
    return any(isinstance(item, Mapping | Tensor) or _has_keys_for_items(item) for item in value)


def leaves_of(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    """Yield the path and the value of each leaf inside nested containers.

    The caller must first check the containers' size, since this walk has no limit of its own.
    """
    if isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from leaves_of(item, (*path, str(key)))
    elif _has_keys_for_items(value):
        for index, item in enumerate(value):
            yield from leaves_of(item, (*path, index))
    elif path:  # a leaf that is in no container has no key
        yield path, value


def as_lazy_value(flat_key: str, value: object) -> LazyValue:
    """Wrap a value that is in memory. A nested tensor has no shape, so it counts as no tensor."""
    if isinstance(value, Tensor) and not value.is_nested:
        return LazyValue(Spec(flat_key, tuple(value.shape), value.dtype), value.detach)
    return LazyValue(Spec(flat_key), lambda: value)


class ValuesReader(Contents):
    """A reader of weights that are not in a DCP folder.

    Attributes:
        path: The file or the folder. For a state in memory, a str by which messages call it.
        unreadable: The flat keys of values that may be weights, but were not built or have no
            plain values.
        position: The step count in the header of an export of ours.
        config_step: The step count that diffusers' `EMAModel` writes into a folder's config.
    """

    # A `Reader` has these from our manifest, which other weights lack.
    manifest = None
    step = None
    finite = None

    def __init__(self, path: Location | str, values: Mapping[KeyPath, LazyValue]) -> None:
        self.path = path
        self.models = Models()
        self.unreadable: set[str] = set()
        self.position: Position | None = None
        self.config_step: object = None
        self._values: dict[str, LazyValue] = {}
        # `Contents` answers all questions about keys and shapes from DCP's metadata, so build that.
        dcp_metadata = metadata.Metadata({}, {}, {})
        for key_path, lazy in values.items():
            flat_key = tree.flat(key_path)
            self._values[flat_key] = lazy
            dcp_metadata.planner_data[flat_key] = key_path
            dcp_metadata.state_dict_metadata[flat_key] = _dcp_metadata_of(lazy.spec)
        super().__init__(dcp_metadata)

    @property
    def nbytes(self) -> int:
        return sum(lazy.spec.nbytes for lazy in self._values.values())

    def lazy_values(self) -> dict[KeyPath, LazyValue]:
        """Return each value by its path, as the constructor takes them."""
        return {path: self._values[flat_key] for flat_key, path in self.keys.items()}

    def require_readable(self, key: str) -> None:
        """Raise if the value at the flat `key` is one of the `unreadable`."""
        if key in self.unreadable:
            raise EMAError(
                f"Reading {key} in {self.path} would run code, or give no plain values. Save its "
                "tensors as .safetensors."
            )

    def value(self, key: str, like: Tensor | None = None) -> Any:
        """Return the value at the flat `key`.

        `like` is ignored. A `Reader` would return only this rank's shard of a tensor like it.
        """
        self.require_readable(key)
        return self._values[key].read()

    def subtree(self, prefix: str) -> object:
        """Return the value at `prefix`, or the container there with all of its values."""
        return tree.build(self.guessed_outline(prefix), self.value)

    def each_piece(self) -> Iterator[tuple[str, Tensor | None, int]]:
        """Yield the flat key, the values and the byte count of each tensor, which is one chunk."""
        for flat_key, lazy in self._values.items():
            if lazy.spec.dtype:
                yield flat_key, lazy.read(), lazy.spec.nbytes


def _dcp_metadata_of(spec: Spec) -> metadata.STORAGE_TYPES:
    """Return DCP's description of a value with this `spec`, with no chunks."""
    if spec.dtype is None:
        return metadata.BytesStorageMetadata()
    properties = metadata.TensorProperties(spec.dtype)
    return metadata.TensorStorageMetadata(properties, torch.Size(spec.shape), [])


Stored = Reader | ValuesReader
