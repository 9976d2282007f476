"""Unpickling DCP's `.metadata` file. DCP's own records are built, and the rest is `Ignored`."""

import io
import pickle
from collections import OrderedDict
from enum import Enum
from functools import cache
from typing import Any

import torch
from torch.distributed.checkpoint import metadata

from ..._storage.allowed_torch import SIZE_RULE
from ..._storage.checked_unpickler import CheckedUnpickler
from ..._storage.pickle_rules import (
    BOOL,
    INT,
    NO_ARGUMENTS,
    NONE,
    STR,
    Form,
    Ignored,
    Rule,
    anything,
    attributes_of,
    each,
    either,
    exactly,
    instance_of,
    shape_in,
    tuple_of,
)
from . import torch_internals

_SHAPE = shape_in(tuple, torch.Size)


class _Properties:
    """Stands for `TensorProperties`, to which torch 2.16 adds a field that older ones refuse."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = state[0]  # a reader needs nothing else


def _find_allowed(module: str, name: str) -> object | None:
    if (module, name) == (metadata.__name__, "TensorProperties"):
        return _Properties
    if module == metadata.__name__ and isinstance(found := vars(metadata).get(name), type):
        if found.__module__ == module:
            return found
    elif (module, name) == ("torch.distributed.checkpoint.filesystem", "_StorageInfo"):
        return torch_internals.dcp_byte_range_class()
    elif module == "torch":
        found = vars(torch).get(name)
        if found is torch.Size or isinstance(found, torch.dtype):
            return found
    elif (module, name) == ("collections", "OrderedDict"):
        return OrderedDict
    return None  # such as the path of the save


class _FastUnpickler(pickle.Unpickler):
    """Checks only the names. It is written in C, and the metadata can have millions of objects."""

    def find_class(self, module: str, name: str) -> Any:
        return _find_allowed(module, name) or Ignored


class _UntrustedUnpickler(CheckedUnpickler):
    def find_allowed(self, module: str, name: str) -> object | None:
        return _find_allowed(module, name)

    def rule_for(self, function: object) -> Rule | None:
        return _rules().get(id(function))


def _is_properties_state(state: Any) -> bool:
    """The dtype, layout, `requires_grad`, memory format and `pin_memory`. More may follow."""
    start = tuple_of(exactly(torch.dtype), anything, BOOL, instance_of(Enum), BOOL)
    return type(state) is tuple and start(state[:5])


def _record(kind: type, **fields: Form) -> Rule:
    return Rule(new=NO_ARGUMENTS, state=attributes_of(kind, **fields))


@cache
def _rules() -> dict[int, Rule]:
    """Return the rule of each allowed class, by its id. See [Note: one rule for each name].

    The fields that a reader computes with have forms, since a list times a number is a long list.
    """
    byte_range = torch_internals.dcp_byte_range_class()
    fields: dict[type, dict[str, Form]] = {
        metadata.ChunkStorageMetadata: {"offsets": _SHAPE, "sizes": _SHAPE},
        metadata.TensorStorageMetadata: {"size": _SHAPE},
        metadata.MetadataIndex: {
            "fqn": STR,
            "offset": either(NONE, _SHAPE),
            "index": either(NONE, INT),
        },
        byte_range: {
            "relative_path": STR,
            "offset": INT,
            "length": INT,
            "transform_descriptors": either(NONE, each(STR, list, tuple)),
        },
    }
    rules = {byte_range: _record(byte_range, **fields[byte_range])}
    for kind in vars(metadata).values():
        if isinstance(kind, type) and kind.__module__ == metadata.__name__:
            is_enum = issubclass(kind, Enum)
            rules[kind] = (
                Rule(call=tuple_of(INT)) if is_enum else _record(kind, **fields.get(kind, {}))
            )
    rules[_Properties] = Rule(new=NO_ARGUMENTS, state=_is_properties_state)
    rules[torch.Size] = SIZE_RULE
    rules[OrderedDict] = Rule(call=NO_ARGUMENTS, state=attributes_of(OrderedDict), takes_items=True)
    return {id(kind): rule for kind, rule in rules.items()}


def unpickle_metadata(data: bytes, is_bounded: bool) -> object:
    """With `is_bounded`, every instruction is checked, and the limits on an untrusted file hold."""
    if is_bounded:
        return _UntrustedUnpickler(io.BytesIO(data), is_bounded=True, ignore_unsafe=True).load()
    return _FastUnpickler(io.BytesIO(data)).load()
