"""Finding the checkpoint that a command was given, and following a root that is being pruned."""

from collections.abc import Callable
from typing import TypeVar

from .._base import storage
from .._base.url import Location
from ..checkpoint import latest
from ..checkpoint._format import manifest
from ..checkpoint._read.reader import Reader
from ..errors import EMAError

T = TypeVar("T")
# Where the transformers Trainer, with our mixin, keeps the average in each checkpoint-N.
TRAINER_FOLDER = "ema"
_ATTEMPTS = 4


def root_in(path: Location) -> Location:
    """`path`, or the root of the average inside a trainer's checkpoint."""
    present = storage.children(path)
    in_trainer = "trainer_state.json" in present or not any(n.startswith("step-") for n in present)
    inside = storage.children(path / TRAINER_FOLDER) if TRAINER_FOLDER in present else {}
    has_steps = any(name.startswith("step-") for name in inside)
    return path / TRAINER_FOLDER if in_trainer and has_steps else path


def find_checkpoint(path: Location) -> Location:
    """`path` is one checkpoint, or a root whose latest is meant."""
    present = storage.children(path)
    if present and not manifest.is_checkpoint(present):
        return latest(root_in(path)) or path
    return path


def was_pruned(checkpoint: Location) -> bool:
    """For a checkpoint that was there a moment ago. Its manifest goes first, or its whole name."""
    return not storage.is_file(checkpoint / manifest.NAME)


def with_checkpoint(path: Location, work: Callable[[Reader], T]) -> T:
    """Run `work` on a checkpoint. If a running job prunes that, go on to the root's newer one."""
    for _ in range(_ATTEMPTS):
        chosen = find_checkpoint(path)
        was_ours = chosen != path or not was_pruned(chosen)
        try:
            return work(Reader(chosen, trusted=False))
        except (EMAError, OSError):
            if not (was_ours and was_pruned(chosen)):
                raise
        if chosen == path:
            break
    raise EMAError(
        f"{chosen} was pruned while it was being read. Give a newer checkpoint, or have the job "
        "keep it longer with a tag or a larger keep."
    )
