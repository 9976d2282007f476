"""Writing one DCP folder with all ranks, whole or not at all.

The files are those of `dcp.save`. It is not called, since it has no checksums, keeps a host copy
of all that a rank writes, and asks torch for the ranks at a time when they may be gone.
"""

import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple, cast

import torch
import xxhash
from torch import Tensor
from torch.distributed.checkpoint import metadata

from .._base.locations import Location
from .._comm.ranks import Ranks
from .._core.torch import dtensor, finiteness, tensors
from .._core.torch.chunking import Chunk
from .._storage import filesystem
from ..errors import Damaged, EMAError
from ._format import manifest, torch_internals
from ._format.dcp_metadata import is_tiled, without_garbage_collection
from ._format.manifest import Manifest
from ._format.tree import KeyPath
from ._items.capture import Capture, Piece, on_host
from ._root import commit, retention
from ._root.commit import CheckpointCommit, StagingFolder

DEVICE_BATCH_BYTES = 200 << 20
_ARCHIVE_OVERHEAD = 2048  # bytes, roughly


class Written(NamedTuple):
    nbytes: int
    not_finite: list[str]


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
        torch.save(value, cast(IO[bytes], summing))
    else:
        value = _on_host(value)
        torch.save(value, cast(IO[bytes], summing))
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
        if size >= DEVICE_BATCH_BYTES:
            yield from on_host(batch)
            batch, size = [], 0
    yield from on_host(batch)


@without_garbage_collection()
def build_metadata(
    staging: StagingFolder, by_rank: list[list[WrittenPiece]], first_keys: Iterable[str]
) -> tuple[bytes, dict[str, int]]:
    """Return DCP's metadata, with a checksum for each piece, and the size of each data file.

    The tensors have the order of `first_keys`, whichever ranks wrote them.
    """
    result = metadata.Metadata({}, {}, {}, version="1.0.0")
    byte_range_class = torch_internals.dcp_byte_range_class()
    files: dict[str, int] = {}
    tensor_rows: dict[str, list[WrittenPiece]] = {key: [] for key in first_keys}
    for rank, rows in enumerate(by_rank):
        file = staging.data_file(rank)
        for row in rows:
            byte_range = byte_range_class(file, files.get(file, 0), row.length)
            byte_range.xxh3 = row.checksum
            if row.is_quantized:
                byte_range.encoded = True
            files[file] = byte_range.offset + row.length
            result.planner_data[row.key] = row.path
            offsets = row.chunk.offsets if row.chunk else None
            result.storage_data[metadata.MetadataIndex(row.key, offsets)] = byte_range
            if row.chunk:
                tensor_rows.setdefault(row.key, []).append(row)
            else:
                result.state_dict_metadata[row.key] = metadata.BytesStorageMetadata()
    # Many tensors are cut alike. They share one list of chunks, which is checked and stored once.
    described: dict[object, list[metadata.ChunkStorageMetadata]] = {}
    for key, rows in tensor_rows.items():
        if not rows:
            continue
        assert rows[0].spec
        shape, dtype = rows[0].spec
        chunks = tuple(row.chunk for row in rows if row.chunk)
        if (shape, chunks) not in described:
            if not is_tiled(shape, chunks):
                raise EMAError(
                    f"The ranks of this call do not hold each value of {key} exactly once. Make "
                    "the call on all ranks of its mesh, and shard it the same way on all."
                )
            described[shape, chunks] = [
                metadata.ChunkStorageMetadata(*map(torch.Size, c)) for c in chunks
            ]
        result.state_dict_metadata[key] = metadata.TensorStorageMetadata(
            metadata.TensorProperties(dtype), torch.Size(shape), described[shape, chunks]
        )
    return pickle.dumps(result), files


def write_checkpoint(
    ranks: Ranks,
    capture: Capture,
    path: Location,
    make_manifest: Callable[[bool], Manifest],
    keep: int | None = None,
) -> Written:
    """Collective. Store a settled `capture` at `path`, and prune its root to `keep`.

    Rank 0 calls `make_manifest` under the root's lock, with whether the values are finite.
    """
    doing = f"save {path}"
    commits: list[CheckpointCommit[Any]] = []  # on rank 0, once it has the root's lock

    def begin() -> StagingFolder:
        commits.append(commit.open_commit(path))
        return commits[0].begin()

    def finish(by_rank: list[list[WrittenPiece]]) -> Written:
        metadata_bytes, files = build_metadata(staging, by_rank, capture.tensors)
        try:
            filesystem.retry_once(
                lambda: manifest.require_sizes(folder, files, filesystem.children(folder))
            )
        except Damaged as error:
            raise not_shared_error(folder) from error
        diverged = {row.key: None for rows in by_rank for row in rows if row.has_diverged}
        record = make_manifest(not diverged)
        record.finite = not diverged
        record.models = capture.described_models
        record.files = {staging.metadata_file: len(metadata_bytes), **files}
        record.metadata_file = staging.metadata_file
        record.metadata_crc32 = zlib.crc32(metadata_bytes)
        commits[0].lock.confirm()
        filesystem.write(folder / staging.metadata_file, metadata_bytes)
        commits[0].finish(record.to_bytes())
        if keep:
            with commit.housekeeping(f"prune {path.parent}"):
                retention.prune(commits[0], keep, record.step)
        commits[0].lock.release()
        return Written(sum(files.values()), list(diverged))

    def abort() -> None:
        for each in commits:
            each.lock.confirm()  # if another writer has taken over, that is the cause
            each.abort()
            each.lock.release()

    try:
        staging = ranks.on_rank_zero(begin, doing)
        folder = path.parent / staging.folder
        file = folder / staging.data_file(ranks.rank)
        by_rank = ranks.gather(ranks.together(lambda: write_data_file(capture, file), doing))
        return ranks.on_rank_zero(lambda: finish(by_rank), doing)
    except EMAError as error:  # after anything else, the next save clears up
        ranks.clean_up_after(error, abort)
        raise
    finally:
        for each in commits:
            each.lock.release()
