"""The `config.json` of a model that is not from transformers, diffusers or peft.

A *record* here is a mapping or an instance of a dataclass. It becomes a JSON object.
"""

import json
from collections.abc import Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch

from ..._base.messages import listing
from .folder import ModelFolder
from .model_info import files_written_by

# The types whose `str()` says all that is needed to make the value again.
_WRITTEN_AS_TEXT = (
    PurePath,
    Enum,
    UUID,
    Decimal,
    Fraction,
    complex,
    date,
    time,
    timedelta,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    np.dtype,
)


class _NoJsonForm(Exception):
    """A value, such as a function or a tensor, cannot be written so that it can be read back."""


def add_config(folder: ModelFolder, config: object) -> None:
    """Give `folder` the files of `config`, and a warning of whatever cannot be written."""
    if hasattr(config, "save_pretrained"):
        folder.files |= files_written_by(config.save_pretrained)
    elif _is_record(config):
        _add_record(folder, config)
    elif config is not None:
        folder.add_warning(
            f"No config.json is written: the model's config is a {type(config).__name__}, not a "
            "dataclass or a mapping. Save the model's settings yourself."
        )


def _add_record(folder: ModelFolder, config: object) -> None:
    """Give `folder` a config.json with the fields of a record, and warn of those left out."""
    omitted: list[str] = []
    json_object = _to_json_object(config, "", omitted)
    folder.files["config.json"] = json.dumps(json_object, indent=2) + "\n"
    if omitted:
        folder.add_warning(
            f"config.json leaves out {listing(omitted, most=20)}, which JSON cannot hold. Set "
            "them yourself when you build the model, or it may differ from the exported one."
        )


def _is_record(value: object) -> bool:
    if isinstance(value, Mapping):
        return True
    return is_dataclass(value) and not isinstance(value, type)


def _is_json_scalar(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def _fields_of(record: Any) -> Mapping[object, object]:
    if isinstance(record, Mapping):
        return record
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _to_json_object(record: object, prefix: str, omitted: list[str]) -> dict[object, object]:
    """Return the fields of `record` that JSON can hold, and add the others' paths to `omitted`.

    A field's path is `prefix` followed by its name, such as "encoder.activation".
    """
    json_object: dict[object, object] = {}
    for key, value in _fields_of(record).items():
        path = f"{prefix}{key}"
        if not _is_json_scalar(key):
            omitted.append(path)
            continue
        try:
            json_object[key] = _to_json_value(value, path, omitted)
        except _NoJsonForm:
            omitted.append(path)
    return json_object


def _to_json_value(value: object, path: str, omitted: list[str]) -> object:
    """Return `value` in JSON's types, or raise `_NoJsonForm`.

    A record inside `value` only loses the fields that have no JSON form. Their paths go into
    `omitted`.
    """
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if _is_json_scalar(value):
        return value
    if isinstance(value, _WRITTEN_AS_TEXT):
        return str(value)
    if _is_record(value):
        return _to_json_object(value, f"{path}.", omitted)
    if isinstance(value, Set):
        value = sorted(value, key=str)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        # One bad element takes the whole list with it, since a gap would shift the other elements.
        return [_to_json_value(each, f"{path}[{n}]", omitted) for n, each in enumerate(value)]
    raise _NoJsonForm


def fields_written_as_text(config: object) -> list[str]:
    """Return the fields of a config that hold an object which becomes text, such as an enum.

    Whoever reads config.json gets that text, and not the object.
    """
    if not _is_record(config):
        return []
    names = []
    for key, value in _fields_of(config).items():
        if _holds_object_written_as_text(value):
            names.append(str(key))
    return names


def _holds_object_written_as_text(value: object) -> bool:
    """Return whether `value` is of a type in `_WRITTEN_AS_TEXT`, or contains such a value."""
    if _is_json_scalar(value):
        return False
    if _is_record(value):
        return bool(fields_written_as_text(value))
    if isinstance(value, Sequence | Set):
        return any(map(_holds_object_written_as_text, value))
    return isinstance(value, _WRITTEN_AS_TEXT)
