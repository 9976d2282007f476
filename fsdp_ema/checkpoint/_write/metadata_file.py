"""Building DCP's `.metadata` file from what each rank has written."""

import pickle
from collections.abc import Iterable

import torch
from torch.distributed.checkpoint import metadata

from ...errors import EMAError
from .._format import torch_internals
from .._format.dcp_metadata import is_tiled, without_garbage_collection
from .._root.commit import StagingFolder
from .data_file import WrittenPiece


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
