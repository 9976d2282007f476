"""The header of a safetensors file, written and read by the format's specification.

The file is the header's length in 8 bytes, the header as JSON, and then the tensors with no gaps.
The library can only write a file whose tensors are all in memory, and only read a local one.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._base.dtypes import dtype_name, dtype_named
from .._base.locations import Location
from .._base.messages import cause
from .._storage import filesystem
from ..errors import EMAError
from .source import Spec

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
_NAMES = {code: name for name, code in _CODES.items()}
_LONGEST = 100_000_000  # the specification's limit


def require_supported(key: str, spec: Spec) -> None:
    if spec.dtype is None:
        raise EMAError(
            f"{key} is not a tensor, and safetensors holds only tensors. Export to a .pt file."
        )
    if dtype_name(spec.dtype) not in _CODES:
        raise EMAError(
            f"{key} is {dtype_name(spec.dtype)}, which safetensors lacks. Export to a .pt file."
        )


def encode_header(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    """For tensors that follow in the order of `specs`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key, spec in specs.items():
        assert spec.dtype
        start, end = end, end + spec.nbytes
        code = _CODES[dtype_name(spec.dtype)]
        header[key] = {"dtype": code, "shape": spec.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors are aligned
    return len(text).to_bytes(8, "little") + text


class Header(NamedTuple):
    tensors: dict[str, tuple[Spec, int]]  # with where the bytes of each start in the file
    metadata: dict[str, str]


def invalid_file_error(file: Location, error: Exception) -> EMAError:
    return EMAError(f"{file} is no sound safetensors file ({cause(error)}). Use another copy.")


def _parse_tensor(key: str, item: dict[str, Any]) -> tuple[Spec, int]:
    shape, (start, end) = item["shape"], item["data_offsets"]
    if not isinstance(shape, list) or not all(type(n) is int and n >= 0 for n in (*shape, start)):
        raise ValueError(f"{key} has the shape {shape} at the offset {start}")
    spec = Spec(key, tuple(shape), dtype_named(_NAMES[item["dtype"]]))
    if type(end) is not int or end - start != spec.nbytes:
        raise ValueError(f"the shape and dtype of {key} do not fit its offsets")
    return spec, start


def _parse_header(text: bytes, file_size: int) -> Header:
    items = json.loads(text.decode())
    metadata = items.pop("__metadata__", None) or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not text")
    data_start = 8 + len(text)
    tensors = {}
    for key, item in items.items():
        spec, start = _parse_tensor(key, item)
        tensors[key] = spec, data_start + start
    end = data_start
    for start, nbytes in sorted((start, spec.nbytes) for spec, start in tensors.values()):
        if start != end:
            raise ValueError("its tensors overlap, or have gaps between them")
        end += nbytes
    if end != file_size:
        raise ValueError(f"its tensors end after {end:,} of its {file_size:,} bytes")
    return Header(tensors, metadata)


def read_header(file: Location) -> Header:
    file_size = filesystem.storage_for(file).size(file)
    start = bytearray(min(8, file_size))
    filesystem.read_into(memoryview(start), file, 0)
    length = int.from_bytes(start, "little")
    if length > min(_LONGEST, file_size - 8):
        raise invalid_file_error(file, ValueError("it has no header"))
    text = bytearray(length)
    filesystem.read_into(memoryview(text), file, 8)
    try:
        return _parse_header(bytes(text), file_size)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise invalid_file_error(file, error) from error
