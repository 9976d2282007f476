"""Opening a DCP folder and reading its checked bytes, on one rank and with no communication."""

import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from ..._base.locations import Location
from ..._base.messages import cause, listing
from ..._core.torch import dtensor, layouts
from ..._core.torch.chunking import Chunk
from ..._storage import filesystem, unpickler
from ..._storage.interface import Listing
from ..._storage.unpickler import UnsafeClass
from ...errors import Damaged, EMAError
from . import archives, by_rank, dcp_metadata, manifest
from .archives import ByteRange, Trust
from .contents import Contents
from .manifest import Models


class StoredPiece(NamedTuple):
    """What DCP stores in one run of bytes: a chunk of a tensor, or any other value."""

    key: str
    chunk: Chunk | None  # None if the value is no tensor


def _index(piece: StoredPiece) -> MetadataIndex:
    return MetadataIndex(piece.key, piece.chunk.offsets if piece.chunk else None)


@dataclass
class _Span:
    """Pieces that follow each other in one file, and so take one read or one request."""

    file: str
    start: int
    length: int = 0
    pieces: list[StoredPiece] = field(default_factory=list)


class PieceReader(Contents):
    """Reads the pieces of a DCP folder whose metadata is sound and whose files are all there."""

    def __init__(
        self,
        path: Location,
        trust: Trust = Trust.WEIGHTS_ONLY,
        listed: Listing | None = None,
    ) -> None:
        """`listed` is a listing of `path` that another rank has made for all."""
        self._listed = listed
        self._chunks: dict[object, list[Chunk]] = {}
        self.path, self._trust = path, trust
        try:
            metadata = filesystem.retry_once(self._open)
        except FileNotFoundError as error:
            raise self._vanished(error) from error
        super().__init__(metadata)
        self._byte_ranges: dict[MetadataIndex, ByteRange] = metadata.storage_data

    # Opening

    def _open(self) -> Metadata:
        present = self._listed or filesystem.children(self.path)
        self._listed = None  # a retry lists the folder itself
        # Another tool's checkpoint has no manifest.
        self.manifest = manifest.read(self.path, present)
        if self.manifest:
            manifest.require_sizes(self.path, self.manifest.files, present)
            metadata_files = [self.manifest.metadata_file]
        else:
            if not manifest.is_checkpoint(present):
                present = filesystem.children(self.path)  # one listing may have missed a file
                self._require_folder(present)
            metadata_files = manifest.metadata_files(present)

        parts = [filesystem.read(self.path / name) for name in metadata_files]
        checksums = [zlib.crc32(part) for part in parts]
        if self.manifest and checksums != [self.manifest.metadata_crc32]:
            raise self._damaged(metadata_files[0], "its checksum is wrong")
        # This is equal on the ranks that have opened the same save.
        self.version = (self.manifest.order if self.manifest else None, checksums)

        try:
            metadata = dcp_metadata.parse_metadata(parts, self._trust is Trust.UNTRUSTED)
            data_sizes = dcp_metadata.file_ends(metadata)
        except Exception as error:  # a pickle can raise anything
            raise self._damaged(listing(metadata_files), cause(error)) from error
        manifest.require_sizes(self.path, data_sizes, present)
        self.nbytes = sum(data_sizes.values())
        return metadata

    def _require_folder(self, present: Listing) -> None:
        if manifest.is_checkpoint(present):
            return
        storage = filesystem.storage_for(self.path)
        if not present and not storage.is_file(self.path) and not storage.is_folder(self.path):
            raise EMAError(f"{self.path} does not exist. Check the path.")
        # The usual mistake is to give the folder above the checkpoints.
        folders = [name for name, size in present.items() if size is None and name[0] != "."]
        inside = []
        for name in sorted(folders)[:20]:
            if filesystem.is_file(self.path / name / manifest.METADATA):
                inside.append(name)
        fix = f"Give one of those in it: {listing(inside)}." if inside else "Check the path."
        raise EMAError(
            f"{self.path} is not a checkpoint: that is a folder with a {manifest.METADATA} file. "
            f"{fix}"
        )

    def _vanished(self, error: FileNotFoundError) -> EMAError:
        return EMAError(
            f"A file of {self.path} went away while it was being read ({cause(error)}). If a "
            "running job has pruned this checkpoint, take a newer one."
        )

    def _damaged(self, name: str, how: str) -> Damaged:
        return Damaged(f"{self.path / name} is damaged ({how}). Use another copy or checkpoint.")

    def take_own_values(self, rank: int) -> None:
        """Put a rank's own values in place of rank 0's. Call this before reading any other."""
        start = by_rank.own_key(rank, "")
        for own in [key for key in self._items if key.startswith(start)]:
            key = own.removeprefix(start)
            self._items[key] = self._items[own]
            for piece in self.pieces(own):
                self._byte_ranges[_index(piece._replace(key=key))] = self._byte_range(piece)

    # What the manifest says

    @property
    def step(self) -> int | None:
        return self.manifest.step if self.manifest else None

    @property
    def finite(self) -> bool | None:
        """Whether the save found the weights finite. None if the checkpoint does not say."""
        return self.manifest.finite if self.manifest else None

    @property
    def models(self) -> Models:
        return self.manifest.models if self.manifest else Models()

    def require_shape(self, key: str, tensor: Tensor) -> None:
        layouts.require_known_sharding(key, tensor)
        spec = self.spec(key)
        if spec is None or spec.shape != tuple(tensor.shape):
            found = f"has shape {spec.shape}" if spec else "is not a tensor"
            raise EMAError(
                f"{key} {found} in {self.path}, but has shape {tuple(tensor.shape)} here. "
                "Load a checkpoint of the same model."
            )

    # Bytes

    def chunks(self, key: str) -> list[Chunk]:
        """Those of a tensor. Tensors that are cut alike may share one list."""
        item = self._items[key]
        assert isinstance(item, TensorStorageMetadata)
        if (cut := (id(item.chunks), item.size)) not in self._chunks:
            chunks = [Chunk(tuple(each.offsets), tuple(each.sizes)) for each in item.chunks]
            if not dcp_metadata.is_tiled(tuple(item.size), chunks):
                raise self._damaged(manifest.METADATA, f"it lists only some of the shards of {key}")
            self._chunks[cut] = chunks
        return self._chunks[cut]

    def pieces(self, key: str) -> list[StoredPiece]:
        return (
            [StoredPiece(key, c) for c in self.chunks(key)]
            if self.spec(key)
            else [StoredPiece(key, None)]
        )

    def all_pieces(self) -> list[StoredPiece]:
        return [piece for key in self._items for piece in self.pieces(key)]

    def _byte_range(self, piece: StoredPiece) -> ByteRange:
        return self._byte_ranges[_index(piece)]

    def _spans(self, pieces: Iterable[StoredPiece]) -> list[_Span]:
        """Group `pieces` into few reads. In a store, each read is a slow request."""
        longest = filesystem.storage_for(self.path).read_span_bytes
        located = [(self._byte_range(piece), piece) for piece in pieces]
        located.sort(key=lambda pair: (pair[0].relative_path, pair[0].offset))
        spans: list[_Span] = []
        for byte_range, piece in located:
            span = spans[-1] if spans else None
            if (
                span is None
                or span.file != byte_range.relative_path
                or span.start + span.length != byte_range.offset
                or span.length + byte_range.length > longest
            ):
                span = _Span(byte_range.relative_path, byte_range.offset)
                spans.append(span)
            span.pieces.append(piece)
            span.length += byte_range.length
        return spans

    def fetch(
        self, pieces: Iterable[StoredPiece], check: bool = True
    ) -> Iterator[tuple[StoredPiece, memoryview]]:
        """The bytes of each piece, in the order of the files. DCP itself never checks them.

        All spans share one buffer, so the bytes are valid only until the next piece is taken.
        """
        spans = self._spans(pieces)
        buffer = np.empty(max((span.length for span in spans), default=0), np.uint8).data
        for span in spans:
            try:
                yield from filesystem.retry_once(partial(self._read_span, span, buffer, check))
            except FileNotFoundError as error:
                raise self._vanished(error) from error

    def _read_span(
        self, span: _Span, buffer: memoryview, check: bool
    ) -> list[tuple[StoredPiece, memoryview]]:
        filesystem.read_into(buffer[: span.length], self.path / span.file, span.start)
        found = []
        for piece in span.pieces:
            byte_range = self._byte_range(piece)
            start = byte_range.offset - span.start
            data = archives.decompressed(buffer[start : start + byte_range.length], byte_range)
            if check and not archives.checksum_matches(
                data, byte_range, is_tensor=piece.chunk is not None
            ):
                raise self._damaged(span.file, f"the checksum of {piece.key} is wrong")
            found.append((piece, data))
        return found

    def tensor(self, piece: StoredPiece, data: memoryview) -> Tensor:
        """The chunk that `fetch` gave the bytes of. It may be a view of them."""
        spec = self.spec(piece.key)
        assert spec and piece.chunk
        try:
            return archives.load_tensor(
                data, self._byte_range(piece), spec.dtype, piece.chunk.sizes, self._trust
            )
        except ValueError as error:
            raise self._damaged(manifest.METADATA, f"{piece.key}: {error}") from error
        except UnsafeClass as error:
            raise self._refusal(piece.key, error) from None

    def _refusal(self, key: str, unsafe: UnsafeClass) -> EMAError:
        if self._trust is Trust.UNTRUSTED:
            fix = "The command never does. Load the checkpoint in Python, and export there."
        else:
            fix = unpickler.how_to_allow(self._refused_names(str(unsafe).split(", ")))
        return UnsafeClass(f"Reading {key} in {self.path} would run code: {unsafe}. {fix}")

    def _refused_names(self, known: list[str]) -> list[str]:
        """Add those of all other values, so that a job need not be restarted for each class."""
        names = dict.fromkeys(known)
        with suppress(Exception):  # damage elsewhere must not hide the refusal
            pieces = [each for each in self.all_pieces() if not self._is_tensor_alone(each)]
            for _, data in self.fetch(pieces):
                names |= dict.fromkeys(unpickler.refused_names(io.BytesIO(data)))
        return list(names)

    def _is_tensor_alone(self, piece: StoredPiece) -> bool:
        return piece.chunk is not None and not archives.is_encoded(self._byte_range(piece))

    def is_known_plain(self, piece: StoredPiece) -> bool:
        """Whether the metadata vouches that the piece is a plain tensor."""
        return archives.is_plain(self._byte_range(piece))

    def is_plain(self, key: str) -> bool:
        """Whether the metadata vouches that every piece of the tensor at `key` is plain."""
        return all(map(self.is_known_plain, self.pieces(key)))

    def plain_tensor(self, piece: StoredPiece, data: memoryview) -> Tensor | None:
        """None for a value that is no tensor, or whose values only its own class can tell."""
        if piece.chunk is None:
            return None
        try:
            tensor = self.tensor(piece, data)
        except EMAError:
            return None
        return None if dtensor.is_quantized(tensor) else tensor

    def each_chunk(self) -> Iterator[tuple[str, Tensor | None, int]]:
        """Every stored piece, checked: its key, its `plain_tensor`, and its length in bytes."""
        for piece, data in self.fetch(self.all_pieces()):
            yield piece.key, self.plain_tensor(piece, data), len(data)

    def verify(self) -> None:
        """Check every checksum."""
        for _ in self.fetch(self.all_pieces()):
            continue
