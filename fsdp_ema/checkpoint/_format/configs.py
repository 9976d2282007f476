"""Hydra and OmegaConf configs, which are stored as plain data and loaded back into the config.

A config cannot be treated as any other mapping or list. A pickled `ListConfig` includes the whole
config around it, reading a missing value ("???") raises, and struct mode refuses new keys.

An *interpolation* is a text such as "${a.b}", which OmegaConf resolves each time it is read. An
*escaped* text has a backslash before the "${", and reads as that text without the backslash.

OmegaConf is never imported here. If the user has not imported it, no value can be a config.
"""

import copy
import sys
from contextlib import suppress
from typing import Any, TypeAlias

# A `DictConfig` or a `ListConfig`. The functions below index both kinds with keys of any type,
# which OmegaConf's own annotations do not allow.
_Config: TypeAlias = Any


def _omegaconf() -> Any:
    return sys.modules["omegaconf"]


def is_config(value: object) -> bool:
    return "omegaconf" in sys.modules and isinstance(value, _omegaconf().Container)


def as_plain_data(value: Any) -> Any:
    """Return a config as dicts and lists, with its interpolations resolved where they can be.

    A value that is no config is returned as it is.
    """
    if not is_config(value):
        return value
    try:
        return _omegaconf().OmegaConf.to_container(value, resolve=True)
    except _omegaconf().errors.OmegaConfBaseException:  # this run cannot resolve an interpolation
        return _resolve_entry_by_entry(value)


def _resolve_entry_by_entry(config: _Config) -> Any:
    """Return as plain data a config in which some interpolation cannot be resolved.

    `to_container(resolve=True)` fails as a whole on one such interpolation. So this starts from the
    unresolved data, and replaces each entry that can be read. An entry that raises keeps its raw
    text, such as "${oc.env:UNSET}" or "???".
    """
    plain = _omegaconf().OmegaConf.to_container(config, resolve=False)
    keys = plain.keys() if isinstance(plain, dict) else range(len(plain))
    for key in keys:
        with suppress(_omegaconf().errors.OmegaConfBaseException):
            plain[key] = as_plain_data(config[key])
    return plain


def _can_hold(config: object, values: object) -> bool:
    """Return whether these are a `DictConfig` and a dict, or a `ListConfig` and a list."""
    if isinstance(values, dict):
        return isinstance(config, _omegaconf().DictConfig)
    return isinstance(values, list) and isinstance(config, _omegaconf().ListConfig)


def _literal_value(config: _Config, key: object) -> Any:
    """Return the value at `key`, or None if that value is missing or an interpolation."""
    omegaconf = _omegaconf().OmegaConf
    if omegaconf.is_missing(config, key) or omegaconf.is_interpolation(config, key):
        return None
    return config[key]


def _assign(config: _Config, key: object, value: object) -> None:
    """Do `config[key] = value`, also where the field's type refuses a plain dict or list."""
    try:
        config[key] = value
    except _omegaconf().errors.ValidationError:
        if not isinstance(config, _omegaconf().DictConfig) or not isinstance(value, dict | list):
            raise
        # Only a merge builds the dataclass that a field declares.
        config[key] = _omegaconf().MISSING
        config.merge_with({key: value})
        # The merge starts from the dataclass's defaults, which may have more than `value` has.
        _fill(config[key], value, as_plain_data(config[key]))


def _update_entry(config: _Config, key: object, value: object, old_value: object) -> None:
    """Give `value` to a key that `config` already has. `old_value` is its value as plain data."""
    # Assigning a text that contains "${" makes an interpolation of it. If the entry already reads
    # as that text, as an escaped text does, the entry is left alone.
    is_same_escaped_text = isinstance(value, str) and "${" in value and value == old_value
    child = _literal_value(config, key)
    if _can_hold(child, value):
        _fill(child, value, old_value)
    elif not is_same_escaped_text:
        _assign(config, key, value)


def _move_to_the_end(config: _Config, key: object) -> None:
    """Make `key` the last key of a `DictConfig`, with its value unchanged.

    OmegaConf cannot reorder keys, so the entry is deleted and added again. Both ways to add an
    entry alter some kinds of value, so the value decides which way is used.
    """
    child = _literal_value(config, key)
    config_with_only_this_key = _omegaconf().OmegaConf.masked_copy(config, [key])
    del config[key]
    if is_config(child):
        # Assign a nested config. A merge would add the defaults of its dataclass.
        config[key] = child
    else:
        # Merge any other entry, which copies its raw text. Reading and assigning the value would
        # turn an escaped text into an interpolation.
        config.merge_with(config_with_only_this_key)


def _reorder_keys(config: _Config, wanted_order: list[object]) -> None:
    """Put a config's keys in the wanted order, which matters if they list a pipeline's steps."""
    if _omegaconf().OmegaConf.get_type(config) is not dict:  # a dataclass has its own order
        return
    # The leading keys that are in their places stay. From the first misplaced key on, every key
    # moves to the end in turn.
    is_in_order_so_far = True
    for key, present_key in zip(wanted_order, list(config), strict=True):
        is_in_order_so_far &= key == present_key
        if not is_in_order_so_far:
            _move_to_the_end(config, key)


def _fill(config: _Config, values: Any, old_values: Any) -> None:
    """Give `config` exactly the `values`, even if it is read-only or in struct mode.

    `old_values` is the config as plain data, taken before any change.
    """
    with _omegaconf().read_write(config), _omegaconf().open_dict(config):
        if isinstance(values, list):
            _fill_list(config, values, old_values)
        else:
            _fill_dict(config, values, old_values)


def _fill_list(config: _Config, values: list[object], old_values: list[object]) -> None:
    """Give a writable `ListConfig` exactly the items in `values`."""
    if len(values) != len(old_values):
        config.merge_with(values)  # this replaces the items, and builds their dataclasses
        old_values = _omegaconf().OmegaConf.to_container(config)
    for index, value in enumerate(values):
        _update_entry(config, index, value, old_values[index])


def _fill_dict(
    config: _Config, values: dict[object, object], old_values: dict[object, object]
) -> None:
    """Give a writable `DictConfig` exactly the entries of `values`, in their order."""
    for key in old_values.keys() - values.keys():
        del config[key]
    for key, value in values.items():
        if key in old_values:
            _update_entry(config, key, value, old_values[key])
        else:
            _assign(config, key, value)
    _reorder_keys(config, list(values))


def filled(config: object, values: object, in_place: bool) -> object | None:
    """Return a config with exactly the plain `values`, or None if `config` cannot hold them.

    With `in_place`, the result is `config` itself. Otherwise it is a copy.
    """
    if not _can_hold(config, values):
        return None
    old_values = as_plain_data(config)
    # A copy is filled first, so that a failure leaves the user's config untouched.
    config_copy = copy.deepcopy(config)
    try:
        _fill(config_copy, values, old_values)
    except _omegaconf().errors.OmegaConfBaseException:  # such as a field of another type
        return None
    if not in_place:
        return config_copy
    _fill(config, values, old_values)
    return config
