"""Filling tensors from stored chunks, which is how a checkpoint opens at any world size."""

import pickle
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from ..._base.messages import cause, listing
from ..._core.torch import chunking, dtensor, finiteness, layouts
from ..._core.torch.chunking import Chunk
from ..._storage import filesystem
from ...errors import EMAError, NotFinite
from .piece_reader import PieceReader, StoredPiece
from .uploader import Uploader

# How many bytes from an object store a rank keeps between checking and copying them. The rest is
# downloaded twice.
KEPT_BYTES = 4 << 30


class _LocalChunk(NamedTuple):
    """A chunk that this rank holds of a tensor which is being loaded."""

    chunk: Chunk
    values: Tensor  # a view of the tensor's memory


class Filling:
    """The reads and copies that fill tensors from a checkpoint, however the tensors are sharded.

    The stored chunks are those of the saved run's ranks. This rank reads each stored chunk that
    overlaps a chunk which it holds now, and copies the overlap. That is all that a change of world
    size takes.

    A load must not change anything until every rank knows that all of it will work. So `check`
    reads and checks every byte, and `run` reads the bytes again to copy them. From a disk, the
    second read comes from the page cache. From an object store, `check` keeps up to `KEPT_BYTES`
    for `run`.

    Args:
        reader: The checkpoint.
        into: The tensor to fill for each flat key.
        uploader: Needed for tensors on a device. The caller calls its `allocate` before `run`, and
            its `finish` afterwards.
    """

    def __init__(
        self, reader: PieceReader, into: Mapping[str, Tensor], uploader: Uploader | None = None
    ) -> None:
        self._reader = reader
        self._uploader = uploader or Uploader()
        self._is_remote = filesystem.storage_for(reader.path).is_remote
        # Each piece to read, with the local chunks that it overlaps.
        self._destinations: dict[StoredPiece, list[_LocalChunk]] = {}
        self._kept_bytes: dict[StoredPiece, memoryview] = {}
        self._find_destinations(into)

    def _find_destinations(self, into: Mapping[str, Tensor]) -> None:
        """Match each chunk that this rank holds with the stored chunks that overlap it."""
        # Tensors that were cut alike share one list of stored chunks. So the search through a list
        # is cached, by the list's id and the local chunk.
        overlapping: dict[tuple[int, Chunk], list[Chunk]] = {}
        for key, tensor in into.items():
            stored_chunks = self._reader.chunks(key)
            if not layouts.is_held(tensor):
                continue
            for chunk, values in chunking.chunks(key, tensor):
                self._uploader.expect(values)
                cache_key = (id(stored_chunks), chunk)
                if cache_key not in overlapping:
                    overlapping[cache_key] = list(filter(chunk.overlap, stored_chunks))
                for stored_chunk in overlapping[cache_key]:
                    piece = StoredPiece(key, stored_chunk)
                    self._destinations.setdefault(piece, []).append(_LocalChunk(chunk, values))

    def _overlaps(self, piece: StoredPiece, stored: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `(destination, source)` views for each overlap of a piece with a local chunk.

        `stored` has the piece's values. The two views of a pair have the same shape.
        """
        assert piece.chunk
        for local in self._destinations[piece]:
            overlap = local.chunk.overlap(piece.chunk)
            assert overlap
            yield overlap.view_in(local.values, local.chunk), overlap.view_in(stored, piece.chunk)

    def check(self, divergence_checks: Mapping[str, bool]) -> None:
        """Read every piece, and raise for anything that could stop `run`. No tensor is changed.

        `divergence_checks` has the flat keys to check for divergence, each with whether it may
        hold infinities. NaN always counts as divergence. A quantized tensor is never checked.
        """
        bytes_left_to_keep = KEPT_BYTES if self._is_remote else 0
        for piece, data in self._reader.fetch(self._destinations):
            if len(data) <= bytes_left_to_keep:
                self._kept_bytes[piece] = memoryview(bytearray(data))  # `fetch` reuses its buffer
                bytes_left_to_keep -= len(data)
            into_quantized = dtensor.is_quantized(self._destinations[piece][0].values)
            checks_divergence = piece.key in divergence_checks
            if self._reader.is_known_plain(piece) and not into_quantized and not checks_divergence:
                continue  # `fetch` has verified the checksum, and such a piece needs no more
            stored = self._reader.tensor(piece, data)
            if into_quantized or dtensor.is_quantized(stored):
                self._try_quantized_copy(piece, stored)
            elif checks_divergence:
                nonfinite = finiteness.find_nonfinite(stored)
                if finiteness.shows_divergence(nonfinite, divergence_checks[piece.key]):
                    raise NotFinite(f"{piece.key} in {self._reader.path} is not finite.")

    def _try_quantized_copy(self, piece: StoredPiece, stored: Tensor) -> None:
        """Raise if a piece cannot be copied to its destinations, where either side is quantized.

        Only a tensor subclass itself knows whether it can be cut and copied. So the copy is tried
        on a throwaway duplicate of each destination.
        """
        try:
            for destination, source in self._overlaps(piece, stored):
                throwaway = pickle.loads(pickle.dumps(destination))  # not every subclass can clone
                throwaway.copy_(source)
        except Exception as error:
            kinds = {type(stored).__name__, type(self._destinations[piece][0].values).__name__}
            raise EMAError(
                f"{piece.key} is quantized ({listing(sorted(kinds))}), and cannot be loaded in "
                f"this form or layout ({cause(error)[:200]}). Resume with the classes, world size "
                "and layout of the saved run."
            ) from error

    def run(self, was_checked: bool = True) -> None:
        """Copy the stored values into the tensors.

        A caller who has not called `check` passes `was_checked=False`. Then each piece's checksum
        is verified, and a quantized piece's copy is tried, just before the piece is copied.
        """
        # Bytes that come over a network a second time are checked a second time.
        verifies = not was_checked or self._is_remote
        unread = [piece for piece in self._destinations if piece not in self._kept_bytes]
        fetched = self._reader.fetch(unread, check=verifies)
        for piece, data in chain(self._kept_bytes.items(), fetched):
            stored = self._reader.tensor(piece, data)
            if verifies and dtensor.is_quantized(stored):
                self._try_quantized_copy(piece, stored)
            for destination, source in self._overlaps(piece, stored):
                self._uploader.copy(destination, source)
        self._kept_bytes = {}
