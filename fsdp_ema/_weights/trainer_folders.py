"""The folders of the transformers `Trainer`.

Its output folder has a `checkpoint-N` for each save. With our mixin, that has a root of ours,
`ema`, with the averages and the live weights. The model files beside that root may be the average.
"""

import re

import xxhash

from .._base.locations import Location
from .._export.file_names import TOKENIZER_FILE
from .._storage import filesystem
from ..checkpoint._root.folder_names import step_in
from .weight_files import find_in_folder, json_object

ROOT = "ema"
LIVE = "model"  # the key of the live weights in that root
AVERAGE_MARKER = "model_is_average.txt"  # in a checkpoint whose model files are the average
FINGERPRINT_LABEL = "Fingerprint of its files: "  # in that marker
_STATE = "trainer_state.json"
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def is_checkpoint(folder: Location) -> bool:
    return bool(re.fullmatch(r"checkpoint-\d+", folder.name)) and filesystem.is_file(
        folder / _STATE
    )


def last_checkpoint(path: Location) -> Location:
    """Return the latest finished checkpoint-N in an output folder. For any other, `path`."""
    newest_first = sorted(filesystem.children(path), key=step_in, reverse=True)
    return next((path / name for name in newest_first if is_checkpoint(path / name)), path)


def checkpoint_around(path: Location) -> Location | None:
    """Return the trainer's checkpoint that the checkpoint of ours at `path` is inside, if any."""
    folder = path.parent.parent
    return folder if path.parent.name == ROOT and filesystem.is_file(folder / _STATE) else None


def best_checkpoint(folder: Location) -> Location | None:
    """Return the checkpoint that had evaluated best when `folder` was saved, if it is there."""
    name = str(json_object(folder / _STATE).get("best_model_checkpoint")).rpartition("/")[2]
    is_there = name in filesystem.children(folder.parent) and is_checkpoint(folder.parent / name)
    return folder.parent / name if is_there else None


def fingerprint(folder: Location) -> str:
    """Return a hash of samples of the model files in `folder`, or "" if it has none."""
    sizes, digest = filesystem.children(folder), xxhash.xxh3_64()
    files = find_in_folder(folder, sizes)
    names = files.names if files else []
    for name in names:
        size, samples = sizes[name] or 0, max(2, _SAMPLES // len(names))
        for index in range(samples):
            start = size * index // samples
            block = bytearray(min(_SAMPLE_BYTES, size - start))
            filesystem.read_into(memoryview(block), folder / name, start)
            digest.update(block)
    return digest.hexdigest() if names else ""


def was_overwritten(folder: Location) -> bool:
    """Tell whether a checkpoint's model files are others than those that our trainer marked.

    A plain trainer that saves to the same folder leaves our marker and our root behind.
    """
    if not filesystem.is_file(folder / AVERAGE_MARKER):
        return False
    text = filesystem.read(folder / AVERAGE_MARKER).decode(errors="replace")
    recorded = text.partition(FINGERPRINT_LABEL)[2].strip()
    return bool(recorded) and fingerprint(folder) not in (recorded, "")


def model_is_the_average(folder: Location) -> bool | None:
    """Tell whether a checkpoint's model files are the average. None if that cannot be told."""
    if filesystem.is_file(folder / AVERAGE_MARKER):
        return None if was_overwritten(folder) else True
    return None if filesystem.children(folder / ROOT) else False  # release 0.2 wrote no marker


def tokenizer_files(checkpoint: Location) -> dict[str, str]:
    """Return those beside a checkpoint of ours that is inside a trainer's."""
    folder = checkpoint_around(checkpoint)
    if folder is None:
        return {}
    names = filter(TOKENIZER_FILE.fullmatch, filesystem.children(folder))
    return {name: filesystem.read(folder / name).decode() for name in names}
