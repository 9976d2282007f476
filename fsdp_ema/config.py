"""Turning a config, as YAML, JSON or a command line gives it, into the keywords of `EMA`.

Each key has a *reader*: a function that takes the key's name, for messages, and the value as it was
written. The reader converts text to the type that `EMA` expects. `EMA` checks the value itself.

A trainer's `posthoc=` is read in the same way, into the keywords of `PostHocEMA`.
"""

import inspect
import re
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from . import schedules
from ._base import arguments
from ._base.messages import guess, listing, nearest
from ._core.average.step_rule import StepRule
from .schedules import HalfLife, Schedule

_Reader = Callable[[str, object], object]
_ScheduleMaker = Callable[..., Schedule]

_WORDS_FOR_NONE = ("", "none", "null", "~")
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def _schedule_classes() -> dict[str, _ScheduleMaker]:
    """Return each schedule's class by its name in a config, such as "half_life" for `HalfLife`."""
    classes: dict[str, _ScheduleMaker] = {}
    for class_name in schedules.__all__:
        exported = getattr(schedules, class_name)
        if class_name != "Schedule":  # which is a type alias
            snake_case_name = re.sub(r"(?<=.)([A-Z])", r"_\1", class_name).lower()
            classes[snake_case_name] = exported
    return classes


_SCHEDULES = _schedule_classes()


def _lower_case_text(value: object) -> str:
    return str(value).strip().lower()


def _is_absent(value: object) -> bool:
    """Return whether `value` is None, or one of the ways to write None as text."""
    if isinstance(value, str):
        return _lower_case_text(value) in _WORDS_FOR_NONE
    return value is None


def _is_boolean(value: object) -> bool:
    """Return whether `value` is a boolean, or one of the ways to write a boolean."""
    return _lower_case_text(value) in _BOOLEANS


def _record_as_dict(value: object) -> object:
    """Return a dataclass, named tuple or namespace as a dict, and any other value unchanged."""
    # A schedule is a dataclass too. It is the only kind that can be called, and must stay as it is.
    if is_dataclass(value) and not callable(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return value._asdict()  # type: ignore[attr-defined]
    if isinstance(value, Namespace | SimpleNamespace):
        return dict(vars(value))
    return value


def _read_boolean(name: str, value: object) -> bool:
    if not _is_boolean(value):
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return _BOOLEANS[_lower_case_text(value)]


def _read_number(name: str, value: object) -> object:
    """Convert text to a number, and a whole float to an int. Leave any other value unchanged."""
    if isinstance(value, str):  # YAML 1.1 reads 1e-3 as text
        try:
            value = float(value)
        except ValueError:
            raise ValueError(f"{name} must be a number, not {value!r}.") from None
    if isinstance(value, float) and value.is_integer():  # people write 1e4 for a count
        return int(value)
    return value


def _read_numbers(name: str, value: object) -> tuple[object, ...]:
    """Read a list of numbers, a single number, or text such as "0.05,0.1" or "(0.05, 0.1)"."""
    if isinstance(value, str):
        value = value.strip("()[] ").replace(",", " ").split()
    items = value if isinstance(value, Iterable) else [value]
    return tuple(_read_number(name, item) for item in items)


def _read_word(name: str, value: object) -> object:
    """Strip text and put it in lower case. Leave any other value unchanged."""
    return _lower_case_text(value) if isinstance(value, str) else value


def _read_validation(name: str, value: object) -> bool | str:
    """Return True, False or "both"."""
    if _read_word(name, value) == "both":
        return "both"
    if not _is_boolean(value):
        raise ValueError(f"{name} must be true, false or both, not {value!r}.")
    return _read_boolean(name, value)


def _read_dtype(name: str, value: object) -> object:
    return arguments.float_dtype(value)


def _keep_unchanged(name: str, value: object) -> object:
    return value


def _read_decay(name: str, value: object) -> object:
    """Read a number, a schedule's name such as "uniform", or `{"type": name, **arguments}`."""
    value = _record_as_dict(value)
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z_ -]+", value):
        value = {"type": value}
    if isinstance(value, Mapping):
        return _make_schedule(name, value)
    return _read_number(name, value)


def _make_schedule(name: str, settings: Mapping[str, object]) -> Schedule:
    """Make the schedule that `settings["type"]` names, with the other settings as its arguments."""
    given = {key: value for key, value in settings.items() if not _is_absent(value)}
    if "type" not in given:
        raise ValueError(f"{name} needs a 'type', one of: {', '.join(_SCHEDULES)}.")
    kind = _schedule_kind(name, given.pop("type"))
    make = _SCHEDULES[kind]
    if kind == "half_life" and "samples" in given:
        make = HalfLife.from_samples
    _check_schedule_keys(name, kind, make, given)

    readers: dict[str, _Reader] = {"schedule": _read_decay, "anneal": _read_word}
    keywords = {}
    for key, value in given.items():
        read = readers.get(key, _read_number)
        keywords[key] = read(f"{name}.{key}", value)
    return make(**keywords)


def _schedule_kind(name: str, written: object) -> str:
    """Return the key in `_SCHEDULES` for a type as it was written: "HalfLife", "half-life", ..."""
    letters = re.sub(r"[^a-z]", "", str(written).lower())
    for kind in _SCHEDULES:
        if kind.replace("_", "") == letters:
            return kind
    raise ValueError(f"{name} has the unknown type {written!r}. {nearest(written, _SCHEDULES)}")


def _check_schedule_keys(
    name: str, kind: str, make: _ScheduleMaker, given: Mapping[str, object]
) -> None:
    """Raise if `given` has a key that `make` does not take, or lacks a key that `make` needs."""
    parameters = inspect.signature(make).parameters
    unknown = [key for key in given if key not in parameters]
    if unknown:
        notes = [f"{key!r}. {guess(key, parameters)}" for key in unknown]
        known = listing(parameters, len(parameters))
        raise ValueError(f"The {kind} schedule has no {'Nor has it '.join(notes)}Known: {known}.")
    for key, parameter in parameters.items():
        is_required = parameter.default is parameter.empty
        if is_required and key not in given:
            raise ValueError(f"The {kind} schedule needs {key!r}. Add it to {name}.")


_READERS: dict[str, _Reader] = {
    "enabled": _read_boolean,
    "validation": _read_validation,
    "decay": _read_decay,
    "device": _read_word,
    "mode": _read_word,
    "dtype": _read_dtype,
    "start_step": _read_number,
    "update_after_step": _read_number,
    "update_every": _read_number,
    "include": _keep_unchanged,
    "exclude": _keep_unchanged,
    "buffers": _keep_unchanged,
    "target": _keep_unchanged,
    "target_buffers": _read_word,
    "fused": _read_boolean,
    "store_in_target": _read_boolean,
    "target_names": _keep_unchanged,
    "backup_device": _read_word,
    "start_from": _read_word,
}

# The keys of `EMA` that post-hoc averages can have too. The others set a decay or a teacher.
_SHARED_WITH_POSTHOC = (
    "device",
    "mode",
    "dtype",
    "start_step",
    "update_after_step",
    "update_every",
    "include",
    "exclude",
    "buffers",
    "fused",
    "backup_device",
)
_POSTHOC_READERS: dict[str, _Reader] = {
    "enabled": _read_boolean,
    "directory": arguments.path,
    "snapshot_every": _read_number,
    "sigma_rels": _read_numbers,
    "snapshot_dtype": _read_dtype,
    "process_group": _keep_unchanged,
    **{key: _READERS[key] for key in _SHARED_WITH_POSTHOC},
}

# What to tell a user who wrote another library's key. We accept none of these keys, since the value
# needs a conversion, or another place in the config.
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
    "validate": "Use validation.",
    "posthoc": "That is an argument of its own, of the transformers trainer and of the Lightning "
    "callback. In a loop of your own, make a PostHocEMA.",
}
_POSTHOC_ADVICE = {
    "decay": "Post-hoc averages follow Power schedules, whose widths are sigma_rels.",
}


class _Section(NamedTuple):
    """One kind of config: that of an average, or that of post-hoc averages.

    Attributes:
        name: What error messages call the config.
        example: A short config of this kind, for an error message.
        readers: The reader of each known key.
        advice: What to tell a user who wrote one of these unknown keys.
    """

    name: str
    example: Mapping[str, object]
    readers: Mapping[str, _Reader]
    advice: Mapping[str, str]


_EMA = _Section("The EMA config", {"decay": 0.999}, _READERS, _ADVICE)
_POSTHOC = _Section("posthoc", {"snapshot_every": 100}, _POSTHOC_READERS, _POSTHOC_ADVICE)

# The keys by which Hydra and jsonargparse name a class to build. Hydra's others look like its
# `_target_`, such as `_partial_`.
_KEY_OF_A_CONFIG_TOOL = re.compile(r"_[a-z]+_|class_path|init_args")


def _advice_for(key: object, section: _Section) -> str:
    """Return what to tell a user who wrote this unknown key, which may be nothing."""
    if _KEY_OF_A_CONFIG_TOOL.fullmatch(str(key)):
        return (
            "That key asks a tool such as Hydra to build an object, and we build this one "
            "ourselves. Give only the settings, without that key."
        )
    return section.advice.get(str(key)) or guess(key, section.readers)


def _refuse_unknown_keys(settings: Mapping[str, object], section: _Section) -> None:
    """Raise if a key has no reader. The message has advice or a guess for each such key."""
    notes = []
    for key in settings:
        if key not in section.readers:
            notes.append(f"{key!r}. {_advice_for(key, section)}".strip())
    if notes:
        raise ValueError(
            f"{section.name} has the unknown key {' It also has '.join(notes)} "
            f"Known: {listing(section.readers, len(section.readers))}."
        )


def _without_alias(config: Mapping[str, object]) -> dict[str, object]:
    """Return a copy of `config` in which the alias `update_after_step` is named `start_step`."""
    settings = dict(config)
    alias = settings.pop("update_after_step", None)
    if _is_absent(alias):
        return settings
    start_step = settings.get("start_step")
    if not _is_absent(start_step):
        agree = _read_number("start_step", start_step) == _read_number("update_after_step", alias)
        if not agree:
            raise ValueError("update_after_step stands for start_step, and they differ. Give one.")
    settings["start_step"] = alias
    return settings


def _as_mapping(config: object, section: _Section) -> Mapping[str, object]:
    """Return a whole config as a mapping. A bare boolean is the value of the key `enabled`."""
    config = _record_as_dict(config)
    if isinstance(config, Mapping):
        return config
    if not _is_boolean(config):
        raise ValueError(
            f"{section.name} must be a mapping such as {section.example}, a boolean or None, "
            f"not {config!r}."
        )
    return {"enabled": config}


def _read_section(
    section: _Section, config: object, overrides: Mapping[str, object]
) -> dict[str, Any] | None:
    """Return the value of each key that is given, or None if the config says to turn it off."""
    if _is_absent(config):
        return None
    settings = _without_alias(_as_mapping(config, section)) | _without_alias(overrides)
    enabled = settings.pop("enabled", None)
    if not _is_absent(enabled) and not _read_boolean("enabled", enabled):
        return None
    _refuse_unknown_keys(settings, section)

    options: dict[str, Any] = {}
    for key, value in settings.items():
        if not _is_absent(value):
            options[key] = section.readers[key](key, value)
    # Check the values that need no model now. A trainer parses its config long before it has a
    # sharded model to build the EMA on.
    StepRule.checked(
        options.get("decay", 0), options.get("start_step", 0), options.get("update_every", 1)
    )
    return options


def parse(config: object, **overrides: object) -> dict[str, Any] | None:
    """Return the keywords of `EMA` that `config` stands for, or None if it turns the average off.

    The result may also have the key `validation`, which the caller must take out, since it is an
    attribute of `EMA` and no keyword. `overrides` replace the values of `config`.
    """
    return _read_section(_EMA, config, overrides)


def parse_posthoc(config: object) -> dict[str, Any] | None:
    """Return the keywords of `PostHocEMA` that `config` gives, or None if it turns them off."""
    return _read_section(_POSTHOC, config, overrides={})
