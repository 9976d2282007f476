"""The header of a safetensors file, written and read by the format's specification.

A file is the header's length in 8 bytes, the header as JSON, and then the tensors with no gaps.
We do not use the safetensors library here, because it can only write a file whose tensors are all
in memory, and only read a local file.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._base.dtypes import dtype_name, dtype_named
from .._base.locations import Location
from .._base.messages import cause
from .._storage import filesystem
from ..errors import EMAError
from .source import Spec

# The format's code for each dtype, by torch's name.
_CODES = {
    "bool": "BOOL",
    "complex64": "C64",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {code: name for name, code in _CODES.items()}
_MAX_DIMENSIONS = 64
_LENGTH_BYTES = 8  # the number at the start of the file
_MAX_HEADER_BYTES = 100_000_000  # the specification's limit


class StoredTensor(NamedTuple):
    """One tensor of a safetensors file."""

    spec: Spec
    start: int  # the offset of the tensor's bytes from the start of the file


class Header(NamedTuple):
    """The parsed header of a safetensors file."""

    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


def require_supported(key: str, spec: Spec) -> None:
    """Raise if a safetensors file cannot hold the value of `key`."""
    if spec.dtype is None:
        raise EMAError(
            f"{key} is not a tensor, and safetensors holds only tensors. Export to a .pt file."
        )
    if dtype_name(spec.dtype) not in _CODES:
        raise EMAError(
            f"{key} is {dtype_name(spec.dtype)}, which safetensors lacks. Export to a .pt file."
        )


def encode_header(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    """Return the bytes that start a file whose tensors follow in the order of `specs`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for key, spec in specs.items():
        assert spec.dtype
        end = start + spec.nbytes
        code = _CODES[dtype_name(spec.dtype)]
        header[key] = {"dtype": code, "shape": spec.shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # pad to a multiple of 8, so that the tensors are aligned
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _invalid_file_error(file: Location, error: Exception) -> EMAError:
    return EMAError(f"{file} is no sound safetensors file ({cause(error)}). Use another copy.")


def read_header(file: Location) -> Header:
    """Read the header of an untrusted file. Raise if it is malformed or does not fit the file."""
    file_size = filesystem.storage_for(file).size(file)
    encoded_length = bytearray(min(_LENGTH_BYTES, file_size))
    filesystem.read_into(memoryview(encoded_length), file, 0)
    length = int.from_bytes(encoded_length, "little")
    if length > min(_MAX_HEADER_BYTES, file_size - _LENGTH_BYTES):
        raise _invalid_file_error(file, ValueError("it has no header"))

    text = bytearray(length)
    filesystem.read_into(memoryview(text), file, _LENGTH_BYTES)
    try:
        return _parse_header(bytes(text), file_size)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        # JSON of an unexpected form makes the parsing fail with any of these.
        raise _invalid_file_error(file, error) from error


def _parse_header(text: bytes, file_size: int) -> Header:
    """Parse a header's JSON, and check that its tensors exactly fill the rest of the file."""
    descriptions = json.loads(text.decode())
    metadata = descriptions.pop("__metadata__", None) or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not text")

    "".join(descriptions).encode()  # raises for a key with half of a surrogate pair

    data_start = _LENGTH_BYTES + len(text)
    tensors = {}
    for key, description in descriptions.items():
        tensors[key] = _parse_tensor(key, description, data_start)

    end = data_start
    for start, nbytes in sorted((start, spec.nbytes) for spec, start in tensors.values()):
        if start != end:
            raise ValueError("its tensors overlap, or have gaps between them")
        end += nbytes
    if end != file_size:
        raise ValueError(f"its tensors end after {end:,} of its {file_size:,} bytes")
    return Header(tensors, metadata)


def _parse_tensor(key: str, description: dict[str, Any], data_start: int) -> StoredTensor:
    """Parse one tensor's JSON, whose offsets count from `data_start`, the end of the header."""
    shape = description["shape"]
    start, end = description["data_offsets"]
    if not isinstance(shape, list) or not all(map(_is_non_negative_int, (*shape, start))):
        raise ValueError(f"{key} has the shape {shape} at the offset {start}")
    # The offsets say nothing of the other sizes of an empty tensor, and torch multiplies those too.
    if len(shape) > _MAX_DIMENSIONS or math.prod(filter(None, shape)) >= 1 << 63:
        raise ValueError(f"{key} has a shape that is too large")
    spec = Spec(key, tuple(shape), dtype_named(_DTYPE_NAMES[description["dtype"]]))
    if type(end) is not int or end - start != spec.nbytes:
        raise ValueError(f"the shape and dtype of {key} do not fit its offsets")
    return StoredTensor(spec, data_start + start)


def _is_non_negative_int(value: object) -> bool:
    return type(value) is int and value >= 0  # `isinstance` would let a bool through
