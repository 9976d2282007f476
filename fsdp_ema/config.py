"""Settings as YAML or JSON gives them, turned into the keywords of `EMA`."""

import inspect
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from . import schedules
from ._base import arguments
from ._base.messages import guess, listing, nearest
from ._core.average.step_rule import StepRule
from .schedules import HalfLife

_SCHEDULES = {
    re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower(): kind
    for name in schedules.__all__
    if is_dataclass(kind := getattr(schedules, name))
}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def _absent(value: object) -> bool:
    return value is None or (
        isinstance(value, str) and value.strip().lower() in ("", "none", "null", "~")
    )


def _as_mapping(value: object) -> Any:
    """A dataclass, namespace or named tuple of settings as a dict. A schedule stays one."""
    if is_dataclass(value) and not callable(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return value._asdict()  # type: ignore[attr-defined]
    return dict(vars(value)) if isinstance(value, Namespace | SimpleNamespace) else value


def _boolean(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _BOOLEANS:
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return _BOOLEANS[word]


def _number(name: str, value: object) -> Any:
    """YAML 1.1 reads 1e-3 as text, and people write 1e4 for a count."""
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            raise ValueError(f"{name} must be a number, not {value!r}.") from None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _word(name: str, value: object) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _validation(name: str, value: object) -> bool | str:
    if _word(name, value) == "both":
        return "both"
    if str(value).strip().lower() not in _BOOLEANS:
        raise ValueError(f"{name} must be true, false or both, not {value!r}.")
    return _boolean(name, value)


def _as_is(name: str, value: object) -> Any:
    return value


def _decay(name: str, value: object) -> Any:
    value = _as_mapping(value)
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z_ -]+", value):
        value = {"type": value}
    if not isinstance(value, Mapping):
        return _number(name, value)
    given = {key: item for key, item in value.items() if not _absent(item)}
    if "type" not in given:
        raise ValueError(f"{name} needs a 'type', one of: {', '.join(_SCHEDULES)}.")
    written = given.pop("type")
    letters = re.sub(r"[^a-z]", "", str(written).lower())
    kind = next((key for key in _SCHEDULES if key.replace("_", "") == letters), None)
    if kind is None:
        raise ValueError(f"{name} has the unknown type {written!r}. {nearest(written, _SCHEDULES)}")
    make: Any = _SCHEDULES[kind]
    if kind == "half_life" and "samples" in given:
        make = HalfLife.from_samples
    parameters = inspect.signature(make).parameters
    if unknown := [f"{k!r}. {guess(k, parameters)}" for k in given if k not in parameters]:
        known = listing(parameters, len(parameters))
        raise ValueError(f"The {kind} schedule has no {'Nor has it '.join(unknown)}Known: {known}.")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in given:
            raise ValueError(f"The {kind} schedule needs {key!r}. Add it to {name}.")
    readers = {"schedule": _decay, "anneal": _word}
    return make(
        **{key: readers.get(key, _number)(f"{name}.{key}", item) for key, item in given.items()}
    )


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "enabled": _boolean,
    "validation": _validation,
    "decay": _decay,
    "device": _word,
    "mode": _word,
    "dtype": lambda name, value: arguments.float_dtype(value),
    "start_step": _number,
    "update_after_step": _number,
    "update_every": _number,
    "include": _as_is,
    "exclude": _as_is,
    "buffers": _as_is,
    "target": _as_is,
    "target_buffers": _word,
    "fused": _boolean,
    "store_in_target": _boolean,
    "target_names": _as_is,
    "backup_device": _word,
    "start_from": _word,
}
# Other libraries' keys that have one meaning everywhere, and that need a conversion here.
_INTERVAL = (
    "Use update_every=k. Here the decay is for each step, and not each update, so the same average "
    "takes decay ** (1 / k)."
)
_ADVICE = {
    "every_n_steps": _INTERVAL,
    "update_every_n_steps": _INTERVAL,
    "update_interval": _INTERVAL,
    "beta": "Use decay. ema-pytorch's beta is for each update, so with update_every=k the same "
    "average takes beta ** (1 / k).",
    "sigma_rel": "Use decay: {type: power, sigma_rel: ...}.",
}


def _refuse_unknown(settings: Mapping[str, Any]) -> None:
    if unknown := [key for key in settings if key not in _READERS]:
        notes = (f"{key!r}. {_ADVICE.get(key) or guess(key, _READERS)}".strip() for key in unknown)
        raise ValueError(
            f"The EMA config has the unknown key {' It also has '.join(notes)} "
            f"Known: {listing(_READERS, len(_READERS))}."
        )


def _unaliased(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(config)
    if not _absent(alias := settings.pop("update_after_step", None)):
        start_step = settings.get("start_step")
        if not _absent(start_step) and (
            _number("start_step", start_step) != _number("update_after_step", alias)
        ):
            raise ValueError("update_after_step stands for start_step, and they differ. Give one.")
        settings["start_step"] = alias
    return settings


def parse(config: object, **overrides: object) -> dict[str, Any] | None:
    """The keywords that `config` stands for, and `validation`; None if it turns the average off."""
    if _absent(config):
        return None
    config = _as_mapping(config)
    if not isinstance(config, Mapping):
        if str(config).strip().lower() not in _BOOLEANS:
            raise ValueError(
                f"An EMA config is a mapping such as {{'decay': 0.999}}, a boolean or None, "
                f"not {config!r}."
            )
        config = {"enabled": config}
    settings = _unaliased(config) | _unaliased(overrides)
    enabled = settings.pop("enabled", None)
    if not _absent(enabled) and not _boolean("enabled", enabled):
        return None
    _refuse_unknown(settings)
    options = {
        key: _READERS[key](key, value) for key, value in settings.items() if not _absent(value)
    }
    # A trainer parses its config long before it has a sharded model to build the EMA on.
    StepRule.checked(
        options.get("decay", 0), options.get("start_step", 0), options.get("update_every", 1)
    )
    return options
