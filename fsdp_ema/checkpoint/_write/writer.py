"""The steps of one write: take the lock, write all files, commit, and delete old checkpoints.

The files are those that `dcp.save` writes, but `dcp.save` is not called. It has no checksums, it
keeps a host copy of all that a rank writes, and it asks torch for the ranks during the write, when
the process group may be gone.
"""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._base.locations import Location
from ..._comm.ranks import Ranks
from ..._storage import filesystem
from ...errors import Damaged, EMAError
from .._format import manifest
from .._format.manifest import Manifest
from .._items.capture import Capture
from .._root import retention
from .._root.commit import CheckpointCommit, StagingFolder, housekeeping, open_commit
from .data_file import WrittenPiece, not_shared_error, write_data_file
from .metadata_file import build_metadata


class Written(NamedTuple):
    """The result of a write, which every rank gets."""

    nbytes: int  # the size of all data files together
    not_finite: list[str]  # the flat keys whose values show that training has diverged


def write_checkpoint(
    ranks: Ranks,
    capture: Capture,
    path: Location,
    make_manifest: Callable[[bool], Manifest],
    keep: int | None = None,
) -> Written:
    """Collective. Store a capture as the checkpoint `path`. See [Note: committing a checkpoint].

    Args:
        ranks: The ranks that make this call.
        capture: This rank's part of the state, after `Capture.settle`.
        path: The checkpoint's folder, directly inside its root.
        make_manifest: Returns the manifest, given whether the values are finite. Rank 0 calls it
            under the root's lock, and fills in the fields that describe the written files.
        keep: The number of checkpoints to prune the root to. None deletes no checkpoint.
    """
    doing = f"save {path}"
    # This is None on the other ranks, and on rank 0 until it has the root's lock.
    commit: CheckpointCommit[Any] | None = None

    def begin() -> StagingFolder:
        """Take the root's lock on rank 0, and prepare the staging folder."""
        nonlocal commit
        commit = open_commit(path)
        return commit.begin()

    def finish(by_rank: list[list[WrittenPiece]]) -> Written:
        """Commit on rank 0, prune the root, and release the lock."""
        assert commit is not None
        return _commit_and_prune(commit, staging, capture, by_rank, make_manifest, keep)

    def abort() -> None:
        """Delete the failed save's files on rank 0, and release the lock."""
        if commit is None:
            return
        commit.lock.confirm()  # if another writer has taken over, this raises the real cause
        commit.abort()
        commit.lock.release()

    try:
        staging = ranks.on_rank_zero(begin, doing)
        file = path.parent / staging.folder / staging.data_file(ranks.rank)
        pieces = ranks.together(lambda: write_data_file(capture, file), doing)
        by_rank = ranks.gather(pieces)
        return ranks.on_rank_zero(lambda: finish(by_rank), doing)
    except EMAError as error:  # after any other exception, the next save clears up
        ranks.clean_up_after(error, abort)
        raise
    finally:
        if commit is not None:
            commit.lock.release()


def _commit_and_prune(
    commit: CheckpointCommit[Any],
    staging: StagingFolder,
    capture: Capture,
    by_rank: list[list[WrittenPiece]],
    make_manifest: Callable[[bool], Manifest],
    keep: int | None,
) -> Written:
    """Add DCP's metadata and the manifest to the data files, commit, prune, and release the lock.

    Rank 0 calls this when all ranks have written their pieces, which `by_rank` describes.
    """
    folder = commit.root / staging.folder
    metadata_bytes, data_file_sizes = build_metadata(staging, by_rank, capture.tensor_specs)
    _require_data_files(folder, data_file_sizes)

    diverged_keys = _diverged_keys(by_rank)
    is_finite = not diverged_keys
    record = make_manifest(is_finite)
    if capture.has_values_by_rank:
        record.format = manifest.BY_RANK_FORMAT
    record.finite = is_finite
    record.models = capture.described_models
    record.files = {staging.metadata_file: len(metadata_bytes), **data_file_sizes}
    record.metadata_file = staging.metadata_file
    record.metadata_crc32 = zlib.crc32(metadata_bytes)

    commit.lock.confirm()
    filesystem.write(folder / staging.metadata_file, metadata_bytes)
    commit.finish(record.to_bytes())
    if keep:
        with housekeeping(f"prune {commit.root}"):
            retention.prune(commit, keep, record.step)
    commit.lock.release()
    return Written(sum(data_file_sizes.values()), diverged_keys)


def _require_data_files(folder: Location, sizes: dict[str, int]) -> None:
    """Raise unless rank 0 sees every rank's data file in `folder`, at its full size."""

    def check_listing() -> None:
        manifest.require_sizes(folder, sizes, filesystem.children(folder))

    try:
        filesystem.retry_once(check_listing)
    except Damaged as error:
        raise not_shared_error(folder) from error


def _diverged_keys(by_rank: list[list[WrittenPiece]]) -> list[str]:
    """Return the flat keys that have a diverged piece on any rank, each key once."""
    keys: dict[str, None] = {}  # an ordered set
    for pieces in by_rank:
        for piece in pieces:
            if piece.has_diverged:
                keys[piece.key] = None
    return list(keys)
