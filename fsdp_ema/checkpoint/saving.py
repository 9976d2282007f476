"""Saving: writing a DCP folder, the calls that users make, and the signal for a last save."""

import pickle
import signal
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import IO, Any, NamedTuple, cast

import torch
import xxhash
from torch import Tensor
from torch.distributed.checkpoint import metadata

from .._base import arguments, collective, internals, report, sharding, storage, tensors
from .._base.collective import Ranks
from .._base.sharding import Chunk
from .._base.storage.interface import Location
from ..errors import Damaged, EMAError, listing, warn
from . import manifest, roots, tree
from .capture import Capture, Piece, on_host
from .dcp_files import is_tiled, without_garbage_collection
from .items import items_of
from .manifest import Manifest
from .roots import Catalog, last_steps

# Writing one DCP folder with all ranks, whole or not at all.
#
# The files are those of `dcp.save`. It is not called, since it has no checksums, keeps a host copy
# of all that a rank writes, and asks torch for the ranks at a time when they may be gone.


DEVICE_BATCH_BYTES = 200 << 20
_ARCHIVE_OVERHEAD = 2048  # bytes, roughly


class Written(NamedTuple):
    nbytes: int
    not_finite: list[str]


class _Row(NamedTuple):
    """What a rank tells rank 0 of one piece that it has written."""

    key: str
    path: tree.Path
    spec: tuple[tuple[int, ...], torch.dtype] | None  # of the whole tensor
    chunk: Chunk | None
    length: int
    checksum: int
    is_encoded: bool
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
        """`torch.save` calls this for every item. The file is flushed once, at its end."""


def _on_host(values: Tensor) -> Tensor:
    """Contiguous and with memory of its own, since `torch.save` writes all of that."""
    whole = values.is_contiguous() and values.untyped_storage().nbytes() == values.nbytes
    plain = values.is_cpu and not values.is_conj() and not values.is_neg()
    if plain and values.is_contiguous() and not whole:  # such as a part of a pinned slab
        data = torch.from_numpy(tensors.as_bytes(values).numpy())
        return tensors.from_bytes(data, values.dtype, values.shape)
    return values if whole and plain else tensors.host_copy(values)


def _write_piece(capture: Capture, piece: Piece, stream: IO[bytes]) -> _Row:
    key, chunk, value = piece
    summing, has_diverged = _Summing(stream), False
    if isinstance(value, bytes):
        summing.write(value)
        is_encoded = chunk is not None
    elif is_encoded := sharding.is_encoded(value):
        torch.save(value, cast(IO[bytes], summing))
    else:
        value = _on_host(value)
        torch.save(value, cast(IO[bytes], summing))
        if key in capture.may_be_infinite:
            flaw = tensors.flaw(value)
            has_diverged = tensors.shows_divergence(flaw, capture.may_be_infinite[key])
    path, spec = capture.paths[key], capture.tensors.get(key)
    checksum = summing.checksum.intdigest()
    return _Row(key, path, spec, chunk, summing.length, checksum, is_encoded, has_diverged)


def _not_shared(path: Location) -> EMAError:
    return EMAError(
        f"Not every rank can see what the others write in {path}. Save to a file system that all "
        "ranks share, or to an object store."
    )


def _write_pieces(capture: Capture, file: Location) -> list[_Row]:
    if not capture.pieces:
        return []
    # What is no tensor comes first and together, since a load reads it first.
    pieces = sorted(capture.pieces, key=lambda piece: piece.chunk is not None)
    size = 0
    for _, _, value in pieces:
        size += len(value) if isinstance(value, bytes) else value.nbytes + _ARCHIVE_OVERHEAD
    place = storage.of(file)
    try:
        if place.has_stale_listings:  # rank 0 has only just made the folder
            storage.look_twice(lambda: place.size(file.parent))
    except FileNotFoundError:
        raise _not_shared(file.parent) from None
    with storage.create(file, size) as stream:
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
def _metadata(
    stage: roots.Stage, by_rank: list[list[_Row]], first_keys: Iterable[str]
) -> tuple[bytes, dict[str, int]]:
    """DCP's metadata, with a checksum beside each piece's place, and the size of each data file.

    The tensors have the order of `first_keys`, whichever ranks wrote them.
    """
    result = metadata.Metadata({}, {}, {}, version="1.0.0")
    place_class = internals.dcp_place_class()
    files: dict[str, int] = {}
    tensor_rows: dict[str, list[_Row]] = {key: [] for key in first_keys}
    for rank, rows in enumerate(by_rank):
        file = stage.data_file(rank)
        for row in rows:
            place = place_class(file, files.get(file, 0), row.length)
            place.xxh3 = row.checksum
            if row.is_encoded:
                place.encoded = True
            files[file] = place.offset + row.length
            result.planner_data[row.key] = row.path
            offsets = row.chunk.offsets if row.chunk else None
            result.storage_data[metadata.MetadataIndex(row.key, offsets)] = place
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
    make_manifest: Callable[[bool], manifest.Manifest],
    keep: int | None = None,
) -> Written:
    """Collective. Store a settled `capture` at `path`, and prune its root to `keep`.

    Rank 0 calls `make_manifest` under the root's lock, with whether the values are finite.
    """
    doing = f"save {path}"
    commits: list[roots.Commit[Any]] = []  # on rank 0, once it has the root's lock

    def begin() -> roots.Stage:
        commits.append(roots.open_commit(path))
        return commits[0].begin()

    def finish(by_rank: list[list[_Row]]) -> Written:
        metadata_bytes, files = _metadata(stage, by_rank, capture.tensors)
        try:
            storage.look_twice(
                lambda: manifest.require_sizes(folder, files, storage.children(folder))
            )
        except Damaged as error:
            raise _not_shared(folder) from error
        diverged = {row.key: None for rows in by_rank for row in rows if row.has_diverged}
        record = make_manifest(not diverged)
        record.finite = not diverged
        record.models = capture.described_models
        record.files = {stage.metadata_file: len(metadata_bytes), **files}
        record.metadata_file = stage.metadata_file
        record.metadata_crc32 = zlib.crc32(metadata_bytes)
        commits[0].lock.confirm()
        storage.write(folder / stage.metadata_file, metadata_bytes)
        commits[0].finish(record.to_bytes())
        if keep:
            with roots.housekeeping(f"prune {path.parent}"):
                roots.prune(commits[0], keep, record.step)
        commits[0].lock.release()
        return Written(sum(files.values()), list(diverged))

    def abort() -> None:
        for each in commits:
            each.lock.confirm()  # if another writer has taken over, that is the cause
            each.abort()
            each.lock.release()

    try:
        stage = ranks.on_rank_zero(begin, doing)
        folder = path.parent / stage.folder
        file = folder / stage.data_file(ranks.rank)
        by_rank = ranks.gather(ranks.together(lambda: _write_pieces(capture, file), doing))
        return ranks.on_rank_zero(lambda: finish(by_rank), doing)
    except EMAError as error:  # after anything else, the next save clears up
        ranks.clear_up(error, abort)
        raise
    finally:
        for each in commits:
            each.lock.release()


# `save` and `async_save`: taking the state, and storing it as a root's next checkpoint.


class _Save:
    """Making one is collective, and checks all that can be checked before a file is touched."""

    def __init__(
        self, ranks: Ranks, state: object, root: object, step: object, keep: object, tag: object
    ) -> None:
        self._began, items = time.perf_counter(), {}

        def read() -> dict[str, object]:
            items.update(items_of(state))
            return {
                "root": arguments.path("root", root),
                "step": arguments.integer("step", step),
                "keep": None if keep is None else arguments.integer("keep", keep, 1),
                "tag": arguments.words("tag", tag),
            }

        def take() -> None:
            for key, item in items.items():
                item.capture(key, self.capture)

        given_root, self._step, self._keep, self._tags = ranks.agree_on(read)
        self.path: Location = given_root / f"step-{self._step}"
        self._where, self.capture = self.path.absolute(), Capture(ranks)
        ranks.together(take, "take the state to save")
        self.capture.settle()
        self._after = last_steps.get(self._where.parent)
        last_steps[self._where.parent] = self._step

    def _manifest(self, finite: bool) -> Manifest:
        catalog = Catalog(self._where.parent, is_quick=True)
        tags = roots.inherited_tags(catalog, self._where, finite).union(self._tags)
        return Manifest(self._step, catalog.next_order, sorted(tags), after=self._after)

    def store(self, ranks: Ranks) -> None:
        """Collective."""
        try:
            written = write_checkpoint(ranks, self.capture, self._where, self._manifest, self._keep)
        finally:
            self.capture.pieces = []  # a failed future's traceback would keep the host copy
        if ranks.rank == 0:
            report.done("Saved", self.path, self._step, written.nbytes, self._began)
        if written.not_finite:
            warn(
                f"{self.path} was saved with values that are not finite, in "
                f"{listing(written.not_finite)}. Training has diverged: resume() passes over this "
                "checkpoint, and the last finite one is kept."
            )


def save(
    state: Mapping[str, Any],
    root: arguments.StrPath,
    *,
    step: int,
    keep: int | None = None,
    tag: str | Sequence[str] | None = None,
    process_group: collective.Group = None,
) -> Location:
    """Collective. Write `state` to `root/step-<step>`, whole or not at all.

    Args:
        state: Text keys, with averages, `ModelState`, `OptimizerState`, `PerRank`, other objects
            with a `state_dict()`, and plain data as the values.
        root: A folder that all ranks share, or a URL such as `s3://bucket/run`.
        step: The checkpoint's number. An existing one is replaced.
        keep: Once this checkpoint is stored, delete all but so many of those saved last. Each
            tag's newest holder, the newest finite checkpoint, and any of a higher step stay too.
        tag: One or more names for it, such as "best".
        process_group: The ranks that make the call. None is all.

    Returns:
        The checkpoint's `Path` or URL.

    Raises:
        ValueError: An argument is bad, or differs between ranks.
        EMAError: The ranks' values do not belong together, an average is applied to the model, or
            the write failed. Earlier checkpoints are untouched.
    """
    collective.wait_for_background()
    with collective.call("checkpoint.save", process_group) as ranks:
        job = _Save(ranks, state, root, step, keep, tag)
        job.store(ranks)
    return job.path


def async_save(
    state: Mapping[str, Any],
    root: arguments.StrPath,
    *,
    step: int,
    keep: int | None = None,
    tag: str | Sequence[str] | None = None,
    process_group: collective.Group = None,
) -> Future[Location]:
    """Collective. As `save`, but return once this rank's part is copied to host memory.

    The write goes on after `destroy_process_group()`, and the process waits for it at its end.

    Args:
        state: As for `save`.
        root: As for `save`.
        step: As for `save`.
        keep: As for `save`.
        tag: As for `save`.
        process_group: As for `save`.

    Returns:
        A future of the checkpoint's path. If the write fails, its `result()` raises on every rank.

    Raises:
        ValueError: As for `save`.
        EMAError: As for `save`, but for the write; or gloo cannot connect the ranks.
    """
    collective.wait_for_room()
    with collective.call("checkpoint.async_save", process_group) as ranks:
        job = _Save(ranks, state, root, step, keep, tag)
        ranks.together(job.capture.copy_to_host, "copy the state")
        return collective.run_in_background(ranks, job.store, job.path)


# Stopping all ranks at one step when any of them is told to end.


class StopSignal:
    """Catches the signals with which a scheduler announces the end of a job.

    A caught signal only sets a flag. Ask `requested()` after each step, then save and stop.

    Args:
        signals: Those to catch, from now until `close()`. Make it in the main thread.

    Raises:
        ValueError: One of `signals` cannot be caught, or this is not the main thread.
    """

    def __init__(self, signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1)) -> None:
        wanted = {signals} if isinstance(signals, int) else set(signals)
        if refused := wanted - (signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}):
            raise ValueError(f"signals has {refused}, which cannot be caught. Try signal.SIGTERM.")
        self._caught = False
        self._polls: dict[collective.Group, collective.Poll] = {}
        self._before = {number: signal.signal(number, self._catch) for number in wanted}

    def _catch(self, number: int, frame: object) -> None:
        self._caught = True

    def requested(self, *, process_group: collective.Group = None) -> bool:
        """Collective. Whether any rank has caught a signal. It waits for no device or rank.

        Each call starts an exchange and takes the result of the one before. So with several ranks,
        the answer comes one call after the signal.

        Args:
            process_group: The ranks that make the call. None is all.

        Returns:
            The same on every rank. Once True, it stays so.

        Raises:
            EMAError: Some rank did not make the call.
        """
        if process_group not in self._polls:
            self._polls[process_group] = collective.Poll("StopSignal.requested", process_group)
        return self._polls[process_group].any(self._caught)

    def close(self) -> None:
        """Give the signals their earlier handlers back."""
        while self._before:
            number, handler = self._before.popitem()
            signal.signal(number, handler or signal.SIG_DFL)
