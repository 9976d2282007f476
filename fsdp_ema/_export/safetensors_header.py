"""The header of a safetensors file, written and read by the format's specification.

The file is the header's length in 8 bytes, the header as JSON, and then the tensors with no gaps.
The library can only write a file whose tensors are all in memory, and only read a local one.
"""

import json
from collections.abc import Mapping

import torch

from .._base import storage
from .._base.arguments import dtype_name
from .._base.url import Location
from ..errors import EMAError, cause
from .weights import Spec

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


def encode(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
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


def read(file: Location) -> tuple[dict[str, tuple[Spec, int]], dict[str, str]]:
    """Each tensor's spec and where its bytes start, and the file's metadata."""
    dtypes = {code: name for name, code in _CODES.items()}
    storage.read_into(memoryview(start := bytearray(8)), file, 0)
    try:
        if (size := int.from_bytes(start, "little")) > _LONGEST:
            raise ValueError("it has no header")
        storage.read_into(memoryview(text := bytearray(size)), file, 8)
        header = json.loads(text)
        metadata = header.pop("__metadata__", None) or {}
        return {
            key: (
                Spec(key, tuple(item["shape"]), getattr(torch, dtypes[item["dtype"]])),
                8 + size + item["data_offsets"][0],
            )
            for key, item in header.items()
        }, metadata
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise EMAError(
            f"{file} is no safetensors file ({cause(error)}). Check the path."
        ) from error
