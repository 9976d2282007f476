"""One rank's data file: its pieces of the state, each with a checksum."""

from collections.abc import Iterator
from typing import IO, NamedTuple, cast

import torch
import xxhash
from torch import Tensor

from ..._base.locations import Location
from ..._core.torch import dtensor, finiteness, tensors
from ..._core.torch.chunking import Chunk
from ..._storage import filesystem
from ..._storage.torch_save import torch_save
from ...errors import EMAError
from .._format import uploader
from .._format.tree import KeyPath
from .._items.capture import Capture, Piece, on_host

_ARCHIVE_OVERHEAD = 2048  # bytes, roughly


class WrittenPiece(NamedTuple):
    """What a rank tells rank 0 of one piece that it has written."""

    key: str
    path: KeyPath
    spec: tuple[tuple[int, ...], torch.dtype] | None  # of the whole tensor
    chunk: Chunk | None
    length: int
    checksum: int
    is_quantized: bool
    has_diverged: bool


class _Summing:
    """A stream that keeps a checksum of what passes through it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.checksum, self.length = stream, xxhash.xxh3_64(), 0

    def write(self, data: bytes) -> int:
        self.checksum.update(data)
        self.length += len(data)
        return self._stream.write(data)

    def flush(self) -> None:
        """`torch.save` calls this for every piece. The file is flushed once, at its end."""


def _on_host(values: Tensor) -> Tensor:
    """Contiguous and with memory of its own, since `torch.save` writes all of that."""
    whole = values.is_contiguous() and values.untyped_storage().nbytes() == values.nbytes
    plain = values.is_cpu and not values.is_conj() and not values.is_neg()
    if plain and values.is_contiguous() and not whole:  # such as a part of a pinned slab
        data = torch.from_numpy(tensors.as_bytes(values).numpy())
        return tensors.from_bytes(data, values.dtype, values.shape)
    return values if whole and plain else tensors.host_copy(values)


def _write_piece(capture: Capture, piece: Piece, stream: IO[bytes]) -> WrittenPiece:
    key, chunk, value = piece
    summing, has_diverged = _Summing(stream), False
    if isinstance(value, bytes):
        summing.write(value)
        is_quantized = chunk is not None
    elif is_quantized := dtensor.is_quantized(value):
        torch_save(value, cast(IO[bytes], summing))
    else:
        value = _on_host(value)
        torch_save(value, cast(IO[bytes], summing))
        if key in capture.may_be_infinite:
            nonfinite = finiteness.find_nonfinite(value)
            has_diverged = finiteness.shows_divergence(nonfinite, capture.may_be_infinite[key])
    path, spec = capture.paths[key], capture.tensors.get(key)
    checksum = summing.checksum.intdigest()
    return WrittenPiece(
        key, path, spec, chunk, summing.length, checksum, is_quantized, has_diverged
    )


def not_shared_error(path: Location) -> EMAError:
    return EMAError(
        f"Not every rank can see what the others write in {path}. Save to a file system that all "
        "ranks share, or to an object store."
    )


def write_data_file(capture: Capture, file: Location) -> list[WrittenPiece]:
    if not capture.pieces:
        return []
    # What is no tensor comes first and together, since a load reads it first.
    pieces = sorted(capture.pieces, key=lambda piece: piece.chunk is not None)
    size = 0
    for _, _, value in pieces:
        size += len(value) if isinstance(value, bytes) else value.nbytes + _ARCHIVE_OVERHEAD
    storage = filesystem.storage_for(file)
    try:
        if storage.has_stale_listings:  # rank 0 has only just made the folder
            filesystem.retry_once(lambda: storage.size(file.parent))
    except FileNotFoundError:
        raise not_shared_error(file.parent) from None
    with filesystem.create(file, size) as stream:
        return [_write_piece(capture, piece, stream) for piece in _from_devices(pieces)]


def _from_devices(pieces: list[Piece]) -> Iterator[Piece]:
    """What is on a device comes to the host in batches, with one wait for each."""
    batch, size = [], 0
    for piece in pieces:
        if isinstance(piece.value, bytes) or piece.value.is_cpu:
            yield piece
            continue
        batch.append(piece)
        size += piece.value.nbytes
        if size >= uploader.DEVICE_BATCH_BYTES:
            yield from on_host(batch)
            batch, size = [], 0
    yield from on_host(batch)
