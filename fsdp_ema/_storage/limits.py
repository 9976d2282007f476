"""Limits on what an untrusted file may ask for, so that reading it takes bounded time and memory.

A restricted unpickler runs no code, but it still builds whatever a pickle describes. A few
hundred bytes can describe a value that refers to its own parts a billion times.

The checks apply at three times:

- Before unpickling, `check_archive` and `check_pickle` look at the file's bytes.
- During unpickling, `Budget` limits the work, and `Nesting` limits chains of some containers.
- Afterwards, `check_containers` and `check_tensor_size` look at the loaded value.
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

# The most levels of nesting, and the most items, that a value may have. See `_ExpandedSize`.
MAX_DEPTH = 64
MAX_ITEMS = 1_000_000
# A tensor may claim this many values for each of its stored bytes. A quantized or sparse tensor
# can have more values than bytes.
VALUES_PER_BYTE = 64
# A tensor with up to this many values is accepted, however few stored bytes it has.
SMALL_TENSOR = 1 << 24
# A pickle may copy or hash `WORK_PER_BYTE` bytes for each of its own, and `FREE_WORK` bytes on top.
WORK_PER_BYTE = 64
FREE_WORK = 1 << 24
_BYTES_PER_ITEM = 16  # what one item of a container costs in a `Budget`
_TOO_DEEP = f"it contains itself, or has over {MAX_DEPTH} levels"


class _ExpandedSize(NamedTuple):
    """The size of a value if each shared part is counted again wherever the value refers to it.

    The defaults are the size of a leaf, which is a value without parts.
    """

    items: int = 1
    depth: int = 0


def _checked_container_size(parts: list[_ExpandedSize]) -> _ExpandedSize:
    """Return the size of a container of these parts. Raise `ValueError` if it is over a limit."""
    items = 0
    deepest = 0
    for part in parts:
        items += part.items
        if part.depth > deepest:
            deepest = part.depth
    size = _ExpandedSize(1 + items, 1 + deepest)
    if size.items > MAX_ITEMS or size.depth > MAX_DEPTH:
        raise ValueError(f"it has over {MAX_ITEMS:,} items, or over {MAX_DEPTH} levels")
    return size


def check_containers(value: object) -> None:
    """Raise `ValueError` for nested containers that are cyclic, or too large to walk through."""
    # A container is measured once, however often the value refers to it.
    size_by_id: dict[int, _ExpandedSize] = {}

    def measure(item: object, depth: int) -> _ExpandedSize:
        """Return the size of `item`, which lies `depth` levels inside `value`."""
        if not isinstance(item, Mapping | list | tuple):
            return _ExpandedSize()
        _check_depth(depth)  # this also ends the recursion into a cycle
        if id(item) not in size_by_id:
            parts = item.values() if isinstance(item, Mapping) else item
            part_sizes = [measure(part, depth + 1) for part in parts]
            size_by_id[id(item)] = _checked_container_size(part_sizes)
        return size_by_id[id(item)]

    measure(value, 0)


class _StackEffect(NamedTuple):
    """The change that one pickle instruction makes to the unpickler's stack.

    A *mark* is a position on the stack, at which a run of any number of items begins.
    """

    pops: int  # the number of items that it pops; with `pops_mark`, those below the mark
    pops_mark: bool  # whether it pops the last mark, with all the items above the mark
    pushes: int  # the number of items that it pushes
    makes_hashable: bool  # whether it makes a tuple or a frozenset, which can be a key


def _stack_effect(opcode: pickletools.OpcodeInfo) -> _StackEffect:
    """Return an instruction's effect on the stack, from its description in `pickletools`."""
    operands = opcode.stack_before
    pops_mark = pickletools.markobject in operands
    pops = operands.index(pickletools.markobject) if pops_mark else len(operands)
    makes_hashable = opcode.name.startswith(("TUPLE", "FROZENSET"))
    return _StackEffect(pops, pops_mark, len(opcode.stack_after), makes_hashable)


_STACK_EFFECTS = {opcode.name: _stack_effect(opcode) for opcode in pickletools.opcodes}


def check_pickle(data: bytes) -> None:
    """Raise `ValueError` for a pickle that would exhaust the unpickler itself.

    An unpickler hashes every tuple that is a key, through all its levels, and nothing can interrupt
    that. So this function first simulates the unpickler's stack and memo, with a size in place of
    each value. The *memo* is the table of values that a pickle can refer back to. Only tuples and
    frozensets are measured. Any other value counts as a leaf.

    A pickle that takes a value which it never made may raise `KeyError` or `IndexError` instead.
    """
    leaf = _ExpandedSize()
    stack: list[_ExpandedSize] = []
    marks: list[int] = []  # the length of the stack at each open mark
    memo: dict[object, _ExpandedSize] = {}
    # This loop runs for each instruction, so it calls few helpers.
    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif name in {"PUT", "BINPUT", "LONG_BINPUT"}:
            # No pickler writes such an index. Python's C unpickler would allocate a memo that long.
            if not isinstance(argument, int) or argument > len(data):
                raise ValueError("it names more objects than it has bytes")
            memo[argument] = stack[-1]
        elif name in {"GET", "BINGET", "LONG_BINGET"}:
            stack.append(memo[argument])
        elif name == "DUP":
            stack.append(stack[-1])
        else:
            # Replace the instruction's operands with its results.
            pops, pops_mark, pushes, makes_hashable = _STACK_EFFECTS[name]
            top = marks.pop() if pops_mark else len(stack)
            first_operand = top - pops
            result = _checked_container_size(stack[first_operand:]) if makes_hashable else leaf
            stack[first_operand:] = [result] * pushes


class Budget:
    """The number of bytes that a pickle may still copy, hash or allocate.

    The unpickler pays for each piece of work before it does that work, and `spend` raises
    `ValueError` when the budget runs out.

    Two bytes of a pickle can refer to any earlier value. So without a budget, a file of a megabyte
    could have a value of half a megabyte copied 100,000 times.
    """

    def __init__(self, pickle_size: int) -> None:
        self._bytes_left = FREE_WORK + WORK_PER_BYTE * pickle_size

    def add_storage(self, nbytes: int) -> None:
        """Enlarge the budget for work on a stored tensor, which may pack four values in a byte."""
        self._bytes_left += 4 * nbytes

    def spend(self, nbytes: int) -> None:
        self._bytes_left -= nbytes
        if self._bytes_left < 0:
            raise ValueError("it would take far more memory or time than its size explains")

    def spend_on_copy(self, arguments: object, depth: int = 0) -> None:
        """Pay for a shallow copy of each argument of a call, or of each part of a state.

        `arguments` is a single value, or a tuple of values that may be tuples in turn.
        """
        if type(arguments) is not tuple:
            self.spend(_shallow_cost(arguments))
            return
        _check_depth(depth)
        self.spend(_BYTES_PER_ITEM * len(arguments))
        for argument in arguments:
            # This runs for each argument of each call, so it recurses only into tuples.
            if type(argument) is tuple:
                self.spend_on_copy(argument, depth + 1)
            else:
                self.spend(_shallow_cost(argument))

    def spend_on_walk(self, value: object, depth: int = 0) -> None:
        """Pay for hashing, comparing or printing `value`.

        These operations visit a shared part once for each reference to it, and so does this method.
        """
        _check_depth(depth)
        self.spend(_BYTES_PER_ITEM + _shallow_cost(value))
        for part in _visited_parts(value):
            self.spend_on_walk(part, depth + 1)


class NoBudget(Budget):
    """A budget that never runs out, for a file that is not held to the limits."""

    def __init__(self) -> None:
        super().__init__(0)

    def spend(self, nbytes: int) -> None:
        pass

    def spend_on_copy(self, arguments: object, depth: int = 0) -> None:
        pass

    def spend_on_walk(self, value: object, depth: int = 0) -> None:
        pass


class Nesting:
    """A limit on how deeply slices, deques and defaultdicts lie directly inside each other.

    Python frees these three types by plain recursion, so a long chain of them crashes the process.
    A value that is refused after loading is freed too, so the chain must never be built.
    """

    _KINDS = (slice, deque, defaultdict)

    def __init__(self) -> None:
        # An outer container holds another of `_KINDS`, and an inner container lies in another.
        self._outer_levels: dict[int, int] = {}  # the levels of each outer container, by its id
        self._inner_by_id: dict[int, object] = {}
        # The outer containers are kept alive, so that no other object gets their ids.
        self._outer: list[object] = []

    def add(self, container: object, items: Collection[object]) -> None:
        """Record that `container` gets `items`, and raise `ValueError` if they nest too deeply."""
        if type(container) not in self._KINDS:
            return
        for item in items:
            if type(item) not in self._KINDS:
                continue
            self._inner_by_id[id(item)] = item
            levels = self._outer_levels.get(id(item), 1) + 1
            # A pickler fills a container before it puts the container into another, unless the two
            # form a cycle. So a container that already lies in another may not grow deeper.
            if id(container) in self._inner_by_id or levels > MAX_DEPTH:
                raise ValueError(_TOO_DEEP)
            levels_so_far = self._outer_levels.get(id(container), 0)
            self._outer_levels[id(container)] = max(levels, levels_so_far)
            self._outer.append(container)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)


_TEXTS = (str, bytes, bytearray)
_CONTAINERS = (tuple, list, dict, set, frozenset, deque)


def _shallow_cost(value: object) -> int:
    """Return the cost in bytes of handling `value` once, without the values that it refers to."""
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
        length = max(0, (value.stop - value.start) // value.step)
        return _BYTES_PER_ITEM * length
    return 0


def _visited_parts(value: Any) -> Collection[object]:
    """Return the parts of `value` that hashing, comparing or printing it would visit next."""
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
    # A dataclass that keeps `object.__hash__` is hashed by its identity, and not by its fields.
    if dataclasses.is_dataclass(type(value)) and type(value).__hash__ is not object.__hash__:
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def check_tensor_size(name: str, values: int, stored_bytes: int) -> None:
    """Raise `ValueError` if the tensor `name` claims more values than its stored bytes explain."""
    if values > max(SMALL_TENSOR, VALUES_PER_BYTE * stored_bytes):
        raise ValueError(f"{name} claims {values:,} values, in {stored_bytes:,} bytes")


def check_archive(source: Path | IO[bytes]) -> None:
    """Raise `ValueError` for a compressed archive, which could unpack to more than its size."""
    with zipfile.ZipFile(source) as archive:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is compressed, which torch.save never does")
