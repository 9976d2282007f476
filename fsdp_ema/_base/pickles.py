"""Reading pickles that anyone may have written: within limits, and without running their code."""

import _compat_pickle
import argparse
import collections
import datetime
import decimal
import fractions
import pathlib
import pickle
import pickletools
import random
import sys
import types
import uuid
import zipfile
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np
import torch

from ..errors import EMAError
from . import internals

# Limits on what a stranger's file may ask for, so that reading it takes bounded time and memory.
#
# A restricted unpickler runs no code, but it still builds whatever a pickle describes. A few
# hundred bytes can describe a value that refers to its own parts a billion times.


DEEPEST = 64
MOST_ITEMS = 1_000_000
# A tensor may have so many values for each of its stored bytes, as a quantized or sparse one has.
VALUES_PER_BYTE = 64
# A tensor of up to this size is believed, however few bytes it has.
SMALL_TENSOR = 1 << 24


class _Size(NamedTuple):
    """Of a value with every reference written out."""

    items: int = 1
    depth: int = 0


def _around(parts: list[_Size]) -> _Size:
    """The size of a container of these parts."""
    deepest = max((part.depth for part in parts), default=0)
    size = _Size(1 + sum(part.items for part in parts), 1 + deepest)
    if size.items > MOST_ITEMS or size.depth > DEEPEST:
        raise ValueError(f"it has over {MOST_ITEMS:,} items, or over {DEEPEST} levels")
    return size


def check_containers(value: object) -> None:
    """Raise `ValueError` for nested containers that are cyclic, or too large to walk through."""
    sizes: dict[int, _Size] = {}

    def measure(item: object, depth: int) -> _Size:
        if not isinstance(item, Mapping | list | tuple):
            return _Size()
        if depth > DEEPEST:
            raise ValueError(f"it contains itself, or has over {DEEPEST} levels")
        if id(item) not in sizes:
            inside = item.values() if isinstance(item, Mapping) else item
            sizes[id(item)] = _around([measure(each, depth + 1) for each in inside])
        return sizes[id(item)]

    measure(value, 0)


def check_pickle(data: bytes) -> None:
    """Raise `ValueError` for a pickle that would exhaust the unpickler itself.

    The unpickler allocates a table as long as the largest index that the pickle names. It also
    hashes every tuple that is a key, through all its levels, and nothing can interrupt that.
    """
    stack: list[_Size] = []
    marks: list[int] = []
    memo: dict[object, _Size] = {}
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif opcode.name.endswith("PUT"):
            if not isinstance(argument, int) or argument > len(data):
                raise ValueError("it names more objects than it has bytes")
            memo[argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument])
        elif opcode.name == "DUP":
            stack.append(stack[-1])
        else:
            taken = opcode.stack_before
            if pickletools.markobject in taken:
                first = marks.pop() - taken.index(pickletools.markobject)
            else:
                first = len(stack) - len(taken)
            parts, stack[first:] = stack[first:], []
            is_hashable = opcode.name.startswith(("TUPLE", "FROZENSET"))
            stack += [_around(parts) if is_hashable else _Size()] * len(opcode.stack_after)


def check_tensor_size(name: str, values: int, stored_bytes: int) -> None:
    if values > max(SMALL_TENSOR, VALUES_PER_BYTE * stored_bytes):
        raise ValueError(f"{name} claims {values:,} values, in {stored_bytes:,} bytes")


def check_archive(source: Path | IO[bytes]) -> None:
    """Raise `ValueError` for a `torch.save` archive that would unpack to more than its size."""
    with zipfile.ZipFile(source) as archive:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is compressed, which torch.save never does")
            if member.filename.lower().endswith(".pkl"):
                del member.CRC  # so that it is not checked: torch can be told to write none
                check_pickle(archive.read(member))
    if not isinstance(source, Path):
        source.seek(0)


# Opening a `torch.save` archive without running code from it.
#
# [Note: what may be unpickled]
# A pickle is a program that can call any function that it names. Here it may name only what
# `torch.load(weights_only=True)` allows, with the user's additions, and the value types below.
# torch's own restricted unpickler cannot serve: it fills no `deque` or `defaultdict`, even if they
# are allowed, and it cannot pass over a class that nobody needs.


_VALUE_TYPES = (
    *(bool, int, float, str, bytes, list, tuple, dict, frozenset, range, slice),
    *(collections.deque, collections.defaultdict, types.SimpleNamespace, argparse.Namespace),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, uuid.UUID, random.Random),
    *(pathlib.PosixPath, pathlib.PurePosixPath, torch.Generator),
)
_SCHEDULES = "fsdp_ema.schedules"  # a user's checkpoint may hold a schedule


class UnsafeClass(EMAError):
    """A stored value needs a class or a function that is not allowed. That is no damage."""


class Ignored:
    """Stands in for an object that is not needed. It takes anything, and keeps nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = add = __init__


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


def find_allowed(module: str, name: str) -> object | None:
    # torch.save uses protocol 2, which has the names of Python 2.
    module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
    full_name = f"{_compat_pickle.IMPORT_MAPPING.get(module, module)}.{name}"
    if module == _SCHEDULES and is_dataclass(kind := vars(sys.modules[module]).get(name)):
        return kind
    return internals.safe_global(full_name) or _ALLOWED.get(full_name)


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
    `is_bounded`, the limits on a stranger's file hold too.
    """
    if is_bounded:
        check_archive(source)
    value = internals.load_archive(source, _IgnoringUnpickler if ignore_unsafe else _Unpickler)
    if is_bounded:
        check_containers(value)
    return value


def how_to_allow(name: object) -> str:
    return (
        f"If you trust {name}, allow it with torch.serialization.add_safe_globals; or if you trust "
        "the whole checkpoint, load it with weights_only=False."
    )
