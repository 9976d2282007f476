"""The checkpoints that a command can be given."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata

from .._base import storage
from .._base.storage.interface import Location
from .._export import weight_files
from .._export.libraries import TOKENIZER_FILE
from ..checkpoint import latest, manifest, tree
from ..checkpoint.dcp_files import Trust
from ..checkpoint.reader import Contents, Reader
from ..checkpoint.roots import step_in
from ..errors import EMAError

# A checkpoint that is one `torch.save` file, as Lightning's is, read like a DCP folder.


class FileReader(Reader):
    def __init__(self, path: Location) -> None:
        self.path, self.manifest, self.nbytes = path, None, 0
        self._trust = Trust.STRANGER
        self._values: dict[str, object] = {}
        described = metadata.Metadata({}, {}, {})
        state = weight_files.unpickled(path)
        for top_key in state if isinstance(state, dict) else ():
            for inner, holder, slot in tree.leaves(state, top_key, (str(top_key),)):
                key, value = tree.flat(inner), holder[slot]
                self._values[key], described.planner_data[key] = value, inner
                described.state_dict_metadata[key] = _describe(value)
                self.nbytes += value.nbytes if isinstance(value, Tensor) else 0
        Contents.__init__(self, described)

    def value(self, key: str, like: Tensor | None = None) -> Any:
        value = self._values[key]
        return value.detach() if isinstance(value, Tensor) else value

    def each_chunk(self) -> Iterator[tuple[str, Tensor | None, int]]:
        for key, value in self._values.items():
            if isinstance(value, Tensor):
                yield key, value.detach(), value.nbytes


def _describe(value: object) -> metadata.STORAGE_TYPES:
    if not isinstance(value, Tensor):
        return metadata.BytesStorageMetadata()
    properties = metadata.TensorProperties(value.dtype)
    return metadata.TensorStorageMetadata(properties, torch.Size(value.shape), [])


# Finding the checkpoint that a command was given, and following a root that is being pruned.


T = TypeVar("T")
# Where the transformers Trainer, with our mixin, keeps the average in each checkpoint-N.
TRAINER_FOLDER = "ema"
_ATTEMPTS = 4


def _last_trainer_checkpoint(path: Location) -> Location:
    """The latest finished checkpoint-N in a Trainer's output folder. For any other, `path`."""
    names = [name for name in storage.children(path) if re.fullmatch(r"checkpoint-\d+", name)]
    for name in sorted(names, key=step_in, reverse=True):
        if storage.is_file(path / name / "trainer_state.json"):
            return path / name
    return path


def root_in(path: Location) -> Location:
    """`path`, or the root of the average inside a Trainer's checkpoint or output folder."""
    if any(name.startswith("step-") for name in storage.children(path)):
        return path
    root = _last_trainer_checkpoint(path) / TRAINER_FOLDER
    return root if any(name.startswith("step-") for name in storage.children(root)) else path


def tokenizer_files(checkpoint: Location) -> dict[str, str]:
    """Those beside a checkpoint of ours that is inside a Trainer's."""
    folder = checkpoint.parent.parent
    present = storage.children(folder) if checkpoint.parent.name == TRAINER_FOLDER else {}
    names = [name for name in present if TOKENIZER_FILE.fullmatch(name)]
    return {name: storage.read(folder / name).decode() for name in names}


def open_checkpoint(path: Location) -> Reader:
    is_one_file = path.suffix != ".safetensors" and storage.is_file(path)
    return FileReader(path) if is_one_file else Reader(path, Trust.STRANGER)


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
