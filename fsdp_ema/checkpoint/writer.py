"""Writing one DCP folder with all ranks, whole or not at all.

The files are those of `dcp.save`. It is not called, since it has no checksums, keeps a host copy
of all that a rank writes, and asks torch for the ranks at a time when they may be gone.
"""

import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.distributed.checkpoint import metadata

from .._base import internals, sharding, storage, tensors
from .._base.collective import Ranks
from .._base.url import Location
from ..errors import EMAError
from . import commit, manifest
from .capture import Capture, Piece, Role


class Written(NamedTuple):
    nbytes: int
    not_finite: list[str]


class _Summing:
    """A stream that keeps a checksum of what passes through it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.checksum, self.length = stream, xxhash.xxh3_64(), 0

    def write(self, data: Any) -> int:
        self.checksum.update(data)
        self.length += len(data)
        return self._stream.write(data)

    def flush(self) -> None:
        """`torch.save` calls this for every item. The file is flushed once, at its end."""


def _on_host(values: Tensor) -> Tensor:
    """Contiguous and with memory of its own, since `torch.save` writes all of that."""
    whole = values.is_contiguous() and values.untyped_storage().nbytes() == values.nbytes
    plain = values.is_cpu and not values.is_conj() and not values.is_neg()
    return values if whole and plain else tensors.host_copy(values)


def _write_pieces(capture: Capture, file: Location) -> tuple[list[Any], list[str]]:
    """A row for the index about each piece, and the keys that are not finite."""
    # What is no tensor comes first and together, since a load reads it first.
    pieces = sorted(capture.pieces, key=lambda piece: piece.block is not None)
    size = sum(
        len(p.value) if isinstance(p.value, bytes) else p.value.nbytes + 2048 for p in pieces
    )
    rows, not_finite, offset = [], [], 0
    if not pieces:
        return [], []
    if isinstance(file, Path):
        file.parent.mkdir(parents=True, exist_ok=True)
    with storage.create(file, size) as stream:
        for piece in pieces:
            summing = _Summing(stream)
            encoded, diverged = _write_piece(piece, summing)
            not_finite += [piece.key] * diverged
            place = offset, summing.length, summing.checksum.intdigest(), encoded
            about = capture.paths[piece.key], capture.tensors.get(piece.key)
            rows.append((piece.key, piece.block and tuple(piece.block), place, about))
            offset += summing.length
    return rows, not_finite


def _write_piece(piece: Piece, stream: Any) -> tuple[bool, bool]:
    """Whether it is a tensor in a form of its own, and whether it shows that training diverged."""
    if isinstance(piece.value, bytes):
        stream.write(piece.value)
        return piece.block is not None, False
    if sharding.is_encoded(piece.value):
        torch.save(piece.value, stream)
        return True, False
    values = _on_host(piece.value)
    torch.save(values, stream)
    flaw = tensors.flaw(values) if piece.role in (Role.WEIGHT, Role.BUFFER) else None
    return False, tensors.shows_divergence(flaw, piece.role is Role.BUFFER)


def _index(stage: commit.Stage, by_rank: list[list[Any]]) -> tuple[bytes, dict[str, int]]:
    """DCP's index, with a checksum on each of its places, and the size of each data file."""
    items: dict[str, Any] = {}
    paths, places, files, place_class = {}, {}, {}, internals.dcp_place_class()
    for rank, rows in enumerate(by_rank):
        for key, block, (offset, length, checksum, encoded), (path, spec) in rows:
            place = place_class(stage.data_file(rank), offset, length)
            vars(place).update({"xxh3": checksum} | ({"encoded": True} if encoded else {}))
            paths[key], files[place.relative_path] = path, offset + length
            places[metadata.MetadataIndex(key, block and block[0])] = place
            if not block:
                items[key] = metadata.BytesStorageMetadata()
                continue
            if key not in items:
                properties = metadata.TensorProperties(spec[1])
                items[key] = metadata.TensorStorageMetadata(properties, torch.Size(spec[0]), [])
            items[key].chunks.append(metadata.ChunkStorageMetadata(*map(torch.Size, block)))
    for key, item in items.items():
        if (
            hasattr(item, "chunks")
            and sum(c.sizes.numel() for c in item.chunks) != item.size.numel()
        ):
            raise EMAError(
                f"The ranks of this call do not hold each value of {key} exactly once. Make the "
                "call on all ranks of its mesh, and shard it alike wherever it is."
            )
    return pickle.dumps(metadata.Metadata(items, paths, places, version="1.0.0")), files


def write(
    ranks: Ranks, capture: Capture, path: Location, fields: Callable[[bool], dict[str, Any]]
) -> Written:
    """Collective. Store a settled `capture` at `path`.

    Rank 0 calls `fields`, with whether the values are finite, for the rest of the manifest.
    """
    doing = f"save {path}"
    stage = ranks.on_rank_zero(lambda: commit.begin(path), doing)
    folder = path.parent / stage.folder

    def finish(results: list[tuple[list[Any], list[str]]]) -> Written:
        index, files = _index(stage, [rows for rows, _ in results])
        if unseen := files.keys() - storage.children(folder).keys():
            raise EMAError(
                f"Rank 0 cannot see {min(unseen)}, which another rank wrote for {path}. Save to a "
                "file system that all ranks share, or to an object store."
            )
        not_finite = list(dict.fromkeys(key for _, keys in results for key in keys))
        record = {**fields(not not_finite), "finite": not not_finite, **capture.fields}
        storage.write(folder / stage.index_file, index)
        record |= {"files": {stage.index_file: len(index), **files}, "index": stage.index_file}
        commit.finish(stage, path, manifest.encode(record | {"index_crc32": zlib.crc32(index)}))
        return Written(sum(files.values()), not_finite)

    try:
        own = ranks.together(
            lambda: _write_pieces(capture, folder / stage.data_file(ranks.rank)), doing
        )
        results = ranks.gather(own)
        return ranks.on_rank_zero(lambda: finish(results), doing)
    except EMAError as error:  # after anything else, the next save clears up
        ranks.clear_up(error, lambda: commit.abort(stage, path))
        raise
