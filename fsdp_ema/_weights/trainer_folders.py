"""The folders of the transformers `Trainer`.

Its output folder has a `checkpoint-N` for each save. With our mixin, each also has a checkpoint
root, `ema`, with the averages and the live weights. The model files beside it may be the average.
"""

import re

from .._base.locations import Location
from .._export.file_names import TOKENIZER_FILE
from .._storage import filesystem
from ..checkpoint._root.folder_names import step_in
from . import fingerprints
from .weight_files import json_object

ROOT = "ema"
LIVE = "model"  # the key of the live weights in that root
AVERAGE_MARKER = "model_is_average.txt"  # in a checkpoint whose model files are the average
_STATE = "trainer_state.json"


def is_checkpoint(folder: Location) -> bool:
    return bool(re.fullmatch(r"checkpoint-\d+", folder.name)) and filesystem.is_file(
        folder / _STATE
    )


def last_checkpoint(path: Location) -> Location:
    """Return the latest finished checkpoint-N in an output folder. For any other, `path`."""
    newest_first = sorted(filesystem.children(path), key=step_in, reverse=True)
    return next((path / name for name in newest_first if is_checkpoint(path / name)), path)


def checkpoint_around(path: Location) -> Location | None:
    """Given `checkpoint-N/ema/step-N`, return `checkpoint-N`. Otherwise return None."""
    folder = path.parent.parent
    return folder if path.parent.name == ROOT and filesystem.is_file(folder / _STATE) else None


def best_checkpoint(folder: Location) -> Location | None:
    """Return the checkpoint that had evaluated best when `folder` was saved, if it is there."""
    name = str(json_object(folder / _STATE).get("best_model_checkpoint")).rpartition("/")[2]
    is_there = name in filesystem.children(folder.parent) and is_checkpoint(folder.parent / name)
    return folder.parent / name if is_there else None


def model_is_the_average(folder: Location) -> bool | None:
    """Tell whether a checkpoint's model files are the average. None if that cannot be told."""
    if filesystem.is_file(folder / AVERAGE_MARKER):
        return None if fingerprints.MODEL in fingerprints.changed_kinds(folder) else True
    # A root without a marker may be of release 0.2, which wrote none.
    return None if filesystem.children(folder / ROOT) else False


def tokenizer_files(checkpoint: Location) -> dict[str, str]:
    """Return the tokenizer files, by name, of the `checkpoint-N` that contains `checkpoint`."""
    folder = checkpoint_around(checkpoint)
    if folder is None:
        return {}
    names = filter(TOKENIZER_FILE.fullmatch, filesystem.children(folder))
    return {name: filesystem.read(folder / name).decode() for name in names}
