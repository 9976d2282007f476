"""The bytes of one stored piece, which are a `torch.save` archive: checking and opening them."""

import io
import math
import struct
import zipfile
import zlib
from enum import Enum
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

from ..._core.torch import dtensor, tensors
from ..._storage import limits, unpickler
from ..._storage.unpickler import UnsafeClass
from . import torch_internals


class Trust(Enum):
    """How the pickles of a checkpoint are read."""

    UNTRUSTED = "only allowed classes, and within the limits on an untrusted file"
    WEIGHTS_ONLY = "only allowed classes"
    FULL = "anything, which can run code"


class ByteRange(Protocol):
    """Where DCP's metadata says that a piece's bytes are.

    Our writer adds two attributes, which `dcp.load` ignores: the checksum `xxh3`, and `encoded` for
    a tensor subclass such as a quantized tensor.
    """

    relative_path: str
    offset: int
    length: int


class _Stream(io.RawIOBase):
    """A file over memory. Unlike `BytesIO`, it does not copy that."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, len(self._data))[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._at : self._at + len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)


def _stream(data: memoryview) -> Any:
    return _Stream(data)


def decompressed(data: memoryview, byte_range: ByteRange) -> memoryview:
    descriptors = getattr(byte_range, "transform_descriptors", None)
    if not descriptors:
        return data
    most = max(limits.VALUES_PER_BYTE * len(data), limits.SMALL_TENSOR) * 16  # bytes a value
    return memoryview(torch_internals.dcp_decompress(_stream(data), descriptors, most))


def is_encoded(byte_range: ByteRange) -> bool:
    return getattr(byte_range, "encoded", False)


def is_plain(byte_range: ByteRange) -> bool:
    """Whether a stored tensor is known to be plain and contiguous, as those of format 2 are."""
    return hasattr(byte_range, "xxh3") and not is_encoded(byte_range)


def checksum_matches(data: memoryview, byte_range: ByteRange, is_tensor: bool) -> bool:
    if hasattr(byte_range, "xxh3"):
        return xxhash.xxh3_64_intdigest(data) == byte_range.xxh3
    # Format 1 and other tools have only the zip's own checksums. Those leave out its headers,
    # which torch and zipfile read differently, so what torch makes of them is checked too.
    try:
        with zipfile.ZipFile(_stream(data)) as archive:
            members = archive.infolist()
            if any(member.external_attr & 0x10 for member in members):  # torch skips a folder
                return False
            if not any(member.CRC for member in members):
                return True  # they were switched off
            if archive.testzip() is not None:
                return False
    except Exception:  # a damaged header can raise anything
        return False
    try:
        value = load_value(data, Trust.UNTRUSTED) if is_tensor else None
    except Exception as error:
        return isinstance(error, UnsafeClass)  # sound, but of a class that is not known here
    if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
        return True
    stored = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value.untyped_storage())
    return zlib.crc32(stored.numpy().data) in {member.CRC for member in members}


def load_value(data: memoryview, trust: Trust) -> Any:
    if trust is Trust.FULL:
        return unpickler.load_trusted(_stream(data))
    return unpickler.load(_stream(data), is_bounded=trust is Trust.UNTRUSTED)


def load_tensor(
    data: memoryview,
    byte_range: ByteRange,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    trust: Trust,
) -> Tensor:
    """A stored chunk of a tensor. It may be a view of `data`."""
    if not is_plain(byte_range):
        found = load_value(data, trust)
        if not isinstance(found, Tensor) or (found.dtype, found.shape) != (dtype, shape):
            raise ValueError("it is not the tensor that is stored")
        return dtensor.local(found)
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device="cpu")
    # The archive's one data member is the values as they are.
    with zipfile.ZipFile(_stream(data)) as archive:
        (member,) = (each for each in archive.infolist() if each.filename.endswith("/data/0"))
    if member.file_size != size:
        raise ValueError("it is not the tensor that is stored")
    # A zip member's header has 30 bytes, and ends with the lengths of two fields that follow it.
    name_length, extra_length = struct.unpack_from("<HH", data, member.header_offset + 26)
    start = member.header_offset + 30 + name_length + extra_length
    values = torch.frombuffer(data, dtype=torch.uint8, count=size, offset=start)
    return tensors.from_bytes(values, dtype, shape)
