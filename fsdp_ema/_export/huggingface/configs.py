"""The `config.json` of a model that is not of transformers, diffusers or peft."""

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
    *(PurePath, Enum, UUID, Decimal, Fraction, complex, date, time, timedelta),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.dtype),
)


class _NoJsonForm(Exception):
    """A value, such as a function or a tensor, cannot be written so that it can be read back."""


def _is_record(value: object) -> bool:
    return isinstance(value, Mapping) or (is_dataclass(value) and not isinstance(value, type))


def _is_json_scalar(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def _json_form(value: Any, path: str, omitted: list[str]) -> object:
    """Return `value` in JSON's types. The paths of the fields that have none go into `omitted`."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if _is_json_scalar(value):
        return value
    if isinstance(value, _WRITTEN_AS_TEXT):
        return str(value)
    if _is_record(value):
        return _json_object(value, f"{path}.", omitted)
    if isinstance(value, Set):
        value = sorted(value, key=str)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        # One bad item takes the whole list with it, since a gap would shift the other items.
        return [_json_form(item, f"{path}[{n}]", omitted) for n, item in enumerate(value)]
    raise _NoJsonForm


def _fields_of(record: Any) -> Mapping[Any, Any]:
    if isinstance(record, Mapping):
        return record
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _json_object(record: Any, prefix: str, omitted: list[str]) -> dict[object, object]:
    written = {}
    for key, value in _fields_of(record).items():
        try:
            if not _is_json_scalar(key):
                raise _NoJsonForm
            written[key] = _json_form(value, f"{prefix}{key}", omitted)
        except _NoJsonForm:
            omitted.append(f"{prefix}{key}")
    return written


def _holds_text_of_an_object(value: object) -> bool:
    if _is_json_scalar(value):
        return False
    if _is_record(value):
        return bool(written_as_text(value))
    if isinstance(value, Sequence | Set):
        return any(map(_holds_text_of_an_object, value))
    return isinstance(value, _WRITTEN_AS_TEXT)


def written_as_text(record: Any) -> list[str]:
    """Return the fields of a config with a value that becomes text, and is read back as text."""
    if not _is_record(record):
        return []
    found = _fields_of(record).items()
    return [str(key) for key, value in found if _holds_text_of_an_object(value)]


def _add_record(folder: ModelFolder, config: object) -> None:
    omitted: list[str] = []
    folder.files["config.json"] = json.dumps(_json_object(config, "", omitted), indent=2) + "\n"
    if omitted:
        folder.add_warning(
            f"config.json leaves out {listing(omitted, most=20)}, which JSON cannot hold. Set "
            "them yourself when you build the model, or it may differ from the exported one."
        )


def add_config(folder: ModelFolder, config: Any) -> None:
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
