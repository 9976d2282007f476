"""The steps of one write: take the lock, write all files, commit, and delete old checkpoints.

The files are those of `dcp.save`. It is not called, since it has no checksums, keeps a host copy
of all that a rank writes, and asks torch for the ranks at a time when they may be gone.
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
from .._root import commit, retention
from .._root.commit import CheckpointCommit, StagingFolder
from .data_file import WrittenPiece, not_shared_error, write_data_file
from .metadata_file import build_metadata


class Written(NamedTuple):
    nbytes: int
    not_finite: list[str]


def write_checkpoint(
    ranks: Ranks,
    capture: Capture,
    path: Location,
    make_manifest: Callable[[bool], Manifest],
    keep: int | None = None,
) -> Written:
    """Collective. Store a settled `capture` at `path`, and prune its root to `keep`.

    Rank 0 calls `make_manifest` under the root's lock, with whether the values are finite.
    """
    doing = f"save {path}"
    commits: list[CheckpointCommit[Any]] = []  # on rank 0, once it has the root's lock

    def begin() -> StagingFolder:
        commits.append(commit.open_commit(path))
        return commits[0].begin()

    def finish(by_rank: list[list[WrittenPiece]]) -> Written:
        metadata_bytes, files = build_metadata(staging, by_rank, capture.tensors)
        try:
            filesystem.retry_once(
                lambda: manifest.require_sizes(folder, files, filesystem.children(folder))
            )
        except Damaged as error:
            raise not_shared_error(folder) from error
        diverged = {row.key: None for rows in by_rank for row in rows if row.has_diverged}
        record = make_manifest(not diverged)
        if capture.has_values_by_rank:
            record.format = manifest.BY_RANK_FORMAT
        record.finite = not diverged
        record.models = capture.described_models
        record.files = {staging.metadata_file: len(metadata_bytes), **files}
        record.metadata_file = staging.metadata_file
        record.metadata_crc32 = zlib.crc32(metadata_bytes)
        commits[0].lock.confirm()
        filesystem.write(folder / staging.metadata_file, metadata_bytes)
        commits[0].finish(record.to_bytes())
        if keep:
            with commit.housekeeping(f"prune {path.parent}"):
                retention.prune(commits[0], keep, record.step)
        commits[0].lock.release()
        return Written(sum(files.values()), list(diverged))

    def abort() -> None:
        for each in commits:
            each.lock.confirm()  # if another writer has taken over, that is the cause
            each.abort()
            each.lock.release()

    try:
        staging = ranks.on_rank_zero(begin, doing)
        folder = path.parent / staging.folder
        file = folder / staging.data_file(ranks.rank)
        by_rank = ranks.gather(ranks.together(lambda: write_data_file(capture, file), doing))
        return ranks.on_rank_zero(lambda: finish(by_rank), doing)
    except EMAError as error:  # after anything else, the next save clears up
        ranks.clean_up_after(error, abort)
        raise
    finally:
        for each in commits:
            each.lock.release()
