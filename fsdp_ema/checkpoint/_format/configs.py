"""The configs of Hydra and OmegaConf, which are stored as plain data and loaded in place.

They need special handling: a pickled list includes its whole config, reading "???" raises, and
struct mode refuses new keys. The package is not imported unless the user has done so.
"""

import copy
import sys
from contextlib import suppress
from typing import Any


def _omegaconf() -> Any:
    return sys.modules["omegaconf"]


def is_config(value: object) -> bool:
    return "omegaconf" in sys.modules and isinstance(value, _omegaconf().Container)


def as_plain_data(value: Any) -> Any:
    """Return a config as dicts and lists. Any other value stays as it is."""
    if not is_config(value):
        return value
    try:
        return _omegaconf().OmegaConf.to_container(value, resolve=True)
    except _omegaconf().errors.OmegaConfBaseException:  # this run cannot resolve an interpolation
        return _resolved_where_possible(value)


def _resolved_where_possible(config: Any) -> Any:
    plain = _omegaconf().OmegaConf.to_container(config, resolve=False)
    for key in plain if isinstance(plain, dict) else range(len(plain)):
        with suppress(_omegaconf().errors.OmegaConfBaseException):
            plain[key] = as_plain_data(config[key])
    return plain


def _is_config_for(config: object, values: object) -> bool:
    if isinstance(values, dict):
        return isinstance(config, _omegaconf().DictConfig)
    return isinstance(values, list) and isinstance(config, _omegaconf().ListConfig)


def _own_value(config: Any, key: Any) -> Any:
    """Return the value at `key`, or None if it is missing or an interpolation."""
    omegaconf = _omegaconf().OmegaConf
    is_plain = not (omegaconf.is_missing(config, key) or omegaconf.is_interpolation(config, key))
    return config[key] if is_plain else None


def _assign(config: Any, key: Any, value: Any) -> None:
    try:
        config[key] = value
    except _omegaconf().errors.ValidationError:
        if not isinstance(config, _omegaconf().DictConfig) or not isinstance(value, dict | list):
            raise
        # Only a merge builds the dataclass that a field declares. It starts from the defaults.
        config[key] = _omegaconf().MISSING
        config.merge_with({key: value})
        _fill(config[key], value, as_plain_data(config[key]))


def _set(config: Any, key: Any, value: Any, present: Any) -> None:
    """Give `config` a value at a key that it has. `present` is the value there, as plain data."""
    # Assigning a text with "${" in it makes an interpolation, so an unchanged one is skipped.
    is_escaped_text = isinstance(value, str) and "${" in value and value == present
    if _is_config_for(inner := _own_value(config, key), value):
        _fill(inner, value, present)
    elif not is_escaped_text:
        _assign(config, key, value)


def _move_to_the_end(config: Any, key: Any) -> None:
    inner, entry = _own_value(config, key), _omegaconf().OmegaConf.masked_copy(config, [key])
    del config[key]
    if is_config(inner):
        config[key] = inner  # a merge would add the defaults of its dataclass
    else:
        config.merge_with(entry)  # an assignment would turn escaped text into an interpolation


def _sort_keys(config: Any, keys: list[Any]) -> None:
    """Put the keys in this order, which matters where a config lists the steps of a pipeline."""
    if _omegaconf().OmegaConf.get_type(config) is not dict:  # a dataclass has its own order
        return
    is_in_place = True
    for key, found in zip(keys, list(config), strict=True):
        is_in_place &= key == found
        if not is_in_place:  # from the first one that is not, each moves to the end
            _move_to_the_end(config, key)


def _fill(config: Any, values: Any, present: Any) -> None:
    """Give `config` the `values`. `present` is the config as plain data, before any change."""
    with _omegaconf().read_write(config), _omegaconf().open_dict(config):
        if isinstance(values, list):
            if len(values) != len(present):
                config.merge_with(values)  # this replaces the items, and builds their dataclasses
                present = _omegaconf().OmegaConf.to_container(config)
            for index, value in enumerate(values):
                _set(config, index, value, present[index])
            return
        for key in present.keys() - values.keys():
            del config[key]
        for key, value in values.items():
            if key in present:
                _set(config, key, value, present[key])
            else:
                _assign(config, key, value)
        _sort_keys(config, list(values))


def filled(config: Any, values: Any, in_place: bool) -> Any | None:
    """Return `config`, or a copy, with the `values`. If they do not fit, return None instead."""
    if not _is_config_for(config, values):
        return None
    present, trial = as_plain_data(config), copy.deepcopy(config)
    try:
        _fill(trial, values, present)
    except _omegaconf().errors.OmegaConfBaseException:  # such as a field of another type
        return None
    if not in_place:
        return trial
    _fill(config, values, present)
    return config
