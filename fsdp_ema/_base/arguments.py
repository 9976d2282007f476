"""The types of the public arguments, and checks that return a clean value or raise `ValueError`."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .locations import Location, Url
from .messages import nearest

StrPath = str | os.PathLike[str] | Url

_DTYPES = {
    torch.float16: ("float16", "fp16", "half"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float32: ("float32", "fp32", "float"),
    torch.float64: ("float64", "fp64", "double"),
}


def integer(name: str, value: Any, least: int | None = 0) -> int:
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or (least is not None and int(value) < least):
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"{name} must be an integer{bound}, not {value!r}.")
    return int(value)


def _number(name: str, value: object) -> float:
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def fraction(name: str, value: object) -> float:
    number = _number(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be between 0 and 1, such as 0.999, not {value!r}.")
    return number


def positive(name: str, value: object, *, or_zero: bool = False) -> float:
    number = _number(name, value)
    if number < 0 or (number == 0 and not or_zero):
        raise ValueError(f"{name} must be {'at least' if or_zero else 'above'} 0, not {value!r}.")
    return number


def choice(name: str, value: object, *options: object) -> Any:
    if value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, not {value!r}.")
    return value


def float_dtype(value: object) -> torch.dtype | None:
    """A floating-point dtype, given as itself or by a name such as "bf16"."""
    if value is None:
        return None
    by_name = {name: dtype for dtype, names in _DTYPES.items() for name in names}
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in by_name:
        raise ValueError(f"dtype cannot be {value!r}. {nearest(name, by_name)}")
    return by_name[name]


def device(value: Any, name: str = "device") -> torch.device | None:
    """A device that exists here, with its index filled in."""
    if value is None:
        return None
    try:
        # An empty tensor tells the index that "cuda" stands for. Torch has no one exception type
        # for a device that is absent.
        found = torch.empty(0, device=value).device
    except Exception as error:
        raise ValueError(
            f"{name}={value!r} cannot be used here ({str(error).splitlines()[0]}). "
            'Pass "cpu", an accelerator of this machine, or None.'
        ) from error
    if found.type == "meta":
        raise ValueError(f'{name}="meta" holds no values. Pass "cpu", an accelerator, or None.')
    return found


def byte_size(name: str, value: object) -> int:
    """A count of bytes, given as an integer or as text such as "5GB" or "32 MiB"."""
    if not isinstance(value, str):
        return integer(name, value, 1)
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?", value.strip().upper())
    if not match:
        raise ValueError(f'{name} must be a size such as "5GB" or "512MiB", not {value!r}.')
    number, unit, binary = match.groups()
    scale = (1024 if binary else 1000) ** " KMGT".index(unit or " ")
    return integer(name, int(float(number) * scale), 1)


def words(name: str, value: object) -> tuple[str, ...]:
    """None, one string or several, as a sorted tuple."""
    given = () if value is None else [value] if isinstance(value, str) else value
    if not isinstance(given, Collection) or not all(isinstance(w, str) and w for w in given):
        raise ValueError(f"{name} must be a string or a list of strings, not {value!r}.")
    return tuple(sorted(set(given)))


def path(name: str, value: object) -> Location:
    """A local path, or the URL of a store."""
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
    # The str() of a PathLike that stands for a URL, such as a UPath, is that URL.
    text = str(value) if "://" in str(value) else os.fspath(value)
    if "://" in text and not text.startswith("file://"):
        url = Url(text)
        if re.search(r"[*?\[]", text):
            raise ValueError(
                f"{name} ({url}) has one of * ? [ in it, which fsspec takes for a pattern. Give a "
                "plain URL; credentials and endpoints belong in fsspec's configuration."
            )
        return url
    if match := re.match(r"(s3a?|gs|gcs|az|abfs):/", text):
        raise ValueError(
            f"{name} looks like a {match[1]}:// URL that went through pathlib.Path, which drops "
            "one of its slashes. Pass the URL as a string."
        )
    return Path(text.removeprefix("file://")).expanduser()


Group = dist.ProcessGroup | None

Transform = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
