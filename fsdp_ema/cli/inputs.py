"""What the commands read: checkpoints of any tool, weight files and model folders."""

import io
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base import storage, tensors
from .._base.url import Location
from .._export import safetensors_header
from .._export.folder import STEMS
from .._export.placing import PICKLES
from .._export.weights import Lazy, Spec
from ..checkpoint import latest, manifest
from ..checkpoint.reader import Reader
from ..checkpoint.weights import Values
from ..errors import EMAError, listing

# Where the transformers Trainer, with our mixin, keeps the average in each checkpoint-N.
TRAINER_FOLDER = "ema"


def is_checkpoint(present: Mapping[str, int | None]) -> bool:
    return manifest.INDEX in present or manifest.NAME in present


def root_in(path: Location) -> Location:
    """`path`, or the root of the average inside a trainer's checkpoint."""
    present = storage.children(path)
    in_trainer = "trainer_state.json" in present or not any(n.startswith("step-") for n in present)
    inside = storage.children(path / TRAINER_FOLDER) if TRAINER_FOLDER in present else {}
    has_steps = any(name.startswith("step-") for name in inside)
    return path / TRAINER_FOLDER if in_trainer and has_steps else path


def open_checkpoint(path: Location) -> Reader:
    """`path` is one checkpoint, or a root whose latest is meant. No code from it is run."""
    if (present := storage.children(path)) and not is_checkpoint(present):
        path = latest(root_in(path)) or path
    return Reader(path, trusted=False)


def _read_tensor(file: Location, spec: Spec, start: int) -> Tensor:
    assert spec.dtype
    tensor = tensors.host_buffer(spec.shape, spec.dtype)
    if spec.nbytes:
        storage.read_into(tensors.as_bytes(tensor).numpy().data, file, start)
    return tensor


def weight_file(file: Location) -> Values:
    if file.suffix.lower() not in PICKLES:
        found, _ = safetensors_header.read(file)
        return {
            key: Lazy(each[0], partial(_read_tensor, file, *each)) for key, each in found.items()
        }
    source: Any = file if isinstance(file, Path) else io.BytesIO(storage.read(file))
    try:
        state = torch.load(source, "cpu", weights_only=True, mmap=isinstance(file, Path))
    except OSError:
        raise
    except Exception as error:  # a pickle can raise anything
        raise EMAError(
            f"{file} is no file of plain weights, or reading it would run code. Save its tensors "
            "as .safetensors."
        ) from error
    return {
        key: Lazy(Spec(key, tuple(value.shape), value.dtype), value.detach)
        for key, value in _tensors_in(state)
    }


def _tensors_in(value: Any, path: str = "") -> list[tuple[str, Tensor]]:
    if isinstance(value, Mapping):
        inside = ((f"{path}.{key}" if path else str(key), item) for key, item in value.items())
        return [found for key, item in inside for found in _tensors_in(item, key)]
    return [(path, value)] if isinstance(value, Tensor) else []


def weight_files(
    folder: Location, present: Mapping[str, int | None]
) -> tuple[str, list[str]] | None:
    """The stem and the names of the files that a model folder's library would load."""
    names = [(stem, f"{stem}.safetensors") for stem in STEMS]
    names += [("model", "pytorch_model.bin"), *((stem, f"{stem}.bin") for stem in STEMS[1:3])]
    for stem, name in names:
        if name in present:
            return stem, [name]
        if f"{name}.index.json" in present:
            index = json.loads(storage.read(folder / f"{name}.index.json"))
            files = sorted(set(index["weight_map"].values()))
            if missing := [file for file in files if file not in present]:
                raise EMAError(f"{folder} lacks {listing(missing)}, which its index names.")
            return stem, files
    return None


def model_folder(folder: Location, files: list[str]) -> Values:
    return {key: lazy for name in files for key, lazy in weight_file(folder / name).items()}
