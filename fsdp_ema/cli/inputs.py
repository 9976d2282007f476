"""Opening what a subcommand was given, also while a running job prunes its old checkpoints."""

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
_ATTEMPTS = 4  # how many checkpoints of a root are tried, if each is pruned while it is read


def _model_folder_path(stored: Stored) -> Location | None:
    """Return the path of `stored` if it is a folder of `save_pretrained`, and else None."""
    if not isinstance(stored, ValuesReader) or isinstance(stored.path, str):
        return None
    if filesystem.is_file(stored.path):
        return None
    return stored.path


def resolve_key(stored: Stored, key: str | None) -> str | None:
    """Return the key in `stored` that the user's `--key` means.

    That is `key` itself, except in the model files of a trainer's checkpoint. There "model" means
    the whole of those files and not a prefix, and so does "ema" if the files are the average.
    """
    folder = _model_folder_path(stored)
    if folder is None or not trainer_folders.is_checkpoint(folder):
        return key
    if key == trainer_folders.LIVE_KEY:
        return TOP
    if key == trainer_folders.ROOT_NAME and trainer_folders.model_is_the_average(folder):
        return TOP
    return key


def folder_of(selected: Selection) -> ModelFolder | None:
    """Return the config, file names and keys that the input has for these weights, if any."""
    path = _model_folder_path(selected.stored)
    if path is None:
        return selected.recorded_folder()
    if selected.key != TOP:  # a model folder's config is not that of a part of its weights
        return None
    specs = {key: lazy.spec for key, lazy in selected.values.items()}
    return folder_like(path, specs, may_lack_keys=False, is_from_that_folder=True)


def has_manifest(checkpoint: Location) -> bool:
    return filesystem.is_file(checkpoint / manifest.NAME)


def was_pruned(checkpoint: Location) -> bool:
    """Return whether a checkpoint of ours, which was there a moment ago, is gone or is going.

    Pruning begins by removing the manifest, or by renaming the whole folder. Either way, the
    manifest is no longer at its path.
    """
    return not has_manifest(checkpoint)


def with_checkpoint(path: Location, work: Callable[[Stored, Location], T]) -> T:
    """Open the checkpoint that `path` stands for, and return `work(stored, its path)`.

    If `path` is a root, and a running job prunes that checkpoint meanwhile, start again with the
    root's newer checkpoint.
    """
    for _ in range(_ATTEMPTS):
        checkpoint = opening.locate(path, prefers_checkpoint=True)
        # A foreign checkpoint never had a manifest, and must not pass for a pruned one.
        is_in_a_root = checkpoint != path and checkpoint.name.startswith("step-")
        is_ours = is_in_a_root or has_manifest(checkpoint)
        try:
            return work(opening.open_located(checkpoint), checkpoint)
        except (EMAError, OSError):
            if not (is_ours and was_pruned(checkpoint)):
                raise
        if checkpoint == path:  # the user named this very checkpoint
            break
    raise EMAError(
        f"{checkpoint} was pruned while it was being read. Give a newer checkpoint, or have the "
        "job keep it longer with a tag or a larger keep."
    )
