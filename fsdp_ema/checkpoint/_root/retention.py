"""`keep=` and tags: deleting old checkpoints, and passing on the tags of a replaced checkpoint.

A checkpoint is *expired* if it is older than the newest `keep` checkpoints. An expired checkpoint
is *spared* if a tag or a resume still needs it. Neither pruning nor replacing ever gives up the
last checkpoint that the run can go on from.
"""

from collections.abc import Callable
from typing import Any

from ..._base.locations import Location
from ..._storage import filesystem
from ...errors import EMAError
from .._format import manifest
from .._format.reader import Reader
from .catalog import Catalog, SavedCheckpoint
from .commit import CheckpointCommit, housekeeping

# Checking a checkpoint for lost files costs a listing, so only this many of the newest are checked
# when counting towards `keep`.
_NUM_CHECKED = 10


def _is_complete(checkpoint: SavedCheckpoint) -> bool:
    """Return whether a checkpoint has a sound manifest, and all its files at their full size."""
    try:
        return checkpoint.find_damage() is None
    except OSError:
        return False


def _is_resumable(checkpoint: SavedCheckpoint) -> bool:
    """Return whether a checkpoint is known to be finite, and passes `Reader.verify`.

    This reads the whole checkpoint, but only a run that is in trouble ever gets here.
    """
    if not checkpoint.finite:
        return False
    try:
        Reader(checkpoint.path).verify()
    except (EMAError, OSError):
        return False
    return True


def _find_expired(newest_first: list[SavedCheckpoint], keep: int) -> list[SavedCheckpoint]:
    """Return the checkpoints after the newest `keep`. A damaged one does not count as kept."""
    num_kept = 0
    for position, checkpoint in enumerate(newest_first):
        if num_kept == keep:
            return newest_first[position:]
        # The first checkpoint needs no check, because it was written just now.
        needs_check = 0 < position < _NUM_CHECKED
        if not needs_check or _is_complete(checkpoint):
            num_kept += 1
    return []


def _up_to_first_good(
    newest_first: list[SavedCheckpoint], is_good: Callable[[SavedCheckpoint], bool]
) -> list[SavedCheckpoint]:
    """Return the checkpoints up to and including the first good one, or all if none is good."""
    # The oldest checkpoint would be returned whether it is good or not, so it is never tested.
    for position, checkpoint in enumerate(newest_first[:-1]):
        if is_good(checkpoint):
            return newest_first[: position + 1]
    return newest_first


def _needed_for_tags(
    newest_first: list[SavedCheckpoint], expired: list[SavedCheckpoint]
) -> list[SavedCheckpoint]:
    """Return the checkpoints to spare so that each tag of an expired checkpoint keeps a holder.

    These are the tag's newest holder, and its older holders for as long as the newer holders have
    lost a file.
    """
    tags_at_risk: set[str] = set()
    for checkpoint in expired:
        tags_at_risk.update(checkpoint.tags)
    needed = []
    for tag in tags_at_risk:
        holders = [checkpoint for checkpoint in newest_first if tag in checkpoint.tags]
        needed += _up_to_first_good(holders, _is_complete)
    return needed


def _needed_to_resume(
    newest_first: list[SavedCheckpoint], expired: list[SavedCheckpoint]
) -> list[SavedCheckpoint]:
    """Return the checkpoints to spare so that a run that has diverged can go back.

    Such a run goes on saving values that are not finite, and those saves must not push out its
    last good checkpoint.
    """
    if newest_first[0].finite:
        return []
    # A checkpoint of format 1 does not say whether it is finite. It is spared, but the search for
    # a resumable checkpoint goes on past it.
    may_be_finite = [checkpoint for checkpoint in newest_first if checkpoint.finite is not False]
    if not any(checkpoint in expired for checkpoint in may_be_finite):
        return []
    return _up_to_first_good(may_be_finite, _is_resumable)


def _is_safe_to_delete(checkpoint: SavedCheckpoint) -> bool:
    """Return whether a checkpoint is no link, and its whole manifest agrees with the catalog.

    The catalog may have read only the manifest's head, or the root's summary.
    """
    if filesystem.storage_for(checkpoint.path).is_link(checkpoint.path):
        return False
    try:
        record = manifest.read(checkpoint.path)
    except EMAError:
        return False
    if record is None:
        return False
    return SavedCheckpoint.from_manifest(checkpoint.path, record) == checkpoint


def _prunable(catalog: Catalog, step: int) -> list[SavedCheckpoint]:
    """Return the checkpoints that `keep` applies to after the save of `step`, newest first.

    A fault of the storage can make `resume` miss the newest checkpoint, and go on from an older
    one. The missed checkpoint is then the run's best progress. So `keep` does not apply to a
    checkpoint with a higher step than `step`, unless that checkpoint is known not to be finite.
    """
    ahead_of_run = set()
    for checkpoint in catalog.saved:
        if checkpoint.step > step and checkpoint.finite is not False:
            ahead_of_run.add(checkpoint.path.name)
    newest_first = reversed(catalog.saved)
    return [checkpoint for checkpoint in newest_first if checkpoint.path.name not in ahead_of_run]


def prune(commit: CheckpointCommit[Any], keep: int, step: int) -> None:
    """Delete all but the newest `keep` checkpoints, after `commit` has saved `step`.

    Each tag's newest holder is spared, and so is the newest finite checkpoint. The commit must
    still hold the root's lock.
    """
    catalog = Catalog(commit.root, is_quick=True)
    catalog.warn_of_passed_over(f"Keeping {keep} checkpoints")
    newest_first = _prunable(catalog, step)
    if len(newest_first) <= keep:
        return
    expired = _find_expired(newest_first, keep)
    spared = _needed_for_tags(newest_first, expired) + _needed_to_resume(newest_first, expired)
    for checkpoint in reversed(expired):  # oldest first
        if checkpoint in spared or checkpoint.path == commit.path:
            continue
        with housekeeping(f"delete the old checkpoint {checkpoint.path}"):
            if _is_safe_to_delete(checkpoint):
                commit.delete(checkpoint.path)


def inherited_tags(catalog: Catalog, path: Location, finite: bool) -> set[str]:
    """Return the tags that a new checkpoint takes over from the old checkpoint at `path`.

    `finite` says whether the new checkpoint is finite. Raise if it is not, and would replace the
    last checkpoint that the run can go on from.
    """
    old = next((checkpoint for checkpoint in catalog.saved if checkpoint.path == path), None)
    if old is None:
        return set()
    others = [checkpoint for checkpoint in catalog.saved if checkpoint is not old]

    old_may_be_finite = old.finite is not False
    has_other_finite = any(other.finite for other in others)
    if not finite and old_may_be_finite and not has_other_finite:
        raise EMAError(
            f"This state is not finite, and would replace {path}, the last checkpoint that the "
            "run can go on from. Save it under another step or root."
        )

    # A tag that has since moved on to a later save does not come back to this step.
    tags = set(old.tags)
    for other in others:
        if other.order > old.order:
            tags -= set(other.tags)
    return tags
