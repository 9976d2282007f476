"""Reading any part of a DCP folder, on one rank, with no communication."""

import pickle
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from ..._base import sharding, storage, tensors
from ..._base.sharding import Chunk
from ..._base.url import Location
from ...errors import Damaged, EMAError, NotFinite, cause, listing
from .._format import archives, dcp_metadata, manifest, tree
from .contents import Contents

# What a rank keeps of a store's bytes between checking and using them. The rest is read twice.
KEPT_BYTES = 4 << 30


class StoredPiece(NamedTuple):
    """One stored item: a chunk of a tensor, or with no chunk any other value."""

    key: str
    chunk: Chunk | None


class Reader(Contents):
    """A DCP folder whose index is sound and whose files are all there.

    Unless it is `trusted`, no value is read that would run code.
    """

    def __init__(self, path: Location, trusted: bool = True) -> None:
        self.path, self._trusted = path, trusted
        self._fetched: dict[str, bytes] = {}
        try:
            storage.look_twice(self._open)
        except FileNotFoundError as error:
            raise self._vanished(error) from error

    def _open(self) -> None:
        path = self.path
        files = storage.children(path)
        self.manifest = record = manifest.read(path, files)
        self.models = record.models if record else manifest.Models()
        self.finite = record.finite if record else None
        if not record and not manifest.is_checkpoint(files):
            files = storage.children(path)
            self._require_folder(files)
        manifest.require_sizes(path, record.files if record else {}, files)
        names = [record.metadata_file] if record else manifest.metadata_files(files)
        parts = [storage.read(path / name) for name in names]
        checksums = list(map(zlib.crc32, parts))
        if record and checksums != [record.metadata_crc32]:
            raise self._damaged(names[0], "its checksum is wrong")
        # Equal on the ranks that have opened the same save.
        self.version = record and record.order, checksums
        try:
            super().__init__(dcp_metadata.parse(parts, self._trusted))
            self._places = self._metadata.storage_data
            ends = dcp_metadata.file_ends(self._metadata)
        except Exception as error:  # a pickle can raise anything
            raise self._damaged(listing(names), cause(error)) from error
        manifest.require_sizes(path, ends, files)
        self.nbytes = sum(ends.values())

    def _require_folder(self, files: storage.Listing) -> None:
        if manifest.is_checkpoint(files):
            return
        place = storage.of(self.path)
        if not files and not place.is_file(self.path) and not place.is_folder(self.path):
            raise EMAError(f"{self.path} does not exist. Check the path.")
        folders = sorted(name for name, size in files.items() if size is None and name[0] != ".")
        inside = [
            name for name in folders[:20] if storage.is_file(self.path / name / manifest.METADATA)
        ]
        raise EMAError(
            f"{self.path} is not a checkpoint: that is a folder with a {manifest.METADATA} file. "
            + (f"Give one of those in it: {listing(inside)}." if inside else "Check the path.")
        )

    def _vanished(self, error: FileNotFoundError) -> EMAError:
        return EMAError(
            f"A file of {self.path} went away while it was being read ({cause(error)}). If a "
            "running job has pruned this checkpoint, take a newer one."
        )

    def _damaged(self, name: str, how: str) -> Damaged:
        return Damaged(f"{self.path / name} is damaged ({how}). Use another copy or checkpoint.")

    # What is there

    @property
    def step(self) -> int | None:
        return self.manifest.step if self.manifest else None

    def require_shape(self, key: str, tensor: Tensor) -> None:
        sharding.require_known_sharding(key, tensor)
        spec = self.spec(key)
        if spec is None or spec[0] != tuple(tensor.shape):
            found = f"has shape {spec[0]}" if spec else "is not a tensor"
            raise EMAError(
                f"{key} {found} in {self.path}, but has shape {tuple(tensor.shape)} here. "
                "Load a checkpoint of the same model."
            )

    def outline(self, prefix: str) -> tree.Node | None:
        """The containers at `prefix` as they were saved, if the checkpoint says."""
        return self.value(tree.OUTLINES + prefix) if tree.OUTLINES + prefix in self else None

    # Bytes

    def pieces(self, key: str) -> list[StoredPiece]:
        item = self._items[key]
        if not isinstance(item, TensorStorageMetadata):
            return [StoredPiece(key, None)]
        found = [Chunk(tuple(piece.offsets), tuple(piece.sizes)) for piece in item.chunks]
        if not dcp_metadata.is_tiled(tuple(item.size), found):
            raise self._damaged(manifest.METADATA, f"it lists only some of the shards of {key}")
        return [StoredPiece(key, chunk) for chunk in found]

    def all_pieces(self) -> list[StoredPiece]:
        return [piece for key in self._items for piece in self.pieces(key)]

    def _place(self, piece: StoredPiece) -> Any:
        return self._places[MetadataIndex(piece.key, piece.chunk and piece.chunk.offsets)]

    def fetch(
        self, pieces: Iterable[StoredPiece], check: bool = True
    ) -> Iterator[tuple[StoredPiece, memoryview]]:
        """The bytes of each piece, valid until the next is taken. DCP itself never checks them."""
        spans: list[list[tuple[Any, StoredPiece]]] = []
        limit = storage.of(self.path).read_span_bytes
        places = [(self._place(piece), piece) for piece in pieces]
        for place, piece in sorted(places, key=lambda p: (p[0].relative_path, p[0].offset)):
            first, last = (spans[-1][0][0], spans[-1][-1][0]) if spans else (place, place)
            follows = (last.relative_path, last.offset + last.length) == (
                place.relative_path,
                place.offset,
            )
            if not (follows and place.offset + place.length - first.offset <= limit):
                spans.append([])
            spans[-1].append((place, piece))
        sizes = [sum(place.length for place, _ in span) for span in spans]
        buffer = np.empty(max(sizes, default=0), np.uint8).data
        for span, size in zip(spans, sizes, strict=True):
            try:
                yield from storage.look_twice(partial(self._read_span, span, buffer[:size], check))
            except FileNotFoundError as error:
                raise self._vanished(error) from error

    def _read_span(
        self, span: list[tuple[Any, StoredPiece]], buffer: memoryview, check: bool
    ) -> list[tuple[StoredPiece, memoryview]]:
        file, start = span[0][0].relative_path, span[0][0].offset
        storage.read_into(buffer, self.path / file, start)
        found = []
        for place, piece in span:
            data = archives.decompressed(buffer[place.offset - start :][: place.length], place)
            if check and not archives.is_sound(data, place, piece.chunk is not None):
                raise self._damaged(file, f"the checksum of {piece.key} is wrong")
            found.append((piece, data))
        return found

    def tensor(self, piece: StoredPiece, data: memoryview) -> Tensor:
        assert piece.chunk
        dtype = self._items[piece.key].properties.dtype  # type: ignore[union-attr]
        try:
            return archives.tensor(data, self._place(piece), dtype, piece.chunk.sizes)
        except ValueError as error:
            raise self._damaged(manifest.METADATA, f"{piece.key}: {error}") from error
        except pickle.UnpicklingError:
            raise EMAError(
                f"{piece.key} in {self.path} is a tensor of a class that is not known here. Load "
                "the checkpoint in a program that has imported that class, and export there."
            ) from None

    def is_unusual(self, piece: StoredPiece) -> bool:
        """Whether a piece may hold anything but a plain tensor."""
        return not archives.is_plain(self._place(piece))

    def plain_tensor(self, piece: StoredPiece, data: memoryview) -> Tensor | None:
        """None for what is no tensor, or one whose values only its own class can tell."""
        with suppress(EMAError):
            if piece.chunk and not sharding.is_encoded(found := self.tensor(piece, data)):
                return found
        return None

    def verify(self) -> None:
        """Check every checksum."""
        for _ in self.fetch(self.all_pieces()):
            continue

    # Values

    def prefetch(self, prefix: str) -> None:
        """Read what is no tensor at `prefix` in one go, for `value` to hand out."""
        inside = [prefix, tree.OUTLINES + prefix]
        for start in (f"{prefix}.", f"{tree.OUTLINES}{prefix}."):
            # In sorted order, the keys that start so come before any with "/" for the last dot.
            first = bisect_left(self._sorted_keys, start)
            inside += self._sorted_keys[first : bisect_left(self._sorted_keys, start[:-1] + "/")]
        pieces = [StoredPiece(key, None) for key in inside if key in self and not self.spec(key)]
        self._fetched = {piece.key: bytes(data) for piece, data in self.fetch(pieces)}

    def value(self, key: str, like: Tensor | None = None, trusted: bool = False) -> Any:
        """One checked value. A tensor comes to the host, whole or else sharded as `like`."""
        if spec := self.spec(key):
            if like is None:
                into = tensors.host_buffer(*spec)
            else:
                self.require_shape(key, like)
                into = sharding.empty_like(like, spec[1], "cpu")
            Filling(self, {key: into}).run(check=True)
            return into
        data = self._fetched.get(key) or bytes(next(self.fetch([StoredPiece(key, None)]))[1])
        try:
            return archives.load(memoryview(data), trusted or self._trusted)
        except pickle.UnpicklingError:
            if trusted or self._trusted:
                raise
            raise EMAError(
                f"Reading {key} in {self.path} would run code, which the command never does. Load "
                "the checkpoint in Python, if you trust it."
            ) from None

    def subtree(self, prefix: str, trusted: bool = False) -> Any:
        """Whatever was saved at `prefix`, with its tensors whole."""
        outline = self.outline(prefix) if self._trusted else None
        return tree.build(
            outline or self.guessed_outline(prefix), lambda key: self.value(key, trusted=trusted)
        )


class Filling:
    """Reads stored tensors into others, whole or sharded in any way."""

    def __init__(self, reader: Reader, into: Mapping[str, Tensor]) -> None:
        self._reader = reader
        self._targets: dict[StoredPiece, list[tuple[Chunk, Tensor]]] = {}
        self._kept: dict[StoredPiece, memoryview] = {}
        for key, tensor in into.items():
            own = sharding.chunks(key, tensor) if sharding.is_held(tensor) else []
            for piece in reader.pieces(key):
                if found := [each for each in own if piece.chunk and piece.chunk.overlap(each[0])]:
                    self._targets[piece] = found

    def _pairs(self, piece: StoredPiece, stored: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        assert piece.chunk
        for chunk, values in self._targets[piece]:
            both = chunk.overlap(piece.chunk)
            assert both
            yield both.cut(values, chunk), both.cut(stored, piece.chunk)

    def check(self, must_be_finite: Mapping[str, bool]) -> None:
        """Find all that could stop `run`. `must_be_finite` says which of its keys are buffers."""
        reader = self._reader
        room = KEPT_BYTES if storage.of(reader.path).is_remote else 0
        for piece, data in reader.fetch(self._targets):
            if len(data) <= room:
                self._kept[piece], room = memoryview(bytearray(data)), room - len(data)
            encoded = sharding.is_encoded(self._targets[piece][0][1])
            if not (encoded or piece.key in must_be_finite or reader.is_unusual(piece)):
                continue
            stored = reader.tensor(piece, data)
            if encoded or sharding.is_encoded(stored):
                self._rehearse(piece, stored)
            elif piece.key in must_be_finite and tensors.shows_divergence(
                tensors.flaw(stored), must_be_finite[piece.key]
            ):
                raise NotFinite(f"{piece.key} in {reader.path} is not finite.")

    def _rehearse(self, piece: StoredPiece, stored: Tensor) -> None:
        """Only a subclass itself knows how it can be cut and copied."""
        try:
            for into, values in self._pairs(piece, stored):
                pickle.loads(pickle.dumps(into)).copy_(values)  # not all can be cloned
        except Exception as error:
            kinds = {type(stored).__name__, type(self._targets[piece][0][1]).__name__}
            raise EMAError(
                f"{piece.key} is quantized ({listing(sorted(kinds))}), and cannot be loaded in "
                f"this form or layout ({cause(error)[:200]}). Resume with the classes, world size "
                "and layout of the saved run."
            ) from error

    def run(self, check: bool = False) -> None:
        # What comes over a network again is checked again.
        check = check or storage.of(self._reader.path).is_remote
        rest = self._reader.fetch((c for c in self._targets if c not in self._kept), check)
        for piece, data in chain(self._kept.items(), rest):
            stored = self._reader.tensor(piece, data)
            if check and sharding.is_encoded(stored):
                self._rehearse(piece, stored)
            for into, values in self._pairs(piece, stored):
                tensors.overwrite(into, values)
        self._kept = {}
