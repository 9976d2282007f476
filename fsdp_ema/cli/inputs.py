"""Opening what a command was given, and following a root that is being pruned."""

from collections.abc import Callable
from typing import TypeVar

from .._base.locations import Location
from .._export.huggingface.folder import ModelFolder
from .._storage import filesystem
from .._weights import opening, trainer_folders
from .._weights.checkpoint_keys import TOP
from .._weights.selection import Selection
from .._weights.stored import Stored, ValuesReader
from ..checkpoint._format import manifest
from ..errors import EMAError
from .like import folder_like

T = TypeVar("T")
_ATTEMPTS = 4


def _model_folder(stored: Stored) -> Location | None:
    """Return the folder of `save_pretrained` that `stored` is, if it is one."""
    if isinstance(stored, ValuesReader) and not isinstance(stored.path, str):
        return None if filesystem.is_file(stored.path) else stored.path
    return None


def key_in(stored: Stored, key: str | None) -> str | None:
    """Return the key for a trainer's model files, where "model" and "ema" are no prefixes."""
    folder = _model_folder(stored)
    if folder is None or not trainer_folders.is_checkpoint(folder):
        return key
    is_the_average = key == trainer_folders.ROOT and trainer_folders.model_is_the_average(folder)
    return TOP if is_the_average or key == trainer_folders.LIVE else key


def folder_of(chosen: Selection) -> ModelFolder | None:
    """Return the config, file names and keys that the input has for these weights, if any."""
    folder = _model_folder(chosen.stored)
    if folder is None:
        return chosen.recorded_folder()
    specs = {key: lazy.spec for key, lazy in chosen.values.items()}
    return (
        folder_like(folder, specs, partial=False, are_its_own=True) if chosen.key == TOP else None
    )


def was_pruned(checkpoint: Location) -> bool:
    """For a checkpoint that was there a moment ago. Its manifest goes first, or its whole name."""
    return not filesystem.is_file(checkpoint / manifest.NAME)


def with_checkpoint(path: Location, work: Callable[[Stored, Location], T]) -> T:
    """Run `work` on a checkpoint. If a running job prunes that, go on to the root's newer one."""
    for _ in range(_ATTEMPTS):
        chosen = opening.locate(path, prefers_checkpoint=True)
        is_in_a_root = chosen != path and chosen.name.startswith("step-")
        was_ours = is_in_a_root or not was_pruned(chosen)
        try:
            return work(opening.open_located(chosen), chosen)
        except (EMAError, OSError):
            if not (was_ours and was_pruned(chosen)):
                raise
        if chosen == path:
            break
    raise EMAError(
        f"{chosen} was pruned while it was being read. Give a newer checkpoint, or have the job "
        "keep it longer with a tag or a larger keep."
    )
