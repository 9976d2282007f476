"""Finding the checkpoint that a command was given, and following a root that is being pruned."""

import re
from collections.abc import Callable
from typing import TypeVar

from .._base.locations import Location
from .._export.file_names import TOKENIZER_FILE
from .._storage import filesystem
from .._weights.file_reader import FileReader
from ..checkpoint import latest
from ..checkpoint._format import manifest
from ..checkpoint._format.archives import Trust
from ..checkpoint._format.reader import Reader
from ..checkpoint._root.folder_names import step_in
from ..errors import EMAError

T = TypeVar("T")
# Where the transformers Trainer, with our mixin, keeps the average in each checkpoint-N.
TRAINER_FOLDER = "ema"
_ATTEMPTS = 4


def _last_trainer_checkpoint(path: Location) -> Location:
    """The latest finished checkpoint-N in a Trainer's output folder. For any other, `path`."""
    names = [name for name in filesystem.children(path) if re.fullmatch(r"checkpoint-\d+", name)]
    for name in sorted(names, key=step_in, reverse=True):
        if filesystem.is_file(path / name / "trainer_state.json"):
            return path / name
    return path


def root_in(path: Location) -> Location:
    """`path`, or the root of the average inside a Trainer's checkpoint or output folder."""
    if any(name.startswith("step-") for name in filesystem.children(path)):
        return path
    root = _last_trainer_checkpoint(path) / TRAINER_FOLDER
    return root if any(name.startswith("step-") for name in filesystem.children(root)) else path


def tokenizer_files(checkpoint: Location) -> dict[str, str]:
    """Those beside a checkpoint of ours that is inside a Trainer's."""
    folder = checkpoint.parent.parent
    present = filesystem.children(folder) if checkpoint.parent.name == TRAINER_FOLDER else {}
    names = [name for name in present if TOKENIZER_FILE.fullmatch(name)]
    return {name: filesystem.read(folder / name).decode() for name in names}


def open_checkpoint(path: Location) -> Reader:
    is_one_file = path.suffix != ".safetensors" and filesystem.is_file(path)
    return FileReader(path) if is_one_file else Reader(path, Trust.UNTRUSTED)


def find_checkpoint(path: Location) -> Location:
    """`path` is one checkpoint, or a root whose latest is meant."""
    present = filesystem.children(path)
    if present and not manifest.is_checkpoint(present):
        return latest(root_in(path)) or path
    return path


def was_pruned(checkpoint: Location) -> bool:
    """For a checkpoint that was there a moment ago. Its manifest goes first, or its whole name."""
    return not filesystem.is_file(checkpoint / manifest.NAME)


def with_checkpoint(path: Location, work: Callable[[Reader], T]) -> T:
    """Run `work` on a checkpoint. If a running job prunes that, go on to the root's newer one."""
    for _ in range(_ATTEMPTS):
        chosen = find_checkpoint(path)
        was_ours = chosen != path or not was_pruned(chosen)
        try:
            return work(open_checkpoint(chosen))
        except (EMAError, OSError):
            if not (was_ours and was_pruned(chosen)):
                raise
        if chosen == path:
            break
    raise EMAError(
        f"{chosen} was pruned while it was being read. Give a newer checkpoint, or have the job "
        "keep it longer with a tag or a larger keep."
    )
