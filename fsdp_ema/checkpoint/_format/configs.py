"""The configs of Hydra and OmegaConf, which are stored as plain data and loaded in place.

Their lists would otherwise be pickled with the whole config, reading a missing value would raise,
and in struct mode they take no other keys. The package is not imported unless the user has done so.
"""

import copy
import sys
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
        return _omegaconf().OmegaConf.to_container(value, resolve=False)


def _is_config_for(config: object, values: object) -> bool:
    if isinstance(values, dict):
        return isinstance(config, _omegaconf().DictConfig)
    return isinstance(values, list) and isinstance(config, _omegaconf().ListConfig)


def _own_value(config: Any, key: Any) -> Any:
    """Return the value at `key`, or None if it is missing or an interpolation."""
    omegaconf = _omegaconf().OmegaConf
    is_plain = not (omegaconf.is_missing(config, key) or omegaconf.is_interpolation(config, key))
    return config[key] if is_plain else None


def _set(config: Any, key: Any, value: Any, present: Any) -> None:
    """Give `config` a value at a key that it has. `present` is the value there, as plain data."""
    if _is_config_for(inner := _own_value(config, key), value):
        _fill(inner, value, present)
    elif isinstance(value, str) and "${" in value and value == present:
        pass  # the text was escaped, and would become an interpolation if it were set
    elif isinstance(value, dict | list) and isinstance(config, _omegaconf().DictConfig):
        config.merge_with({key: value})  # unlike an assignment, it makes a field's dataclass
    else:
        config[key] = value


def _fill(config: Any, values: Any, present: Any) -> None:
    """Give `config` the `values`. `present` is the config as plain data, before any change."""
    with _omegaconf().read_write(config), _omegaconf().open_dict(config):
        if isinstance(values, dict):
            for key in present.keys() - values.keys():
                del config[key]
            for key, value in values.items():
                if key in present:
                    _set(config, key, value, present[key])
                else:
                    config.merge_with({key: value})
        elif len(values) == len(present):
            for index, value in enumerate(values):
                _set(config, index, value, present[index])
        else:
            config.merge_with(values)  # which replaces a list's items


def filled(config: Any, values: Any, in_place: bool) -> Any | None:
    """Return `config`, or a copy, with the `values`. If it refuses them, return None, unchanged."""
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
