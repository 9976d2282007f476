"""Checks of single arguments. Each returns the clean value or raises `ValueError`."""

import math
import os
import re
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch

from .errors import nearest

StrPath = str | os.PathLike[str]

_DTYPES = {
    torch.float16: ("float16", "fp16", "half"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float32: ("float32", "fp32", "float"),
    torch.float64: ("float64", "fp64", "double"),
}


def integer(name: str, value: Any, least: int = 0) -> int:
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def _number(name: str, value: Any) -> float:
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def fraction(name: str, value: Any) -> float:
    number = _number(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be between 0 and 1, such as 0.999, not {value!r}.")
    return number


def positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    number = _number(name, value)
    if number < 0 or (number == 0 and not or_zero):
        raise ValueError(f"{name} must be {'at least' if or_zero else 'above'} 0, not {value!r}.")
    return number


def choice(name: str, value: Any, *options: Any) -> Any:
    if value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, not {value!r}.")
    return value


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def float_dtype(value: Any) -> torch.dtype | None:
    """A floating-point dtype, given as itself or by a name such as "bf16"."""
    if value is None:
        return None
    by_name = {name: dtype for dtype, names in _DTYPES.items() for name in names}
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in by_name:
        raise ValueError(f"dtype cannot be {value!r}. {nearest(name, by_name)}")
    return by_name[name]


def device(value: Any) -> torch.device | None:
    """A device that exists here, with its index filled in."""
    if value is None:
        return None
    try:
        # An empty tensor tells the index that "cuda" stands for. Torch has no one exception type
        # for a device that is absent.
        found = torch.empty(0, device=value).device
    except Exception as error:
        raise ValueError(
            f"device={value!r} cannot be used here ({str(error).splitlines()[0]}). "
            'Pass "cpu", an accelerator of this machine, or None.'
        ) from error
    if found.type == "meta":
        raise ValueError('device="meta" holds no values. Pass "cpu", an accelerator, or None.')
    return found


def byte_size(name: str, value: Any) -> int:
    """A count of bytes, given as an integer or as text such as "5GB" or "32 MiB"."""
    if not isinstance(value, str):
        return integer(name, value, 1)
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([KMGT])(I?))?B?", value.strip().upper())
    if not match:
        raise ValueError(f'{name} must be a size such as "5GB" or "512MiB", not {value!r}.')
    number, unit, binary = match.groups()
    scale = (1024 if binary else 1000) ** " KMGT".index(unit or " ")
    return integer(name, int(float(number) * scale), 1)


def path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"{name} must be a path, not {value!r}.")
    if "://" in os.fspath(value):
        raise ValueError(f"{name} is a URL ({value}). Give a path on a mounted file system.")
    return Path(value).expanduser()
