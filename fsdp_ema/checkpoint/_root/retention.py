"""`keep=` and tags: deleting old checkpoints, and the tags of one that is replaced.

It never gives up the last checkpoint that the run can go on from.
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

# Checking a checkpoint for lost files costs a listing, so only so many recent ones are checked.
_RECENT = 10


def _is_complete(checkpoint: SavedCheckpoint) -> bool:
    try:
        return checkpoint.damage() is None
    except OSError:
        return False


def _passes_verify(checkpoint: SavedCheckpoint) -> bool:
    """It reads the whole checkpoint, which only a run that is in trouble ever asks for."""
    try:
        Reader(checkpoint.path).verify()
    except (EMAError, OSError):
        return False
    return True


def _beyond_keep(newest_first: list[SavedCheckpoint], keep: int) -> list[SavedCheckpoint]:
    counted = 0
    for position, checkpoint in enumerate(newest_first):
        if counted == keep:
            return newest_first[position:]
        # A damaged checkpoint does not count towards `keep`. The first was written just now.
        is_checked = 0 < position < _RECENT
        if not is_checked or _is_complete(checkpoint):
            counted += 1
    return []


def _down_to_a_good_one(
    newest_first: list[SavedCheckpoint], is_good: Callable[[SavedCheckpoint], bool]
) -> list[SavedCheckpoint]:
    # The oldest stays whether it is good or not, so it is never read.
    for position, checkpoint in enumerate(newest_first[:-1]):
        if is_good(checkpoint):
            return newest_first[: position + 1]
    return newest_first


def _needed_for_tags(
    newest_first: list[SavedCheckpoint], expired: list[SavedCheckpoint]
) -> list[SavedCheckpoint]:
    """The newest holder of each tag, and older ones for as long as the newer have lost a file."""
    needed = []
    for tag in {tag for checkpoint in expired for tag in checkpoint.tags}:
        holders = [checkpoint for checkpoint in newest_first if tag in checkpoint.tags]
        needed += _down_to_a_good_one(holders, _is_complete)
    return needed


def _needed_to_resume(
    newest_first: list[SavedCheckpoint], expired: list[SavedCheckpoint]
) -> list[SavedCheckpoint]:
    """A run that has diverged goes on saving, and must not prune its way back."""
    if newest_first[0].finite:
        return []
    # Format 1 does not say whether it is finite, so such a checkpoint stays, but does not count.
    may_be_finite = [checkpoint for checkpoint in newest_first if checkpoint.finite is not False]
    if not any(checkpoint in expired for checkpoint in may_be_finite):
        return []

    def can_be_resumed(checkpoint: SavedCheckpoint) -> bool:
        return bool(checkpoint.finite) and _passes_verify(checkpoint)

    return _down_to_a_good_one(may_be_finite, can_be_resumed)


def _is_unchanged(checkpoint: SavedCheckpoint) -> bool:
    """A last look before deleting: is it what the catalog took it for, and no link?"""
    if filesystem.storage_for(checkpoint.path).is_link(checkpoint.path):
        return False
    try:
        record = manifest.read(checkpoint.path)
    except EMAError:
        return False
    return record is not None and SavedCheckpoint.of(checkpoint.path, record) == checkpoint


def prune(commit: CheckpointCommit[Any], keep: int, step: int) -> None:
    """After the save of `step`. It spares each tag's newest holder, and the newest finite one."""
    catalog = Catalog(commit.root, is_quick=True)
    catalog.warn_of_passed_over(f"Keeping {keep} checkpoints")
    # A fault of the storage can make `resume` miss the run's best progress. So a checkpoint stays
    # until the run has passed its step.
    ahead = {
        each.path.name for each in catalog.saved if each.step > step and each.finite is not False
    }
    newest_first = [each for each in reversed(catalog.saved) if each.path.name not in ahead]
    if len(newest_first) <= keep:
        return
    expired = _beyond_keep(newest_first, keep)
    spared = _needed_for_tags(newest_first, expired) + _needed_to_resume(newest_first, expired)
    for checkpoint in reversed(expired):
        if checkpoint in spared or checkpoint.path == commit.path:
            continue
        with housekeeping(f"delete the old checkpoint {checkpoint.path}"):
            if _is_unchanged(checkpoint):
                commit.delete(checkpoint.path)


def inherited_tags(catalog: Catalog, path: Location, finite: bool) -> set[str]:
    """The tags that pass from the checkpoint at `path` to the one that is about to replace it."""
    old = next((each for each in catalog.saved if each.path == path), None)
    if old is None:
        return set()
    others = [each for each in catalog.saved if each is not old]
    if not finite and old.finite is not False and not any(each.finite for each in others):
        raise EMAError(
            f"This state is not finite, and would replace {path}, the last checkpoint that the "
            "run can go on from. Save it under another step or root."
        )
    tags = set(old.tags)
    for other in others:
        if other.order > old.order:
            tags -= set(other.tags)
    return tags
