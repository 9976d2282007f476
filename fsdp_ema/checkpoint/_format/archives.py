"""Checking and opening the bytes of one stored piece, which are a `torch.save` archive.

Such an archive is a zip file. One member is a pickle, and each tensor storage is a further member.
"""

import io
import math
import struct
import zipfile
import zlib
from enum import Enum, auto
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor

from ..._core.torch import dtensor, tensors
from ..._storage import limits, unpickler
from ..._storage.unpickler import UnsafeClass
from . import torch_internals

_WIDEST_DTYPE_BYTES = 16  # complex128
_ZIP_FOLDER_FLAG = 0x10  # the bit of a member's `external_attr` that marks a folder
# A zip member's header has 30 bytes. It ends with the lengths of the two fields that follow it: the
# member's name, and the "extra" field. The member's data comes after these fields.
_ZIP_HEADER_BYTES = 30
_ZIP_FIELD_LENGTHS_OFFSET = 26


class Trust(Enum):
    """The level of trust in a checkpoint's pickles, which decides what they may build."""

    # Only allowed classes are built, and the limits on an untrusted file hold.
    UNTRUSTED = auto()
    # Only allowed classes are built.
    WEIGHTS_ONLY = auto()
    # Anything is built, so the checkpoint can run code.
    FULL = auto()


class ByteRange(Protocol):
    """The record in DCP's metadata of where a piece's bytes are.

    Our writer adds two attributes, which `dcp.load` ignores: the checksum `xxh3`, and the flag
    `encoded` for a tensor subclass such as a quantized tensor.
    """

    relative_path: str
    offset: int
    length: int


class _MemoryFile(io.RawIOBase):
    """A read-only file over a `memoryview`. Unlike `BytesIO`, it does not copy the memory."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = (0, self._position, len(self._data))  # for SEEK_SET, SEEK_CUR and SEEK_END
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._position : self._position + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


def _as_file(data: memoryview) -> Any:
    """Return `data` as a file. The result is `Any`, since mypy takes no raw file as `IO[bytes]`."""
    return _MemoryFile(data)


def decompressed(data: memoryview, byte_range: ByteRange) -> memoryview:
    """Return a piece's archive, decompressed if it was saved with a DCP extension such as zstd."""
    descriptors = getattr(byte_range, "transform_descriptors", None)
    if not descriptors:
        return data
    # A few bytes can expand to any size, so stop at the largest tensor that `limits` allows them.
    max_values = max(limits.VALUES_PER_BYTE * len(data), limits.SMALL_TENSOR)
    max_bytes = max_values * _WIDEST_DTYPE_BYTES
    return memoryview(torch_internals.dcp_decompress(_as_file(data), descriptors, max_bytes))


def is_tensor_subclass(byte_range: ByteRange) -> bool:
    """Return whether our writer marked the piece as a subclass, such as a quantized tensor."""
    return getattr(byte_range, "encoded", False)


def is_known_plain(byte_range: ByteRange) -> bool:
    """Return whether a stored tensor is known to be a plain, contiguous tensor.

    From format 2 on, our writer adds a checksum, and stores every unmarked tensor in that form.
    """
    return hasattr(byte_range, "xxh3") and not is_tensor_subclass(byte_range)


def checksum_matches(data: memoryview, byte_range: ByteRange, is_tensor: bool) -> bool:
    """Return whether a piece's bytes are undamaged, as far as their checksums can tell."""
    if hasattr(byte_range, "xxh3"):
        return xxhash.xxh3_64_intdigest(data) == byte_range.xxh3
    return _zip_checksums_match(data, is_tensor)


def _zip_checksums_match(data: memoryview, is_tensor: bool) -> bool:
    """Check a piece of format 1 or of another tool, which has only the zip file's own checksums."""
    try:
        with zipfile.ZipFile(_as_file(data)) as archive:
            members = archive.infolist()
            if any(member.external_attr & _ZIP_FOLDER_FLAG for member in members):
                return False  # torch would skip a member that is marked as a folder
            if not any(member.CRC for member in members):
                return True  # the checksums were switched off for the save
            if archive.testzip() is not None:
                return False
    except Exception:  # a damaged header can raise anything
        return False
    if not is_tensor:
        return True
    # The checksums do not cover the zip's headers, and torch and `zipfile` read those headers
    # differently. So the values that torch gets have to be checked too.
    return _loaded_tensor_matches(data, {member.CRC for member in members})


def _loaded_tensor_matches(data: memoryview, member_checksums: set[int]) -> bool:
    """Return whether the tensor loads, and its storage has the checksum of a member of the zip."""
    try:
        value = load_value(data, Trust.UNTRUSTED)
    except UnsafeClass:
        return True  # a class that is not allowed here is no damage
    except Exception:
        return False
    if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
        return True  # there is no plain storage to compare
    storage_bytes = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value.untyped_storage())
    return zlib.crc32(storage_bytes.numpy().data) in member_checksums


def load_value(data: memoryview, trust: Trust) -> Any:
    """Unpickle the value in an archive, with its tensors on the CPU."""
    if trust is Trust.FULL:
        return unpickler.load_trusted(_as_file(data))
    return unpickler.load(_as_file(data), is_bounded=trust is Trust.UNTRUSTED)


def load_tensor(
    data: memoryview,
    byte_range: ByteRange,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    trust: Trust,
) -> Tensor:
    """Return the chunk of a tensor that an archive holds. The result may be a view of `data`.

    Raises `ValueError` if the archive does not fit `dtype` and `shape`, which the metadata gave.
    """
    if is_known_plain(byte_range):
        return _view_of_plain_tensor(data, dtype, shape)
    value = load_value(data, trust)
    if not isinstance(value, Tensor) or (value.dtype, value.shape) != (dtype, shape):
        raise ValueError("it is not the tensor that is stored")
    return dtensor.local(value)


def _view_of_plain_tensor(data: memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Return a plain, contiguous tensor as a view of its archive, without unpickling anything."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # The archive has one storage, whose member holds the raw values.
    with zipfile.ZipFile(_as_file(data)) as archive:
        (member,) = (each for each in archive.infolist() if each.filename.endswith("/data/0"))
    if member.file_size != nbytes:
        raise ValueError("it is not the tensor that is stored")
    lengths_offset = member.header_offset + _ZIP_FIELD_LENGTHS_OFFSET
    name_length, extra_length = struct.unpack_from("<HH", data, lengths_offset)
    start = member.header_offset + _ZIP_HEADER_BYTES + name_length + extra_length
    raw_values = torch.frombuffer(data, dtype=torch.uint8, count=nbytes, offset=start)
    return tensors.from_bytes(raw_values, dtype, shape)
