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
    """A stand-in for DCP's `TensorProperties`, which keeps only the dtype.

    torch 2.16 adds a field to the pickled state, and the class of an older torch refuses that.
    """

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.dtype = state[0]  # a reader needs nothing else


def _is_metadata_class(value: object) -> bool:
    """Return whether `value` is a class that DCP's `metadata` module defines, and not imports."""
    return isinstance(value, type) and value.__module__ == metadata.__name__


def _find_allowed(module: str, name: str) -> object | None:
    """Return the class or dtype that a name in the pickle stands for, if it is allowed."""
    if module == metadata.__name__:
        if name == "TensorProperties":
            return _Properties
        value = vars(metadata).get(name)
        if _is_metadata_class(value):
            return value
    elif module == "torch":
        value = vars(torch).get(name)
        if value is torch.Size or isinstance(value, torch.dtype):
            return value
    elif (module, name) == ("torch.distributed.checkpoint.filesystem", "_StorageInfo"):
        return torch_internals.dcp_byte_range_class()
    elif (module, name) == ("collections", "OrderedDict"):
        return OrderedDict
    return None  # a reader needs nothing else, such as the path that the checkpoint was saved to


class _FastUnpickler(pickle.Unpickler):
    """An unpickler that checks only the names in a pickle, and not how they are used.

    Its base class is written in C, which matters because the metadata can have millions of objects.
    """

    def find_class(self, module: str, name: str) -> Any:
        return _find_allowed(module, name) or Ignored


class _UntrustedUnpickler(CheckedUnpickler):
    """An unpickler for untrusted metadata, which also checks each use of a name by its rule."""

    def find_allowed(self, module: str, name: str) -> object | None:
        return _find_allowed(module, name)

    def rule_for(self, function: object) -> Rule | None:
        return _rules().get(id(function))


def _is_properties_state(state: object) -> bool:
    """Return whether `state` has the form of a pickled `TensorProperties`.

    That is a tuple of the dtype, layout, `requires_grad`, memory format and `pin_memory`. Further
    fields may follow.
    """
    first_five = tuple_of(exactly(torch.dtype), anything, BOOL, instance_of(Enum), BOOL)
    return type(state) is tuple and first_five(state[:5])


def _dataclass_rule(kind: type, **field_forms: Form) -> Rule:
    """Return the rule for a record that is made with no arguments, and then given its fields."""
    return Rule(new=NO_ARGUMENTS, state=attributes_of(kind, **field_forms))


@cache
def _rules() -> dict[int, Rule]:
    """Return the rule of each allowed class, by the class's id. See [Note: one rule for each name].

    A field that a reader computes with must have the expected form. Otherwise a file could put a
    list where a number belongs, and multiplying by that "number" would build a huge list.
    """
    byte_range_class = torch_internals.dcp_byte_range_class()
    field_forms: dict[type, dict[str, Form]] = {
        metadata.ChunkStorageMetadata: {"offsets": _SHAPE, "sizes": _SHAPE},
        metadata.TensorStorageMetadata: {"size": _SHAPE},
        metadata.MetadataIndex: {
            "fqn": STR,
            "offset": either(NONE, _SHAPE),
            "index": either(NONE, INT),
        },
        byte_range_class: {
            "relative_path": STR,
            "offset": INT,
            "length": INT,
            "transform_descriptors": either(NONE, each(STR, list, tuple)),
        },
    }
    rules = {byte_range_class: _dataclass_rule(byte_range_class, **field_forms[byte_range_class])}
    for kind in filter(_is_metadata_class, vars(metadata).values()):
        if issubclass(kind, Enum):
            rules[kind] = Rule(call=tuple_of(INT))
        else:
            rules[kind] = _dataclass_rule(kind, **field_forms.get(kind, {}))
    rules[_Properties] = Rule(new=NO_ARGUMENTS, state=_is_properties_state)
    rules[torch.Size] = SIZE_RULE
    rules[OrderedDict] = Rule(call=NO_ARGUMENTS, state=attributes_of(OrderedDict), takes_items=True)
    return {id(kind): rule for kind, rule in rules.items()}


def unpickle_metadata(data: bytes, is_bounded: bool) -> object:
    """Return the object in a metadata file, without running code from the file.

    With `is_bounded`, every instruction is checked, and the limits on an untrusted file hold.
    """
    if is_bounded:
        return _UntrustedUnpickler(io.BytesIO(data), is_bounded=True, ignore_unsafe=True).load()
    return _FastUnpickler(io.BytesIO(data)).load()
