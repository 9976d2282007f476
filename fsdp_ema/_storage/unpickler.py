"""Opening a `torch.save` archive, by default without running code from it.

[Note: what may be unpickled]
A pickle is a program that can call any function that it names. Here it may name only what
`torch.load(weights_only=True)` allows, with the user's additions, and the value types below.
torch's own restricted unpickler cannot serve: it fills no `deque` or `defaultdict`, even if they
are allowed, and it cannot pass over a class that nobody needs.
"""

import _compat_pickle
import argparse
import collections
import datetime
import decimal
import fractions
import pathlib
import pickle
import random
import sys
import types
import uuid
from dataclasses import is_dataclass
from typing import IO, Any, ClassVar

import numpy as np
import torch

from .._base.locations import Url
from . import torch_internals
from .limits import check_archive, check_containers
from .pickle_rules import Ignored, UnsafeClass

_VALUE_TYPES = (
    *(bool, int, float, str, bytes, list, tuple, dict, frozenset, range, slice),
    *(collections.deque, collections.defaultdict, types.SimpleNamespace, argparse.Namespace),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, uuid.UUID, random.Random),
    *(pathlib.PosixPath, pathlib.PurePosixPath, torch.Generator),
)
_SCHEDULES = "fsdp_ema.schedules"  # a user's checkpoint may hold a schedule


def _plain_dtype(*args: Any) -> np.dtype:
    """An array of objects holds addresses, and a forged one would make NumPy follow them."""
    dtype = np.dtype(*args)
    if dtype.kind in "OV":
        raise UnsafeClass(f"numpy.dtype({dtype.str!r})")
    return dtype


def _numpy_globals() -> dict[str, object]:
    found: dict[str, object] = {"numpy.dtype": _plain_dtype, "numpy.ndarray": Ignored}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        # An array is pickled as an empty one, which its state then fills.
        found[f"{module}._reconstruct"] = lambda *_: np.empty(0)
        found[f"{module}.scalar"] = np.float64().__reduce__()[0]
    return found


_ALLOWED = {f"{kind.__module__}.{kind.__name__}": kind for kind in _VALUE_TYPES} | _numpy_globals()


def _present_module(module: str, name: str) -> str:
    """Return where a pickled class is now. A state may hold the `Url` that a save has returned."""
    is_our_url = name == "Url" and module.startswith("fsdp_ema.")
    return Url.__module__ if is_our_url else module


def find_allowed(module: str, name: str) -> object | None:
    module = _present_module(module, name)
    # torch.save uses protocol 2, which has the names of Python 2.
    module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
    full_name = f"{_compat_pickle.IMPORT_MAPPING.get(module, module)}.{name}"
    if module == _SCHEDULES and is_dataclass(kind := vars(sys.modules[module]).get(name)):
        return kind
    return torch_internals.safe_global(full_name) or _ALLOWED.get(full_name)


class _Unpickler(pickle._Unpickler):  # noqa: SLF001
    """The unpickler that is written in Python, since that lets us check single instructions."""

    stack: list[Any]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)  # noqa: SLF001

    def find_class(self, module: str, name: str) -> object:
        return find_allowed(module, name) or self.unknown(f"{module}.{name}")

    def unknown(self, name: str) -> object:
        raise UnsafeClass(name)

    def load_build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, type | types.FunctionType):
            raise ValueError("it would change a class or a function")
        # A dtype's state has flags that could claim that it holds objects.
        if isinstance(target, np.dtype) and state[2:8] != target.__reduce__()[2][2:8]:
            raise ValueError("it has a forged dtype")
        super().load_build()  # type: ignore[misc]

    def load_reduce(self) -> None:
        if any(isinstance(argument, range) for argument in self.stack[-1]):
            raise ValueError("it would write out a range, which may have any length")
        super().load_reduce()  # type: ignore[misc]

    dispatch[pickle.BUILD[0]], dispatch[pickle.REDUCE[0]] = load_build, load_reduce


class _IgnoringUnpickler(_Unpickler):
    def unknown(self, name: str) -> object:
        return Ignored


def load(
    source: pathlib.Path | IO[bytes], ignore_unsafe: bool = False, is_bounded: bool = True
) -> Any:
    """The value in an archive, with its tensors on the CPU. A file is mapped into memory.

    A class that is not allowed raises `UnsafeClass` with its name, or else becomes `Ignored`. With
    `is_bounded`, the limits on an untrusted file hold too.
    """
    if is_bounded:
        check_archive(source)
    value = torch_internals.load_archive(
        source, _IgnoringUnpickler if ignore_unsafe else _Unpickler
    )
    if is_bounded:
        check_containers(value)
    return value


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        return super().find_class(_present_module(module, name), name)


def load_trusted(source: IO[bytes]) -> Any:
    """Return the value in an archive as `weights_only=False` does, which can run its code."""
    as_module = types.SimpleNamespace(
        __name__="pickle", Unpickler=_TrustingUnpickler, load=pickle.load
    )
    return torch.load(source, map_location="cpu", pickle_module=as_module, weights_only=False)


def how_to_allow(name: object) -> str:
    return (
        f"If you trust {name}, allow it with torch.serialization.add_safe_globals; or if you trust "
        "the whole checkpoint, load it with weights_only=False."
    )
