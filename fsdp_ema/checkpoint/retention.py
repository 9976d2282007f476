"""Which checkpoints a save may delete or replace. Never the last one to go on from."""

from collections.abc import Callable, Iterable
from pathlib import Path

from .._base.url import Location
from ..errors import Damaged, EMAError
from . import commit, manifest
from .catalog import Catalog, Saved
from .reader import Reader

# Of those that `keep` counts, only so many of the newest are looked at for lost files.
_CHECKED = 10


def _until(newest_first: Iterable[Saved], is_enough: Callable[[Saved], bool]) -> list[Saved]:
    found = []
    for each in newest_first:
        found.append(each)
        if is_enough(each):
            break
    return found


def _can_be_resumed(each: Saved) -> bool:
    """It reads the whole checkpoint, which only a run that has diverged ever asks for."""
    try:
        if each.finite:
            Reader(each.path).verify()
    except Damaged:
        return False
    return bool(each.finite)


def prune(root: Location, keep: int) -> None:
    """After a save. It spares the newest holder of each tag, and the newest finite one."""
    found = Catalog(root).saved[::-1]
    if len(found) <= keep:
        return
    kept = counted = 0
    while kept < len(found) and counted < keep:
        counted += not (0 < kept < _CHECKED and found[kept].damage())
        kept += 1
    doomed, spared = found[kept:], []
    for tag in {tag for each in doomed for tag in each.tags}:
        holders = [each for each in found if tag in each.tags]
        spared += _until(holders, lambda each: each is holders[-1] or not each.damage())  # noqa: B023
    finite = [each for each in found if each.finite is not False]
    if not found[0].finite and any(each in doomed for each in finite):
        spared += _until(finite, lambda each: each is finite[-1] or _can_be_resumed(each))
    for each in reversed(doomed):
        if each not in spared and _is_still(each):
            commit.delete_or_warn(each.path)


def _is_still(each: Saved) -> bool:
    """Whether the folder is what a store's summary took it for, and is no link."""
    if isinstance(each.path, Path):
        return not each.path.is_symlink()
    try:
        record = manifest.read(each.path)
    except Damaged:
        return False
    return record is not None and Saved.of(each.path, record) == each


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
    return set(old.tags) - {tag for each in others if each.order > old.order for tag in each.tags}
