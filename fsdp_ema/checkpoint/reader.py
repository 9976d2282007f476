"""Reading one checkpoint: what it holds, its checked bytes, and filling tensors from them."""

import pickle
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from .._base import pickles, sharding, storage, tensors
from .._base.sharding import Chunk
from .._base.storage.interface import Location
from ..errors import Damaged, EMAError, NotFinite, cause, listing
from . import dcp_files, manifest, tree
from .dcp_files import Place, Trust

# What a checkpoint holds, as far as DCP's metadata tells. Nothing here reads a file.
#
# DCP flattens the state: `{"ema": {"shadow": {"fc.bias": t}}}` is stored under the *flat key*
# `ema.shadow.fc.bias`. A name may have dots of its own, so a flat key cannot be split again. The
# metadata therefore also has its *path*, here `("ema", "shadow", "fc.bias")`. A *prefix* is the
# flat key of a container: `ema` and `ema.shadow`, but not `ema.shadow.fc`.


class StoredSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Contents:
    def __init__(self, metadata: Metadata) -> None:
        self._items = metadata.state_dict_metadata
        self._paths = metadata.planner_data or {}

    def __contains__(self, key: str) -> bool:
        return key in self._items

    @cached_property
    def keys(self) -> dict[str, tree.Path]:
        """The path of each flat key that the user's state had."""
        paths = {}
        for key in self._items:
            if not key.startswith(tree.OUTLINES):
                paths[key] = tuple(self._paths.get(key, (key,)))
        return paths

    @cached_property
    def _keys_by_prefix(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for key, path in self.keys.items():
            for depth in range(1, len(path)):
                found.setdefault(tree.flat(path[:depth]), []).append(key)
        return found

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self._items)

    def has(self, prefix: str) -> bool:
        """Whether a value or a container, even an empty one, was saved at `prefix`."""
        return prefix in self or prefix in self._keys_by_prefix or tree.OUTLINES + prefix in self

    def under(self, prefix: str) -> dict[str, str]:
        """The flat keys inside the container at `prefix`, by what follows the prefix."""
        keys = self._keys_by_prefix.get(prefix, ())
        return {key[len(prefix) + 1 :]: key for key in keys}

    def at_or_below(self, prefix: str) -> list[str]:
        """The flat keys that are `prefix`, or start with it and a dot, whatever their paths."""
        # "/" is the character after ".", so these two bounds enclose exactly the keys below.
        first = bisect_left(self._sorted_keys, f"{prefix}.")
        end = bisect_left(self._sorted_keys, f"{prefix}/")
        below = self._sorted_keys[first:end]
        return [prefix, *below] if prefix in self else below

    def prefixes(self) -> list[str]:
        return list(self._keys_by_prefix)

    def top_keys(self) -> list[str]:
        return sorted({str(path[0]) for path in self.keys.values()})

    def children(self, prefix: str) -> dict[str | int, str]:
        """Each key or index of the container at `prefix`, with the flat key of its value."""
        found = {}
        for key in self._keys_by_prefix.get(prefix, ()):
            path = self.keys[key]
            depth = 1
            while tree.flat(path[:depth]) != prefix:
                depth += 1
            found[path[depth]] = f"{prefix}.{path[depth]}"
        return found

    def spec(self, key: str) -> StoredSpec | None:
        """A stored tensor's shape and dtype, or None for any other value."""
        item = self._items.get(key)
        if not isinstance(item, TensorStorageMetadata):
            return None
        return StoredSpec(tuple(item.size), item.properties.dtype)

    def guessed_outline(self, prefix: str) -> tree.Node:
        """The containers as far as the paths tell: dicts with text keys, and lists."""
        if prefix in self:
            return tree.LEAF, prefix, None
        nodes = {}
        for slot, key in self.children(prefix).items():
            nodes[slot] = self.guessed_outline(key)
        is_list = bool(nodes) and all(isinstance(slot, int) for slot in nodes)
        if not is_list:
            return tree.MAP, {}, list(nodes.items())
        # A gap in a list was an empty dict, of which DCP stores nothing.
        length = int(max(nodes)) + 1
        return tree.LIST, [nodes.get(index, (tree.MAP, {}, [])) for index in range(length)]


# Reading any part of a DCP folder, on one rank, with no communication.


# What a rank keeps of a store's bytes between checking and using them. The rest is read twice.
KEPT_BYTES = 4 << 30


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
        listed: storage.Listing | None = None,
    ) -> None:
        """`listed` is a listing of `path` that another rank has made for all."""
        self._listed = listed
        self._chunks: dict[object, list[Chunk]] = {}
        self.path, self._trust = path, trust
        try:
            metadata = storage.look_twice(self._open)
        except FileNotFoundError as error:
            raise self._vanished(error) from error
        super().__init__(metadata)
        self._places: dict[MetadataIndex, Place] = metadata.storage_data

    # Opening

    def _open(self) -> Metadata:
        present, self._listed = self._listed or storage.children(self.path), None  # a retry lists
        # Another tool's checkpoint has no manifest.
        self.manifest = manifest.read(self.path, present)
        if self.manifest:
            manifest.require_sizes(self.path, self.manifest.files, present)
            metadata_files = [self.manifest.metadata_file]
        else:
            if not manifest.is_checkpoint(present):
                present = storage.children(self.path)  # one listing may have missed a file
                self._require_folder(present)
            metadata_files = manifest.metadata_files(present)

        parts = [storage.read(self.path / name) for name in metadata_files]
        checksums = [zlib.crc32(part) for part in parts]
        if self.manifest and checksums != [self.manifest.metadata_crc32]:
            raise self._damaged(metadata_files[0], "its checksum is wrong")
        # This is equal on the ranks that have opened the same save.
        self.version = (self.manifest.order if self.manifest else None, checksums)

        try:
            metadata = dcp_files.parse_metadata(parts, self._trust is Trust.STRANGER)
            data_sizes = dcp_files.file_ends(metadata)
        except Exception as error:  # a pickle can raise anything
            raise self._damaged(listing(metadata_files), cause(error)) from error
        manifest.require_sizes(self.path, data_sizes, present)
        self.nbytes = sum(data_sizes.values())
        return metadata

    def _require_folder(self, present: storage.Listing) -> None:
        if manifest.is_checkpoint(present):
            return
        place = storage.of(self.path)
        if not present and not place.is_file(self.path) and not place.is_folder(self.path):
            raise EMAError(f"{self.path} does not exist. Check the path.")
        # The usual mistake is to give the folder above the checkpoints.
        folders = [name for name, size in present.items() if size is None and name[0] != "."]
        inside = []
        for name in sorted(folders)[:20]:
            if storage.is_file(self.path / name / manifest.METADATA):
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
        start = tree.own_key(rank, "")
        for own in [key for key in self._items if key.startswith(start)]:
            key = own.removeprefix(start)
            self._items[key] = self._items[own]
            for piece in self.pieces(own):
                self._places[_index(piece._replace(key=key))] = self._place(piece)

    # What the manifest says

    @property
    def step(self) -> int | None:
        return self.manifest.step if self.manifest else None

    @property
    def finite(self) -> bool | None:
        """Whether the save found the weights finite. None if the checkpoint does not say."""
        return self.manifest.finite if self.manifest else None

    @property
    def models(self) -> manifest.Models:
        return self.manifest.models if self.manifest else manifest.Models()

    def require_shape(self, key: str, tensor: Tensor) -> None:
        sharding.require_known_sharding(key, tensor)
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
            if not dcp_files.is_tiled(tuple(item.size), chunks):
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

    def _place(self, piece: StoredPiece) -> Place:
        return self._places[_index(piece)]

    def _spans(self, pieces: Iterable[StoredPiece]) -> list[_Span]:
        """Group `pieces` into few reads. In a store, each read is a slow request."""
        longest = storage.of(self.path).read_span_bytes
        placed = [(self._place(piece), piece) for piece in pieces]
        placed.sort(key=lambda pair: (pair[0].relative_path, pair[0].offset))
        spans: list[_Span] = []
        for place, piece in placed:
            span = spans[-1] if spans else None
            if (
                span is None
                or span.file != place.relative_path
                or span.start + span.length != place.offset
                or span.length + place.length > longest
            ):
                span = _Span(place.relative_path, place.offset)
                spans.append(span)
            span.pieces.append(piece)
            span.length += place.length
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
                yield from storage.look_twice(partial(self._read_span, span, buffer, check))
            except FileNotFoundError as error:
                raise self._vanished(error) from error

    def _read_span(
        self, span: _Span, buffer: memoryview, check: bool
    ) -> list[tuple[StoredPiece, memoryview]]:
        storage.read_into(buffer[: span.length], self.path / span.file, span.start)
        found = []
        for piece in span.pieces:
            place = self._place(piece)
            start = place.offset - span.start
            data = dcp_files.decompressed(buffer[start : start + place.length], place)
            if check and not dcp_files.is_sound(data, place, is_tensor=piece.chunk is not None):
                raise self._damaged(span.file, f"the checksum of {piece.key} is wrong")
            found.append((piece, data))
        return found

    def tensor(self, piece: StoredPiece, data: memoryview) -> Tensor:
        """The chunk that `fetch` gave the bytes of. It may be a view of them."""
        spec = self.spec(piece.key)
        assert spec and piece.chunk
        try:
            return dcp_files.load_tensor(
                data, self._place(piece), spec.dtype, piece.chunk.sizes, self._trust
            )
        except ValueError as error:
            raise self._damaged(manifest.METADATA, f"{piece.key}: {error}") from error
        except pickles.UnsafeClass as error:
            raise self._refusal(piece.key, error) from None

    def _refusal(self, key: str, unsafe: pickles.UnsafeClass) -> EMAError:
        fix = pickles.how_to_allow(unsafe)
        if self._trust is Trust.STRANGER:
            fix = "The command never does. Load the checkpoint in Python, and export there."
        return pickles.UnsafeClass(f"Reading {key} in {self.path} would run code: {unsafe}. {fix}")

    def is_known_plain(self, piece: StoredPiece) -> bool:
        """Whether the metadata vouches that the piece is a plain tensor."""
        return dcp_files.is_plain(self._place(piece))

    def plain_tensor(self, piece: StoredPiece, data: memoryview) -> Tensor | None:
        """None for a value that is no tensor, or whose values only its own class can tell."""
        if piece.chunk is None:
            return None
        try:
            tensor = self.tensor(piece, data)
        except EMAError:
            return None
        return None if sharding.is_encoded(tensor) else tensor

    def each_chunk(self) -> Iterator[tuple[str, Tensor | None, int]]:
        """Every stored piece, checked: its key, its `plain_tensor`, and its length in bytes."""
        for piece, data in self.fetch(self.all_pieces()):
            yield piece.key, self.plain_tensor(piece, data), len(data)

    def verify(self) -> None:
        """Check every checksum."""
        for _ in self.fetch(self.all_pieces()):
            continue


class Reader(PieceReader):
    """Reads whole values of a DCP folder, each put together from its pieces."""

    _prefetched: Mapping[str, bytes] = {}  # each call of `prefetch` replaces it

    def outline(self, prefix: str) -> tree.Node | None:
        """The containers at `prefix` as they were saved, if the checkpoint says."""
        key = tree.OUTLINES + prefix
        return self.value(key) if key in self else None

    def prefetch(self, prefix: str) -> None:
        """Read all values at `prefix` that are no tensors in one go, for `value` to hand out."""
        keys = self.at_or_below(prefix) + self.at_or_below(tree.OUTLINES + prefix)
        pieces = [StoredPiece(key, None) for key in keys if not self.spec(key)]
        self._prefetched = {piece.key: bytes(data) for piece, data in self.fetch(pieces)}

    def value(self, key: str, like: Tensor | None = None) -> Any:
        """One checked value. A tensor comes to the CPU, whole or else sharded as `like`."""
        spec = self.spec(key)
        if spec is None:
            return self._unpickle(key)
        if like is None:
            tensor = tensors.host_buffer(spec.shape, spec.dtype)
        else:
            self.require_shape(key, like)
            tensor = sharding.empty_like(like, spec.dtype, "cpu")
        Filling(self, {key: tensor}).run(check=True)
        return tensor

    def _unpickle(self, key: str) -> object:
        data = self._prefetched.get(key)
        if not data:
            _, view = next(self.fetch([StoredPiece(key, None)]))
            data = bytes(view)
        try:
            return dcp_files.load_value(memoryview(data), self._trust)
        except pickles.UnsafeClass as error:
            raise self._refusal(key, error) from None

    def subtree(self, prefix: str) -> Any:
        """Whatever was saved at `prefix`, with its tensors whole."""
        # An outline holds pickled containers, so a stranger's is not read.
        outline = None if self._trust is Trust.STRANGER else self.outline(prefix)
        return tree.build(outline or self.guessed_outline(prefix), self.value)


class _Target(NamedTuple):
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
    """

    def __init__(self, reader: PieceReader, into: Mapping[str, Tensor]) -> None:
        self._reader = reader
        self._is_remote = storage.of(reader.path).is_remote
        self._targets: dict[StoredPiece, list[_Target]] = {}
        self._kept: dict[StoredPiece, memoryview] = {}
        overlapping: dict[tuple[int, Chunk], list[Chunk]] = {}
        for key, tensor in into.items():
            stored = reader.chunks(key)
            for chunk, values in sharding.chunks(key, tensor) if sharding.is_held(tensor) else ():
                if (id(stored), chunk) not in overlapping:
                    overlapping[id(stored), chunk] = list(filter(chunk.overlap, stored))
                for each in overlapping[id(stored), chunk]:
                    self._targets.setdefault(StoredPiece(key, each), []).append(
                        _Target(chunk, values)
                    )

    def _overlaps(self, piece: StoredPiece, stored: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of one shape, as (destination, source)."""
        assert piece.chunk
        for target in self._targets[piece]:
            overlap = target.chunk.overlap(piece.chunk)
            assert overlap
            yield overlap.cut(target.values, target.chunk), overlap.cut(stored, piece.chunk)

    def check(self, must_be_finite: Mapping[str, bool]) -> None:
        """Find all that could stop `run`. `must_be_finite` says which of its keys are buffers."""
        room = KEPT_BYTES if self._is_remote else 0
        for piece, data in self._reader.fetch(self._targets):
            if len(data) <= room:
                self._kept[piece] = memoryview(bytearray(data))
                room -= len(data)
            into_encoded = sharding.is_encoded(self._targets[piece][0].values)
            checks_values = piece.key in must_be_finite
            if self._reader.is_known_plain(piece) and not into_encoded and not checks_values:
                continue  # its checksum, which `fetch` has checked, says all
            stored = self._reader.tensor(piece, data)
            if into_encoded or sharding.is_encoded(stored):
                self._rehearse(piece, stored)
            elif checks_values:
                is_buffer = must_be_finite[piece.key]
                if tensors.shows_divergence(tensors.flaw(stored), is_buffer):
                    raise NotFinite(f"{piece.key} in {self._reader.path} is not finite.")

    def _rehearse(self, piece: StoredPiece, stored: Tensor) -> None:
        """Try the copy on a throwaway. Only a subclass itself knows if it can be cut and copied."""
        try:
            for destination, source in self._overlaps(piece, stored):
                throwaway = pickle.loads(pickle.dumps(destination))  # not all can be cloned
                throwaway.copy_(source)
        except Exception as error:
            kinds = {type(stored).__name__, type(self._targets[piece][0].values).__name__}
            raise EMAError(
                f"{piece.key} is quantized ({listing(sorted(kinds))}), and cannot be loaded in "
                f"this form or layout ({cause(error)[:200]}). Resume with the classes, world size "
                "and layout of the saved run."
            ) from error

    def run(self, check: bool = False) -> None:
        # Bytes that come over a network again are checked again.
        check = check or self._is_remote
        unread = [piece for piece in self._targets if piece not in self._kept]
        for piece, data in chain(self._kept.items(), self._reader.fetch(unread, check)):
            stored = self._reader.tensor(piece, data)
            if check and sharding.is_encoded(stored):
                self._rehearse(piece, stored)
            for destination, source in self._overlaps(piece, stored):
                tensors.overwrite(destination, source)
        self._kept = {}
