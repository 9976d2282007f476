"""Writing one rank's data file, which holds that rank's pieces of the state one after another.

Each piece is a `torch.save` archive. Its length and checksum are not stored in the data file, but
go to rank 0, which puts them into DCP's metadata.
"""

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
from .._items.capture import Capture, Piece, copied_to_host

# Roughly how many bytes a `torch.save` archive takes on top of its tensor's values.
_ARCHIVE_OVERHEAD = 2048


class WrittenPiece(NamedTuple):
    """The description of one written piece, which its rank sends to rank 0."""

    key: str  # the flat key
    path: KeyPath  # the value's place in the nested state
    spec: tuple[tuple[int, ...], torch.dtype] | None  # the whole tensor's shape and dtype
    chunk: Chunk | None  # None, like `spec`, for a value that is not stored in chunks
    length: int  # in bytes
    checksum: int
    is_quantized: bool  # whether the archive holds a quantized tensor, and not plain values
    has_diverged: bool  # whether its values show that training has diverged


class _ChecksumStream:
    """A wrapper of a stream that keeps the checksum and the length of the bytes written to it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.checksum = xxhash.xxh3_64()
        self.length = 0

    def write(self, data: bytes) -> int:
        self.checksum.update(data)
        self.length += len(data)
        return self._stream.write(data)

    def flush(self) -> None:
        """Do nothing. `torch.save` flushes after each piece, but the file needs only one flush."""


def _compact_on_host(values: Tensor) -> Tensor:
    """Return `values` as a contiguous CPU tensor that fills its storage, copying only if needed.

    `torch.save` writes a tensor's whole storage, even if the tensor is a small view of it.
    """
    is_contiguous = values.is_contiguous()
    fills_storage = is_contiguous and values.untyped_storage().nbytes() == values.nbytes
    is_plain_cpu = values.is_cpu and not values.is_conj() and not values.is_neg()
    if not (is_plain_cpu and is_contiguous):
        return tensors.host_copy(values)
    if fills_storage:
        return values
    # The tensor is a part of a larger storage, such as a pinned slab. The way through NumPy gives
    # it a storage that covers only its own bytes, without a copy.
    own_bytes = torch.from_numpy(tensors.as_bytes(values).numpy())
    return tensors.from_bytes(own_bytes, values.dtype, values.shape)


def _write_piece(capture: Capture, piece: Piece, stream: IO[bytes]) -> WrittenPiece:
    """Append one piece to the data file `stream`, and return its description."""
    key, chunk, value = piece
    summed_stream = _ChecksumStream(stream)
    has_diverged = False
    if isinstance(value, bytes):
        # The piece is an archive already. That is so for a chunk only if `copied_to_host` has
        # archived a quantized tensor.
        summed_stream.write(value)
        is_quantized = chunk is not None
    elif dtensor.is_quantized(value):
        torch_save(value, cast(IO[bytes], summed_stream))
        is_quantized = True
    else:
        value = _compact_on_host(value)
        torch_save(value, cast(IO[bytes], summed_stream))
        is_quantized = False
        is_checked_for_divergence = key in capture.divergence_checks
        if is_checked_for_divergence:
            nonfinite = finiteness.find_nonfinite(value)
            has_diverged = finiteness.shows_divergence(nonfinite, capture.divergence_checks[key])
    return WrittenPiece(
        key=key,
        path=capture.paths[key],
        spec=capture.tensor_specs.get(key),
        chunk=chunk,
        length=summed_stream.length,
        checksum=summed_stream.checksum.intdigest(),
        is_quantized=is_quantized,
        has_diverged=has_diverged,
    )


def not_shared_error(path: Location) -> EMAError:
    """Return the error for a staging folder in which the ranks do not see each other's files."""
    return EMAError(
        f"Not every rank can see what the others write in {path}. Save to a file system that all "
        "ranks share, or to an object store."
    )


def write_data_file(capture: Capture, file: Location) -> list[WrittenPiece]:
    """Write this rank's pieces into `file`, and return their descriptions in the file's order.

    A rank that has no pieces makes no file.
    """
    if not capture.pieces:
        return []
    # The values that are not tensors come first and together, since a load reads them first.
    pieces = sorted(capture.pieces, key=lambda piece: piece.chunk is not None)
    estimated_bytes = _estimate_file_size(pieces)
    _require_visible(file.parent)
    with filesystem.create(file, estimated_bytes) as stream:
        return [_write_piece(capture, piece, stream) for piece in _fetch_from_devices(pieces)]


def _estimate_file_size(pieces: list[Piece]) -> int:
    """Return roughly how many bytes a data file with these pieces will have."""
    nbytes = 0
    for piece in pieces:
        if isinstance(piece.value, bytes):
            nbytes += len(piece.value)
        else:
            nbytes += piece.value.nbytes + _ARCHIVE_OVERHEAD
    return nbytes


def _require_visible(folder: Location) -> None:
    """Raise if this rank cannot see the staging folder on a disk.

    Rank 0 has only just made the folder, and a network file system may need a moment to show it.
    """
    storage = filesystem.storage_for(folder)
    if not storage.has_stale_listings:
        return
    try:
        filesystem.retry_once(lambda: storage.size(folder))  # called only for its error
    except FileNotFoundError:
        raise not_shared_error(folder) from None


def _fetch_from_devices(pieces: list[Piece]) -> Iterator[Piece]:
    """Yield each piece with its value in host memory, though not always in the given order.

    The pieces on a device are copied to the host in batches, with only one wait for each batch.
    """
    batch: list[Piece] = []
    batch_bytes = 0
    for piece in pieces:
        if isinstance(piece.value, bytes) or piece.value.is_cpu:
            yield piece
            continue
        batch.append(piece)
        batch_bytes += piece.value.nbytes
        if batch_bytes >= uploader.DEVICE_BATCH_BYTES:
            yield from copied_to_host(batch)
            batch = []
            batch_bytes = 0
    yield from copied_to_host(batch)
