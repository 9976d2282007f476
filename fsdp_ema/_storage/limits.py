"""Limits on what an untrusted file may ask for, so that reading it takes bounded time and memory.

A restricted unpickler runs no code, but it still builds whatever a pickle describes. A few
hundred bytes can describe a value that refers to its own parts a billion times.
"""

import dataclasses
import pickletools
import sys
import zipfile
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

DEEPEST = 64
MOST_ITEMS = 1_000_000
# A tensor may have so many values for each of its stored bytes, as a quantized or sparse one has.
VALUES_PER_BYTE = 64
# A tensor of up to this size is believed, however few bytes it has.
SMALL_TENSOR = 1 << 24
# A pickle may copy or hash so many bytes for each of its own, and `FREE_WORK` bytes on top.
WORK_PER_BYTE = 64
FREE_WORK = 1 << 24
_BYTES_PER_ITEM = 16  # what one item of a container counts as
_TOO_DEEP = f"it contains itself, or has over {DEEPEST} levels"


class _Size(NamedTuple):
    """Of a value with every reference written out."""

    items: int = 1
    depth: int = 0


def _around(parts: list[_Size]) -> _Size:
    """The size of a container of these parts."""
    items = deepest = 0
    for part in parts:
        items += part.items
        if part.depth > deepest:
            deepest = part.depth
    size = _Size(1 + items, 1 + deepest)
    if size.items > MOST_ITEMS or size.depth > DEEPEST:
        raise ValueError(f"it has over {MOST_ITEMS:,} items, or over {DEEPEST} levels")
    return size


def check_containers(value: object) -> None:
    """Raise `ValueError` for nested containers that are cyclic, or too large to walk through."""
    sizes: dict[int, _Size] = {}

    def measure(item: object, depth: int) -> _Size:
        if not isinstance(item, Mapping | list | tuple):
            return _Size()
        _check_depth(depth)
        if id(item) not in sizes:
            inside = item.values() if isinstance(item, Mapping) else item
            sizes[id(item)] = _around([measure(each, depth + 1) for each in inside])
        return sizes[id(item)]

    measure(value, 0)


class _Effect(NamedTuple):
    """What an instruction does to the unpickler's stack."""

    takes: int  # so many items, which lie below the last mark if it takes that
    takes_mark: bool  # and with it, all the items above
    leaves: int
    is_hashable: bool  # it leaves a container that can be a key


def _effect(opcode: pickletools.OpcodeInfo) -> _Effect:
    taken = opcode.stack_before
    takes_mark = pickletools.markobject in taken
    takes = taken.index(pickletools.markobject) if takes_mark else len(taken)
    is_hashable = opcode.name.startswith(("TUPLE", "FROZENSET"))
    return _Effect(takes, takes_mark, len(opcode.stack_after), is_hashable)


_EFFECTS = {opcode.name: _effect(opcode) for opcode in pickletools.opcodes}


def check_pickle(data: bytes) -> None:
    """Raise `ValueError` for a pickle that would exhaust the unpickler itself.

    The unpickler allocates a table as long as the largest index that the pickle names. It also
    hashes every tuple that is a key, through all its levels, and nothing can interrupt that.
    """
    leaf = _Size()
    stack: list[_Size] = []
    marks: list[int] = []
    memo: dict[object, _Size] = {}
    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif name in {"PUT", "BINPUT", "LONG_BINPUT"}:
            if not isinstance(argument, int) or argument > len(data):
                raise ValueError("it names more objects than it has bytes")
            memo[argument] = stack[-1]
        elif name in {"GET", "BINGET", "LONG_BINGET"}:
            stack.append(memo[argument])
        elif name == "DUP":
            stack.append(stack[-1])
        else:
            takes, takes_mark, leaves, is_hashable = _EFFECTS[name]
            first = (marks.pop() if takes_mark else len(stack)) - takes
            stack[first:] = [_around(stack[first:]) if is_hashable else leaf] * leaves


class Budget:
    """The bytes that a pickle may still copy, hash or allocate. Each is paid for beforehand.

    Two bytes of a pickle can refer to any earlier value. So without a budget, a file of a megabyte
    could have a value of half a megabyte copied 100,000 times.
    """

    def __init__(self, pickle_size: int) -> None:
        self._left = FREE_WORK + WORK_PER_BYTE * pickle_size

    def add_storage(self, nbytes: int) -> None:
        """Allow for work on a stored tensor, which may pack four values into a byte."""
        self._left += 4 * nbytes

    def spend(self, nbytes: int) -> None:
        self._left -= nbytes
        if self._left < 0:
            raise ValueError("it would take far more memory or time than its size explains")

    def spend_on_copy(self, arguments: object, depth: int = 0) -> None:
        """Pay for a shallow copy of each of the `arguments`, which tuples may group."""
        if type(arguments) is not tuple:
            self.spend(_own_bytes(arguments))
            return
        _check_depth(depth)
        self.spend(_BYTES_PER_ITEM * len(arguments))
        for argument in arguments:
            if type(argument) is tuple:
                self.spend_on_copy(argument, depth + 1)
            else:
                self.spend(_own_bytes(argument))

    def spend_on_walk(self, value: object, depth: int = 0) -> None:
        """Pay for hashing, comparing or printing `value`, which visits shared parts each time."""
        _check_depth(depth)
        self.spend(_BYTES_PER_ITEM + _own_bytes(value))
        for part in _parts(value):
            self.spend_on_walk(part, depth + 1)


class NoBudget(Budget):
    """The budget of a file that is not held to the limits."""

    def __init__(self) -> None:
        super().__init__(0)

    def spend(self, nbytes: int) -> None:
        pass

    def spend_on_copy(self, arguments: object, depth: int = 0) -> None:
        pass

    def spend_on_walk(self, value: object, depth: int = 0) -> None:
        pass


class Nesting:
    """Limits how deeply slices, deques and defaultdicts lie directly in each other.

    Python frees these by plain recursion, so a long chain of them crashes the process. That also
    happens to a value that is refused afterwards.
    """

    _KINDS = (slice, deque, defaultdict)

    def __init__(self) -> None:
        self._levels: dict[int, int] = {}  # by id, of those that hold another one
        self._held: dict[int, object] = {}  # by id, those that lie in another one
        self._holders: list[object] = []  # kept, so that no other object gets their ids

    def add(self, container: object, items: Collection[object]) -> None:
        """Note that `container` gets `items`, and raise `ValueError` if that is too deep."""
        if type(container) not in self._KINDS:
            return
        for item in items:
            if type(item) not in self._KINDS:
                continue
            self._held[id(item)] = item
            levels = self._levels.get(id(item), 1) + 1
            # A pickler fills a container before it stores it, unless the two form a cycle.
            if id(container) in self._held or levels > DEEPEST:
                raise ValueError(_TOO_DEEP)
            self._levels[id(container)] = max(levels, self._levels.get(id(container), 0))
            self._holders.append(container)


def _check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise ValueError(_TOO_DEEP)


_TEXTS = (str, bytes, bytearray)
_CONTAINERS = (tuple, list, dict, set, frozenset, deque)


def _own_bytes(value: object) -> int:
    """Return the cost of handling `value` once, without what its items refer to."""
    if isinstance(value, int):
        nbytes = value.bit_length() >> 3
        return nbytes + (nbytes * nbytes >> 12)  # dividing long integers takes quadratic time
    if isinstance(value, _TEXTS):
        return len(value)
    if isinstance(value, _CONTAINERS):
        return _BYTES_PER_ITEM * len(value)
    if isinstance(value, Decimal):
        return sys.getsizeof(value)
    if isinstance(value, range):
        return _BYTES_PER_ITEM * max(0, (value.stop - value.start) // value.step)
    return 0


def _parts(value: Any) -> Collection[object]:
    """Return the values that hashing, comparing or printing `value` goes on to."""
    if isinstance(value, (int, float, *_TEXTS)):
        return ()
    if isinstance(value, dict):
        return [*value, *dict.values(value)]
    if isinstance(value, _CONTAINERS):
        return value
    if isinstance(value, slice | range):
        return (value.start, value.stop, value.step)
    if isinstance(value, Fraction):
        return (value.numerator, value.denominator)
    if isinstance(value, PurePath):
        return value.parts
    if isinstance(value, SimpleNamespace | Namespace):
        return (vars(value),)
    if dataclasses.is_dataclass(type(value)) and type(value).__hash__ is not object.__hash__:
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def check_tensor_size(name: str, values: int, stored_bytes: int) -> None:
    if values > max(SMALL_TENSOR, VALUES_PER_BYTE * stored_bytes):
        raise ValueError(f"{name} claims {values:,} values, in {stored_bytes:,} bytes")


def check_archive(source: Path | IO[bytes]) -> None:
    """Raise `ValueError` for a `torch.save` archive that would unpack to more than its size."""
    with zipfile.ZipFile(source) as archive:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is compressed, which torch.save never does")
