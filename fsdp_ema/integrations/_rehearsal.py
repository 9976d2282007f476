"""Checks that a trainer runs before its first step, so that a run does not fail hours later.

A *rehearsal* tries what the run's first evaluation, save or export is going to need: our gloo
connection, an average on which the ranks agree, and a folder that can be written.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from uuid import uuid4

from .._base import arguments
from .._base.arguments import Group, StrPath
from .._comm import agreement, collective
from .._comm.ranks import Ranks
from .._core.average.holder import average_of
from .._storage import filesystem
from ..checkpoint import PerRank
from ..checkpoint._format.manifest import Manifest
from ..checkpoint._items.state_items import capture_items, items_of
from ..checkpoint._write.writer import write_checkpoint
from ..ema import EMA
from ..errors import EMAError


@contextmanager
def rehearsing(needed_for: str, process_group: Group = None) -> Iterator[Ranks]:
    """Collective. Connect the ranks for a block of `try_*` calls.

    An error from the block is reworded to say why it comes before training.

    Args:
        needed_for: The words for what would fail later, such as "its checkpoints".
        process_group: The ranks that make the call. None means all.
    """
    try:
        with collective.call("the start of training", process_group) as ranks:
            yield ranks
    except (EMAError, ValueError) as error:
        raise EMAError(f"Training does not start, since {needed_for} would fail. {error}") from None


def try_reading(ranks: Ranks, ema: EMA) -> None:
    """Collective. Check that the ranks hold parts of one average, as `health()` and exports do."""
    agreement.scan_together(ranks, average_of(ema), "read the average")


def try_capturing(ranks: Ranks, state: Mapping[str, object]) -> None:
    """Collective. Make the checks that `checkpoint.save(state, ...)` makes before it writes."""
    capture_items(ranks, items_of(state))


def try_folder(ranks: Ranks, folder: StrPath) -> None:
    """Collective. Check that all ranks can write one checkpoint inside `folder`.

    The trial checkpoint holds one number from each rank, and is deleted afterwards.
    """
    (root,) = ranks.agree_on(lambda: {"the folder": arguments.path("the folder", folder)})
    trial_root = root.absolute() / f".unfinished-trial-{ranks.broadcast(uuid4().hex)}"
    capture = capture_items(ranks, items_of({"rank": PerRank(ranks.rank)}))
    try:
        write_checkpoint(ranks, capture, trial_root / "step-0", lambda _: Manifest(0, 0, []))
    finally:
        if ranks.rank == 0:
            with suppress(OSError):
                filesystem.storage_for(trial_root).remove_tree(trial_root)


def try_writing(ranks: Ranks, folder: StrPath) -> None:
    """Collective. Check that rank 0, which alone writes an export, can write inside `folder`."""
    # `Ranks()` is a group of this one rank.
    ranks.on_rank_zero(lambda: try_folder(Ranks(), folder), f"write in {folder}")
