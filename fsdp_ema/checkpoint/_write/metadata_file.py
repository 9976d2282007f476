"""Building DCP's `.metadata` file from what each rank has written."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import metadata

from ..._core.torch.chunking import Chunk
from ...errors import EMAError
from .._format import torch_internals
from .._format.dcp_metadata import is_tiled, without_garbage_collection
from .._root.commit import StagingFolder
from .data_file import WrittenPiece


class BuiltMetadata(NamedTuple):
    """The contents of a `.metadata` file, and the sizes of the data files that it refers to."""

    pickled: bytes
    data_file_sizes: dict[str, int]  # in bytes, by the file's name


@without_garbage_collection()
def build_metadata(
    staging: StagingFolder, by_rank: list[list[WrittenPiece]], first_keys: Iterable[str]
) -> BuiltMetadata:
    """Return DCP's metadata for the written pieces, with a checksum for each piece.

    Args:
        staging: The staging folder, which has the name of each rank's data file.
        by_rank: Each rank's pieces, in the order of its data file.
        first_keys: The flat keys of rank 0's tensors. The metadata lists these tensors in this
            order, whichever ranks wrote them. Any other tensors follow.
    """
    result = torch_internals.empty_dcp_metadata()
    byte_range_class = torch_internals.dcp_byte_range_class()
    file_sizes: dict[str, int] = {}
    pieces_by_tensor: dict[str, list[WrittenPiece]] = {key: [] for key in first_keys}
    for rank, pieces in enumerate(by_rank):
        file = staging.data_file(rank)
        # This loop runs for each piece of each rank, so it calls no helpers.
        for piece in pieces:
            offset_in_file = file_sizes.get(file, 0)
            file_sizes[file] = offset_in_file + piece.length
            byte_range = byte_range_class(file, offset_in_file, piece.length)
            # We add two attributes to DCP's record: `xxh3`, and `encoded` for a quantized piece.
            byte_range.xxh3 = piece.checksum
            if piece.is_quantized:
                byte_range.encoded = True
            result.planner_data[piece.key] = piece.path
            chunk_offsets = piece.chunk.offsets if piece.chunk else None
            result.storage_data[metadata.MetadataIndex(piece.key, chunk_offsets)] = byte_range
            if piece.chunk:
                pieces_by_tensor.setdefault(piece.key, []).append(piece)
            else:
                result.state_dict_metadata[piece.key] = metadata.BytesStorageMetadata()
    _add_tensors(result, pieces_by_tensor)
    return BuiltMetadata(torch_internals.pickle_dcp_metadata(result), file_sizes)


def _add_tensors(
    result: metadata.Metadata, pieces_by_tensor: dict[str, list[WrittenPiece]]
) -> None:
    """Add the dtype, the shape and the chunks of each written tensor to `result`."""
    # Many tensors have the same shape and chunks. They share one list of DCP's chunk records, so
    # that the list is checked once and pickled once.
    shared_records: dict[object, list[metadata.ChunkStorageMetadata]] = {}
    for key, pieces in pieces_by_tensor.items():
        if not pieces:
            continue
        assert pieces[0].spec
        shape, dtype = pieces[0].spec
        chunks = tuple(piece.chunk for piece in pieces if piece.chunk)
        if (shape, chunks) not in shared_records:
            shared_records[shape, chunks] = _checked_chunk_records(key, shape, chunks)
        result.state_dict_metadata[key] = metadata.TensorStorageMetadata(
            metadata.TensorProperties(dtype), torch.Size(shape), shared_records[shape, chunks]
        )


def _checked_chunk_records(
    key: str, shape: tuple[int, ...], chunks: tuple[Chunk, ...]
) -> list[metadata.ChunkStorageMetadata]:
    """Return DCP's records of a tensor's chunks. Raise unless they cover each value just once."""
    if not is_tiled(shape, chunks):
        raise EMAError(
            f"The ranks of this call do not hold each value of {key} exactly once. Make "
            "the call on all ranks of its mesh, and shard it the same way on all."
        )
    return [
        metadata.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes))
        for chunk in chunks
    ]
