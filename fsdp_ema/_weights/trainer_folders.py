"""The folders of the transformers `Trainer`.

The trainer's *output folder* has a checkpoint for each save. Our mixin adds a root to each:

    output/
        checkpoint-800/             a *trainer's checkpoint*
            model.safetensors       its *model files*, which may be the live weights or the average
            model_is_average.txt    present if the model files are the average
            trainer_state.json
            ema/                    our root
                step-800/           our checkpoint, with the averages and the live weights
"""

import re

from .._base.locations import Location
from .._export.file_names import TOKENIZER_FILE
from .._storage import filesystem
from ..checkpoint._root.folder_names import step_in
from . import fingerprints
from .weight_files import read_json_object

ROOT_NAME = "ema"  # the name of our root
LIVE_KEY = "model"  # the key of the live weights in that root's checkpoint
AVERAGE_MARKER = "model_is_average.txt"
_TRAINER_STATE = "trainer_state.json"
# The name of a trainer's checkpoint, such as "checkpoint-800".
_CHECKPOINT_NAME = re.compile(r"checkpoint-\d+")


def is_checkpoint(folder: Location) -> bool:
    """Return whether `folder` is a finished `checkpoint-N`, which has the trainer's state."""
    if not _CHECKPOINT_NAME.fullmatch(folder.name):
        return False
    return filesystem.is_file(folder / _TRAINER_STATE)


def last_checkpoint(path: Location) -> Location:
    """Return the latest finished `checkpoint-N` in `path`, or `path` itself if it has none."""
    newest_first = sorted(filesystem.children(path), key=step_in, reverse=True)
    for name in newest_first:
        if is_checkpoint(path / name):
            return path / name
    return path


def checkpoint_around(path: Location) -> Location | None:
    """Return `checkpoint-N` if `path` is `checkpoint-N/ema/step-N`, and else None."""
    folder = path.parent.parent
    if path.parent.name == ROOT_NAME and filesystem.is_file(folder / _TRAINER_STATE):
        return folder
    return None


def best_checkpoint(folder: Location) -> Location | None:
    """Return the checkpoint that had evaluated best when the checkpoint `folder` was saved.

    Return None if the trainer's state names none, or the output folder no longer has it.
    """
    state = read_json_object(folder / _TRAINER_STATE)
    name = str(state.get("best_model_checkpoint")).rpartition("/")[2]
    output_folder = folder.parent
    if name in filesystem.children(output_folder) and is_checkpoint(output_folder / name):
        return output_folder / name
    return None


def model_is_the_average(folder: Location) -> bool | None:
    """Return whether a checkpoint's model files are the average, or None if that is unknown."""
    if filesystem.is_file(folder / AVERAGE_MARKER):
        # The marker does not count if the model files have changed since our trainer saved them.
        if fingerprints.MODEL in fingerprints.changed_kinds(folder):
            return None
        return True
    # A checkpoint with our root and no marker may be of release 0.2, which wrote no marker.
    if filesystem.children(folder / ROOT_NAME):
        return None
    return False


def tokenizer_files(checkpoint: Location) -> dict[str, str]:
    """Return the text of each tokenizer file, by name, in the `checkpoint-N` around `checkpoint`.

    The result is empty if our `checkpoint` is not inside a trainer's.
    """
    folder = checkpoint_around(checkpoint)
    if folder is None:
        return {}
    names = [name for name in filesystem.children(folder) if TOKENIZER_FILE.fullmatch(name)]
    return {name: filesystem.read(folder / name).decode() for name in names}
