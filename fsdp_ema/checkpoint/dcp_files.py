"""The two kinds of file in a DCP folder: the metadata, and the archives of the items."""

import gc
import io
import math
import pickle
import struct
import zipfile
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from itertools import product
from typing import Any, Protocol

import torch
import xxhash
from torch import Tensor
from torch.distributed.checkpoint import metadata

from .._base import internals, pickles, sharding, tensors
from .._base.sharding import Chunk

# DCP's `.metadata` file. It is a pickle, which is read here without running any code.


_MOST_CUT_DIMENSIONS = 8


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == metadata.__name__ and isinstance(found := vars(metadata).get(name), type):
            if found.__module__ == module:
                return found
        elif (module, name) == ("torch.distributed.checkpoint.filesystem", "_StorageInfo"):
            return internals.dcp_place_class()
        elif module == "torch":
            found = vars(torch).get(name)
            if found is torch.Size or isinstance(found, torch.dtype):
                return found
        elif (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return pickles.Ignored  # such as the path of the save


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """With a thousand ranks the metadata has millions of objects, and none of them is garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_garbage_collection()
def parse_metadata(parts: Sequence[bytes], is_bounded: bool) -> metadata.Metadata:
    """Merge the metadata files in `parts`. There are several if each rank wrote its own."""
    merged = metadata.Metadata({}, {}, {})
    for data in parts:
        if is_bounded:
            pickles.check_pickle(data)
        found = _Unpickler(io.BytesIO(data)).load()
        if not isinstance(found, metadata.Metadata) or not isinstance(found.storage_data, dict):
            raise ValueError("it is not DCP's metadata")
        merged.planner_data.update(found.planner_data or {})
        merged.storage_data.update(found.storage_data)
        for key, item in found.state_dict_metadata.items():
            known = merged.state_dict_metadata.setdefault(key, item)
            if known is not item and isinstance(item, metadata.TensorStorageMetadata):
                assert isinstance(known, metadata.TensorStorageMetadata)
                known.chunks = known.chunks + [
                    chunk for chunk in item.chunks if chunk not in known.chunks
                ]
    return merged


def file_ends(described: metadata.Metadata) -> dict[str, int]:
    """How long each data file has to be. It refuses a tensor that has too few bytes to be real."""
    ends: dict[str, int] = {}
    stored_bytes: Counter[str] = Counter()
    for item, place in described.storage_data.items():
        if min(place.offset, place.length) < 0:
            raise ValueError(f"{item.fqn} has a negative offset or length")
        file = place.relative_path
        ends[file] = max(ends.get(file, 0), place.offset + place.length)
        stored_bytes[item.fqn] += place.length
    for key, item in described.state_dict_metadata.items():
        if isinstance(item, metadata.TensorStorageMetadata):
            pickles.check_tensor_size(key, math.prod(item.size), stored_bytes[key])
    return ends


def is_tiled(shape: tuple[int, ...], chunks: Sequence[Chunk]) -> bool:
    """Whether `chunks` have each value of a tensor exactly once.

    Give each corner of a box the sign of a term in inclusion and exclusion. Boxes tile another one
    exactly if their signed corners add up to its own, which takes linear time to check.
    """
    if any(len(each) != len(shape) or min(each, default=0) < 0 for b in chunks for each in b):
        return False
    cut = [dim for dim, size in enumerate(shape) if any(b.sizes[dim] != size for b in chunks)]
    if len(cut) > _MOST_CUT_DIMENSIONS:
        return False
    corners: Counter[tuple[int, ...]] = Counter()
    for chunk, sign in [(Chunk.whole(shape), -1), *((each, 1) for each in chunks)]:
        for at_end in product((0, 1), repeat=len(cut)) if chunk.numel else ():
            corner = list(chunk.offsets)
            for dim, is_end in zip(cut, at_end, strict=True):
                corner[dim] += is_end * chunk.sizes[dim]
            corners[tuple(corner)] += sign * (-1) ** sum(at_end)
    return not any(corners.values())


# The bytes of one stored item, which are a `torch.save` archive: checking and opening them.


class Trust(Enum):
    """How the pickles of a checkpoint are read."""

    STRANGER = "only allowed classes, and within the limits on a stranger's file"
    WEIGHTS_ONLY = "only allowed classes"
    FULL = "anything, which can run code"


class Place(Protocol):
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


def decompressed(data: memoryview, place: Place) -> memoryview:
    descriptors = getattr(place, "transform_descriptors", None)
    if not descriptors:
        return data
    most = max(pickles.VALUES_PER_BYTE * len(data), pickles.SMALL_TENSOR) * 16  # bytes a value
    return memoryview(internals.dcp_decompress(_stream(data), descriptors, most))


def is_plain(place: Place) -> bool:
    """Whether a stored tensor is known to be plain and contiguous, as those of format 2 are."""
    return hasattr(place, "xxh3") and not getattr(place, "encoded", False)


def is_sound(data: memoryview, place: Place, is_tensor: bool) -> bool:
    if hasattr(place, "xxh3"):
        return xxhash.xxh3_64_intdigest(data) == place.xxh3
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
        value = load_value(data, Trust.STRANGER) if is_tensor else None
    except Exception as error:
        return isinstance(
            error, pickles.UnsafeClass
        )  # sound, but of a class that is not known here
    if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
        return True
    stored = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value.untyped_storage())
    return zlib.crc32(stored.numpy().data) in {member.CRC for member in members}


def load_value(data: memoryview, trust: Trust) -> Any:
    if trust is Trust.FULL:
        return torch.load(_stream(data), map_location="cpu", weights_only=False)
    return pickles.load(_stream(data), is_bounded=trust is Trust.STRANGER)


def load_tensor(
    data: memoryview, place: Place, dtype: torch.dtype, shape: tuple[int, ...], trust: Trust
) -> Tensor:
    """A stored chunk of a tensor. It may be a view of `data`."""
    if not is_plain(place):
        found = load_value(data, trust)
        if not isinstance(found, Tensor) or (found.dtype, found.shape) != (dtype, shape):
            raise ValueError("it is not the tensor that is stored")
        return sharding.local(found)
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
