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

_MAX_SUBFOLDERS_TO_SEARCH = 20  # for checkpoints to suggest, if a path is no checkpoint itself


class StoredPiece(NamedTuple):
    """The name of one piece: a chunk of the tensor at a flat key, or any other value at one."""

    key: str
    chunk: Chunk | None  # None if the value is no tensor


def _dcp_index(piece: StoredPiece) -> MetadataIndex:
    """Return the key under which DCP's metadata has the piece's byte range."""
    offsets = piece.chunk.offsets if piece.chunk else None
    return MetadataIndex(piece.key, offsets)


@dataclass
class _Span:
    """Pieces that follow each other in one file, and so take one read or one request."""

    file: str
    start: int
    length: int = 0
    pieces: list[StoredPiece] = field(default_factory=list)

    def can_append(self, byte_range: ByteRange, max_length: int) -> bool:
        """Return whether `byte_range` directly follows this span, and fits within `max_length`."""
        return (
            self.file == byte_range.relative_path
            and self.start + self.length == byte_range.offset
            and self.length + byte_range.length <= max_length
        )


class PieceReader(Contents):
    """Reads the pieces of one DCP folder.

    Making a reader checks that the manifest and the metadata are sound, and that every data file is
    there and long enough. A piece's bytes are checked when they are read.

    Args:
        path: The folder.
        trust: How far the folder's pickles are trusted.
        listed: A listing of `path` that one rank has made for all, or None to list the folder here.

    Attributes:
        manifest: The folder's manifest. None for another tool's checkpoint.
        version: A value that is equal on all ranks that have opened the same save.
        nbytes: The total size of the data files.
    """

    def __init__(
        self,
        path: Location,
        trust: Trust = Trust.WEIGHTS_ONLY,
        listed: Listing | None = None,
    ) -> None:
        self.path = path
        self._trust = trust
        self._given_listing = listed
        self._checked_chunks: dict[object, list[Chunk]] = {}  # the cache of `chunks`
        try:
            metadata = filesystem.retry_once(self._open)
        except FileNotFoundError as error:
            raise self._vanished_error(error) from error
        super().__init__(metadata)
        self._byte_ranges: dict[MetadataIndex, ByteRange] = metadata.storage_data

    # Opening

    def _open(self) -> Metadata:
        """Check the folder, set `manifest`, `version` and `nbytes`, and return DCP's metadata."""
        present = self._given_listing or filesystem.children(self.path)
        self._given_listing = None  # a retry lists the folder itself
        self.manifest = manifest.read(self.path, present)
        if self.manifest:
            manifest.require_sizes(self.path, self.manifest.files, present)
            metadata_files = [self.manifest.metadata_file]
        else:  # another tool's checkpoint, or no checkpoint
            if not manifest.is_checkpoint(present):
                present = filesystem.children(self.path)  # one listing may have missed a file
                self._require_checkpoint(present)
            metadata_files = manifest.metadata_files(present)

        parts = [filesystem.read(self.path / name) for name in metadata_files]
        checksums = [zlib.crc32(part) for part in parts]
        if self.manifest and checksums != [self.manifest.metadata_crc32]:
            raise self._damaged_error(metadata_files[0], "its checksum is wrong")
        order = self.manifest.order if self.manifest else None
        self.version = (order, checksums)

        try:
            metadata = dcp_metadata.parse_metadata(parts, self._trust is Trust.UNTRUSTED)
            data_sizes = dcp_metadata.required_file_sizes(metadata)
        except Exception as error:  # a pickle can raise anything
            raise self._damaged_error(listing(metadata_files), cause(error)) from error
        manifest.require_sizes(self.path, data_sizes, present)
        self.nbytes = sum(data_sizes.values())
        return metadata

    def _require_checkpoint(self, present: Listing) -> None:
        """Raise, with advice, unless the folder's listing `present` is that of a checkpoint."""
        if manifest.is_checkpoint(present):
            return
        storage = filesystem.storage_for(self.path)
        if not present and not storage.is_file(self.path) and not storage.is_folder(self.path):
            raise EMAError(f"{self.path} does not exist. Check the path.")
        # The usual mistake is to give the folder above the checkpoints, so look one level down. In
        # a listing, a folder has the size None.
        subfolders = [name for name, size in present.items() if size is None and name[0] != "."]
        checkpoints = []
        for name in sorted(subfolders)[:_MAX_SUBFOLDERS_TO_SEARCH]:
            if filesystem.is_file(self.path / name / manifest.METADATA):
                checkpoints.append(name)
        fix = "Check the path."
        if checkpoints:
            fix = f"Give one of those in it: {listing(checkpoints)}."
        raise EMAError(
            f"{self.path} is not a checkpoint: that is a folder with a {manifest.METADATA} file. "
            f"{fix}"
        )

    def _vanished_error(self, error: FileNotFoundError) -> EMAError:
        """Return the error for a file that was deleted while the checkpoint was being read."""
        return EMAError(
            f"A file of {self.path} went away while it was being read ({cause(error)}). If a "
            "running job has pruned this checkpoint, take a newer one."
        )

    def _damaged_error(self, name: str, how: str) -> Damaged:
        return Damaged(f"{self.path / name} is damaged ({how}). Use another copy or checkpoint.")

    def use_values_of_rank(self, rank: int) -> None:
        """Make each flat key whose value differed by rank lead to the value that `rank` stored.

        Call this before reading any value but the `ByRank` record. See
        [Note: values that differ by rank].
        """
        rank_prefix = by_rank.key_for_rank(rank, "")
        rank_keys = [key for key in self._metadata_by_key if key.startswith(rank_prefix)]
        for rank_key in rank_keys:
            usual_key = rank_key.removeprefix(rank_prefix)
            self._metadata_by_key[usual_key] = self._metadata_by_key[rank_key]
            for piece in self.pieces(rank_key):
                usual_piece = piece._replace(key=usual_key)
                self._byte_ranges[_dcp_index(usual_piece)] = self._byte_range(piece)

    # What the manifest and the metadata say

    @property
    def step(self) -> int | None:
        """The step of the save. None for another tool's checkpoint."""
        return self.manifest.step if self.manifest else None

    @property
    def finite(self) -> bool | None:
        """True if the save found the weights finite. None if the checkpoint does not say."""
        return self.manifest.finite if self.manifest else None

    @property
    def models(self) -> Models:
        """The manifest's record of the models. It is empty for another tool's checkpoint."""
        return self.manifest.models if self.manifest else Models()

    def require_shape(self, key: str, tensor: Tensor) -> None:
        """Raise unless a tensor with the shape of `tensor` is stored at `key`."""
        layouts.require_known_sharding(key, tensor)
        spec = self.spec(key)
        if spec is None or spec.shape != tuple(tensor.shape):
            found = f"has shape {spec.shape}" if spec else "is not a tensor"
            raise EMAError(
                f"{key} {found} in {self.path}, but has shape {tuple(tensor.shape)} here. "
                "Load a checkpoint of the same model."
            )

    def chunks(self, key: str) -> list[Chunk]:
        """Return the stored chunks of the tensor at `key`, after checking that they cover it.

        Tensors that were cut alike may share one list, which is then checked only once.
        """
        stored = self._metadata_by_key[key]
        assert isinstance(stored, TensorStorageMetadata)
        cache_key = (id(stored.chunks), stored.size)
        if cache_key not in self._checked_chunks:
            chunks = [Chunk(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in stored.chunks]
            if not dcp_metadata.is_tiled(tuple(stored.size), chunks):
                raise self._damaged_error(
                    manifest.METADATA, f"it lists only some of the shards of {key}"
                )
            self._checked_chunks[cache_key] = chunks
        return self._checked_chunks[cache_key]

    def pieces(self, key: str) -> list[StoredPiece]:
        """Return the pieces of the value at `key`: one for each chunk of a tensor, or else one."""
        if self.spec(key):
            return [StoredPiece(key, chunk) for chunk in self.chunks(key)]
        return [StoredPiece(key, None)]

    def all_pieces(self) -> list[StoredPiece]:
        pieces = []
        for key in self._metadata_by_key:
            pieces += self.pieces(key)
        return pieces

    def _byte_range(self, piece: StoredPiece) -> ByteRange:
        return self._byte_ranges[_dcp_index(piece)]

    def is_known_plain(self, piece: StoredPiece) -> bool:
        """Return whether the metadata shows that the piece is a plain tensor, not a subclass."""
        return archives.is_known_plain(self._byte_range(piece))

    def all_pieces_known_plain(self, key: str) -> bool:
        """Return whether `is_known_plain` holds for every piece of the tensor at `key`."""
        return all(self.is_known_plain(piece) for piece in self.pieces(key))

    # Reading bytes

    def _spans(self, pieces: Iterable[StoredPiece]) -> list[_Span]:
        """Group `pieces` into few reads. In an object store, each read is a slow request."""
        max_length = filesystem.storage_for(self.path).read_span_bytes
        located = [(self._byte_range(piece), piece) for piece in pieces]
        located.sort(key=lambda pair: (pair[0].relative_path, pair[0].offset))
        spans: list[_Span] = []
        for byte_range, piece in located:
            if not spans or not spans[-1].can_append(byte_range, max_length):
                spans.append(_Span(byte_range.relative_path, byte_range.offset))
            spans[-1].pieces.append(piece)
            spans[-1].length += byte_range.length
        return spans

    def fetch(
        self, pieces: Iterable[StoredPiece], check: bool = True
    ) -> Iterator[tuple[StoredPiece, memoryview]]:
        """Yield each piece with its bytes, in the order that the pieces have in the files.

        With `check`, each piece's checksum is verified, which DCP itself never does. All reads
        share one buffer, so a piece's bytes are valid only until the next piece is taken.
        """
        spans = self._spans(pieces)
        buffer_size = max((span.length for span in spans), default=0)
        buffer = np.empty(buffer_size, np.uint8).data
        for span in spans:
            try:
                yield from filesystem.retry_once(partial(self._read_span, span, buffer, check))
            except FileNotFoundError as error:
                raise self._vanished_error(error) from error

    def _read_span(
        self, span: _Span, buffer: memoryview, check: bool
    ) -> list[tuple[StoredPiece, memoryview]]:
        """Read `span` into `buffer`, and return each of its pieces with the piece's bytes."""
        filesystem.read_into(buffer[: span.length], self.path / span.file, span.start)
        pieces_with_bytes = []
        for piece in span.pieces:
            byte_range = self._byte_range(piece)
            start = byte_range.offset - span.start
            data = archives.decompressed(buffer[start : start + byte_range.length], byte_range)
            is_tensor = piece.chunk is not None
            if check and not archives.checksum_matches(data, byte_range, is_tensor):
                raise self._damaged_error(span.file, f"the checksum of {piece.key} is wrong")
            pieces_with_bytes.append((piece, data))
        return pieces_with_bytes

    def verify(self) -> None:
        """Read every piece, and raise `Damaged` if a checksum is wrong."""
        for _ in self.fetch(self.all_pieces()):
            continue

    # Turning bytes into tensors

    def tensor(self, piece: StoredPiece, data: memoryview) -> Tensor:
        """Return the values of a chunk, from the bytes that `fetch` gave. They may be a view."""
        spec = self.spec(piece.key)
        assert spec and piece.chunk
        try:
            return archives.load_tensor(
                data, self._byte_range(piece), spec.dtype, piece.chunk.sizes, self._trust
            )
        except ValueError as error:
            raise self._damaged_error(manifest.METADATA, f"{piece.key}: {error}") from error
        except UnsafeClass as error:
            raise self._unsafe_class_error(piece.key, error) from None

    def plain_tensor(self, piece: StoredPiece, data: memoryview) -> Tensor | None:
        """Return the values of a chunk, or None if the piece cannot be read as a plain tensor.

        That is so for a value that is no tensor, for a tensor that fails to load, and for a
        quantized tensor, whose values only its own class can tell.
        """
        if piece.chunk is None:
            return None
        try:
            tensor = self.tensor(piece, data)
        except EMAError:
            return None
        return None if dtensor.is_quantized(tensor) else tensor

    def each_piece(self) -> Iterator[tuple[str, Tensor | None, int]]:
        """Check every stored piece, and yield its key, `plain_tensor` and length in bytes."""
        for piece, data in self.fetch(self.all_pieces()):
            yield piece.key, self.plain_tensor(piece, data), len(data)

    def _unsafe_class_error(self, key: str, unsafe: UnsafeClass) -> EMAError:
        """Return the error, with advice, for a value that needs classes which are not allowed.

        `unsafe` is the error that `unpickler.load` raised for the value at `key`.
        """
        if self._trust is Trust.UNTRUSTED:
            fix = "The command never does. Load the checkpoint in Python, and export there."
        else:
            # `unpickler.load` reports the refused names only as its message, joined by ", ".
            names_in_this_value = str(unsafe).split(", ")
            fix = unpickler.how_to_allow(self._all_refused_names(names_in_this_value))
        return UnsafeClass(f"Reading {key} in {self.path} would run code: {unsafe}. {fix}")

    def _all_refused_names(self, first_names: list[str]) -> list[str]:
        """Return `first_names`, and then the other names in the checkpoint that are not allowed.

        With the whole list, the user need not restart a job once for each class.
        """
        names = dict.fromkeys(first_names)  # an ordered set
        with suppress(Exception):  # damage elsewhere must not hide the refusal
            pieces = [piece for piece in self.all_pieces() if self._may_name_classes(piece)]
            for _, data in self.fetch(pieces):
                names |= dict.fromkeys(unpickler.refused_names(io.BytesIO(data)))
        return list(names)

    def _may_name_classes(self, piece: StoredPiece) -> bool:
        """Return whether the piece is no tensor, or is marked as a tensor subclass."""
        return piece.chunk is None or archives.is_tensor_subclass(self._byte_range(piece))
