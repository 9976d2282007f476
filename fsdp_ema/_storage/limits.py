"""Limits on what an untrusted file may ask for, so that reading it takes bounded time and memory.

A restricted unpickler runs no code, but it still builds whatever a pickle describes. A few
hundred bytes can describe a value that refers to its own parts a billion times.
"""

import pickletools
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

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
