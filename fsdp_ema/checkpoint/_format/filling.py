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

# What a rank keeps of a store's bytes between checking and using them. The rest is read twice.
KEPT_BYTES = 4 << 30


class _HeldChunk(NamedTuple):
    """A chunk that this rank holds of a tensor which is being loaded."""

    chunk: Chunk
    values: Tensor


class Filling:
    """Reads stored tensors into others, whole or sharded in any way.

    The stored chunks are those of the saved run's ranks. This rank reads each one that overlaps a
    chunk of its own, and copies the overlap. That is all that a change of world size takes.

    A load must not change anything until every rank knows that all of it will work. So `check`
    reads and checks every byte, and `run` reads them again to copy them. From a disk, the second
    read comes from the page cache. From a store, `check` keeps up to `KEPT_BYTES` for `run`.

    Tensors on a device need an `uploader`, which the caller allocates before `run` and finishes
    after it.
    """

    def __init__(
        self, reader: PieceReader, into: Mapping[str, Tensor], uploader: Uploader | None = None
    ) -> None:
        self._reader, self._uploader = reader, uploader or Uploader()
        self._is_remote = filesystem.storage_for(reader.path).is_remote
        self._held_chunks: dict[StoredPiece, list[_HeldChunk]] = {}
        self._kept: dict[StoredPiece, memoryview] = {}
        overlapping: dict[tuple[int, Chunk], list[Chunk]] = {}
        for key, tensor in into.items():
            stored = reader.chunks(key)
            for chunk, values in chunking.chunks(key, tensor) if layouts.is_held(tensor) else ():
                self._uploader.expect(values)
                if (id(stored), chunk) not in overlapping:
                    overlapping[id(stored), chunk] = list(filter(chunk.overlap, stored))
                for each in overlapping[id(stored), chunk]:
                    self._held_chunks.setdefault(StoredPiece(key, each), []).append(
                        _HeldChunk(chunk, values)
                    )

    def _overlaps(self, piece: StoredPiece, stored: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of one shape, as (destination, source)."""
        assert piece.chunk
        for held in self._held_chunks[piece]:
            overlap = held.chunk.overlap(piece.chunk)
            assert overlap
            yield overlap.cut(held.values, held.chunk), overlap.cut(stored, piece.chunk)

    def check(self, must_be_finite: Mapping[str, bool]) -> None:
        """Find all that could stop `run`. `must_be_finite` says which of its keys are buffers."""
        room = KEPT_BYTES if self._is_remote else 0
        for piece, data in self._reader.fetch(self._held_chunks):
            if len(data) <= room:
                self._kept[piece] = memoryview(bytearray(data))
                room -= len(data)
            into_quantized = dtensor.is_quantized(self._held_chunks[piece][0].values)
            checks_values = piece.key in must_be_finite
            if self._reader.is_known_plain(piece) and not into_quantized and not checks_values:
                continue  # its checksum, which `fetch` has checked, says all
            stored = self._reader.tensor(piece, data)
            if into_quantized or dtensor.is_quantized(stored):
                self._rehearse(piece, stored)
            elif checks_values:
                is_buffer = must_be_finite[piece.key]
                if finiteness.shows_divergence(finiteness.find_nonfinite(stored), is_buffer):
                    raise NotFinite(f"{piece.key} in {self._reader.path} is not finite.")

    def _rehearse(self, piece: StoredPiece, stored: Tensor) -> None:
        """Try the copy on a throwaway. Only a subclass itself knows if it can be cut and copied."""
        try:
            for destination, source in self._overlaps(piece, stored):
                throwaway = pickle.loads(pickle.dumps(destination))  # not all can be cloned
                throwaway.copy_(source)
        except Exception as error:
            kinds = {type(stored).__name__, type(self._held_chunks[piece][0].values).__name__}
            raise EMAError(
                f"{piece.key} is quantized ({listing(sorted(kinds))}), and cannot be loaded in "
                f"this form or layout ({cause(error)[:200]}). Resume with the classes, world size "
                "and layout of the saved run."
            ) from error

    def run(self, check: bool = False) -> None:
        # Bytes that come over a network again are checked again.
        check = check or self._is_remote
        unread = [piece for piece in self._held_chunks if piece not in self._kept]
        for piece, data in chain(self._kept.items(), self._reader.fetch(unread, check)):
            stored = self._reader.tensor(piece, data)
            if check and dtensor.is_quantized(stored):
                self._rehearse(piece, stored)
            for destination, source in self._overlaps(piece, stored):
                self._uploader.copy(destination, source)
        self._kept = {}
