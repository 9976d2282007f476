"""The types of the public arguments, and checks that return a clean value or raise `ValueError`.

In each check, `name` is what the error message calls the argument.
"""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from .locations import Location, Url
from .messages import nearest

_Option = TypeVar("_Option")

# A path as a user may give it. `path` turns it into a `Location`.
StrPath = str | os.PathLike[str] | Url
# The ranks that make a collective call. None stands for the default group.
Group = dist.ProcessGroup | None
# A user's function that rewrites the state dict of an export.
Transform = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]

# The dtypes that a user may ask for, with their accepted names.
_DTYPES = {
    torch.float16: ("float16", "fp16", "half"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float32: ("float32", "fp32", "float"),
    torch.float64: ("float64", "fp64", "double"),
}


def _unwrap_scalar(value: object) -> object:
    """Return the number in a tensor of one element, and any other value as it is."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    return value


def integer(name: str, value: object, least: int | None = 0) -> int:
    """Return `value` as an int of at least `least`, or of any size if `least` is None."""
    value = _unwrap_scalar(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if least is None or number >= least:
            return number
    bound = "" if least is None else f" of at least {least}"
    raise ValueError(f"{name} must be an integer{bound}, not {value!r}.")


def _finite_number(name: str, value: object) -> float:
    """Return `value` as a finite float. A bool does not count as a number."""
    value = _unwrap_scalar(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def fraction(name: str, value: object) -> float:
    """Return `value` as a float from 0 to 1, both included."""
    number = _finite_number(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be between 0 and 1, such as 0.999, not {value!r}.")
    return number


def positive(name: str, value: object, *, or_zero: bool = False) -> float:
    """Return `value` as a finite float above 0. With `or_zero`, 0 is allowed too."""
    number = _finite_number(name, value)
    if number < 0 or (number == 0 and not or_zero):
        bound = "at least" if or_zero else "above"
        raise ValueError(f"{name} must be {bound} 0, not {value!r}.")
    return number


def choice(name: str, value: object, *options: _Option) -> _Option:
    """Return `value`, which must equal one of `options`."""
    if value not in options:
        allowed = " or ".join(map(repr, options))
        raise ValueError(f"{name} must be {allowed}, not {value!r}.")
    return cast(_Option, value)


def float_dtype(value: object) -> torch.dtype | None:
    """Return the float dtype that `value` is, or names as "bf16" does. None stays None."""
    if value is None:
        return None
    by_name: dict[str, torch.dtype] = {}
    for dtype, names in _DTYPES.items():
        by_name.update(dict.fromkeys(names, dtype))
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in by_name:
        raise ValueError(f"dtype cannot be {value!r}. {nearest(name, by_name)}")
    return by_name[name]


def device(value: Any, name: str = "device") -> torch.device | None:
    """Return `value` as a device of this machine, with its index filled in. None stays None."""
    if value is None:
        return None
    try:
        # An empty tensor tells the index that "cuda" stands for.
        found = torch.empty(0, device=value).device
    except Exception as error:  # torch has no single exception type for an absent device
        raise ValueError(
            f"{name}={value!r} cannot be used here ({str(error).splitlines()[0]}). "
            'Pass "cpu", an accelerator of this machine, or None.'
        ) from error
    if found.type == "meta":
        raise ValueError(f'{name}="meta" holds no values. Pass "cpu", an accelerator, or None.')
    return found


def byte_size(name: str, value: object) -> int:
    """Return a positive count of bytes, from an integer or from text such as "5GB" or "32 MiB"."""
    if not isinstance(value, str):
        return integer(name, value, 1)
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?", value.strip().upper())
    if not match:
        raise ValueError(f'{name} must be a size such as "5GB" or "512MiB", not {value!r}.')
    number, prefix, binary_mark = match.groups()  # "32 MiB" gives "32", "M" and "I"
    base = 1024 if binary_mark else 1000
    exponent = 0 if prefix is None else "KMGT".index(prefix) + 1
    scale = base**exponent
    return integer(name, int(float(number) * scale), 1)


def _is_nonempty_string(value: object) -> bool:
    return isinstance(value, str) and value != ""


def words(name: str, value: object) -> tuple[str, ...]:
    """Return None, one string or a collection of strings as a sorted tuple with no repeats."""
    if value is None:
        return ()
    given = [value] if isinstance(value, str) else value
    if not isinstance(given, Collection) or not all(map(_is_nonempty_string, given)):
        raise ValueError(f"{name} must be a string or a list of strings, not {value!r}.")
    return tuple(sorted(set(given)))


def path(name: str, value: object) -> Location:
    """Return `value` as an object store's `Url`, or as a local `Path` with any "~" expanded."""
    if isinstance(value, Url):
        return value
    if value is None:
        raise ValueError(
            f"{name} is None, and must be a path. If it came from checkpoint.latest(), that folder "
            "has no checkpoint: check the folder, or call checkpoint.resume(), which starts a new "
            "run. In a hook of accelerate, give save_state() and load_state() a folder."
        )
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"{name} must be a path, not {value!r}.")
    # Prefer `str` where it gives a URL, as it does for a PathLike such as a UPath.
    text = str(value) if "://" in str(value) else os.fspath(value)
    if "://" in text and not text.startswith("file://"):
        url = Url(text)
        if re.search(r"[*?\[]", text):
            raise ValueError(
                f"{name} ({url}) has one of * ? [ in it, which fsspec takes for a pattern. Give a "
                "plain URL; credentials and endpoints belong in fsspec's configuration."
            )
        return url
    broken_url = re.match(r"(s3a?|gs|gcs|az|abfs):/", text)
    if broken_url:
        scheme = broken_url[1]
        raise ValueError(
            f"{name} looks like a {scheme}:// URL that went through pathlib.Path, which drops "
            "one of its slashes. Pass the URL as a string."
        )
    return Path(text.removeprefix("file://")).expanduser()
