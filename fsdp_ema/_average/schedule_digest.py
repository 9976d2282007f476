"""Telling whether a user's own schedule was changed between a save and a resume.

The `repr` of a built-in schedule has its settings, but that of a function has only its name. It
would be wrong to call the function to compare values, since it may draw from an iterator. So the
digest is of its code, and of the plain values that the code refers to.
"""

import sys
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import xxhash
from torch import Tensor

from .. import schedules

_DEEPEST = 6
# Bytecode differs between versions of Python, whose digests therefore say nothing of each other.
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def _parts(value: object) -> list[object]:
    """What decides how `value` behaves as a part of a schedule."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        used_globals = [value.__globals__.get(name) for name in value.__code__.co_names]
        captured = [_contents(cell) for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *captured, *used_globals]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type | ModuleType):
        return []
    if type(value).__module__ == schedules.__name__:
        return list(vars(value).values())  # our own code may change from release to release
    call = vars(type(value)).get("__call__")
    return [call, getattr(value, "__dict__", None)] if isinstance(call, FunctionType) else []


def _contents(cell: object) -> object:
    try:
        return cell.cell_contents  # type: ignore[attr-defined]
    except ValueError:  # a variable that is not assigned yet
        return None


def _feed(digest: xxhash.xxh3_64, value: object, depth: int) -> None:
    if isinstance(value, Tensor) and type(value) is Tensor and value.is_cpu and value.dim() <= 1:
        value = value.tolist()
    if isinstance(value, np.ndarray) and value.dtype != object:
        digest.update(value.tobytes())
    elif isinstance(value, Number | str | bytes):
        digest.update(repr(value).encode())
    elif depth < _DEEPEST:
        for part in _parts(value):
            _feed(digest, part, depth + 1)


def of(schedule: schedules.Schedule) -> str:
    digest = xxhash.xxh3_64()
    _feed(digest, schedule, 0)
    return f"{_PYTHON}:{digest.hexdigest()}"


def differs(saved: object, present: str) -> bool:
    """False where it cannot be told, as for a state that was saved with no digest."""
    return str(saved).startswith(f"{_PYTHON}:") and saved != present
