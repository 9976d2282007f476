"""Reading weight files and model folders that anyone may have written. No code from them is run."""

import io
import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._base.locations import Location
from .._base.messages import cause, listing
from .._core.average.step_rule import Position
from .._core.torch import tensors
from .._export import step_metadata
from .._export.file_names import PICKLES, STEMS
from .._export.safetensors_header import invalid_file_error, read_header
from .._export.source import LazyValue, Spec, Values
from .._storage import filesystem, limits, unpickler
from .._storage.interface import Listing
from .._storage.unpickler import Ignored
from ..errors import EMAError


class ModelFiles(NamedTuple):
    stem: str
    names: list[str]


class Loaded(NamedTuple):
    """What a file or a model folder holds."""

    state: object
    config_step: object = None  # the count that diffusers' `EMAModel` writes into the config
    position: Position | None = None  # what an export of ours has in its header


def json_object(file: Location) -> dict[str, Any]:
    try:
        found = json.loads(filesystem.read(file))
        if not isinstance(found, dict):
            raise ValueError(f"it holds a {type(found).__name__}")
    except (ValueError, RecursionError) as error:
        raise EMAError(f"{file} is no JSON object ({cause(error)}). Use another copy.") from error
    return found


def _read_range(file: Location, spec: Spec, start: int) -> Tensor:
    assert spec.dtype
    tensor = tensors.host_buffer(spec.shape, spec.dtype)
    if spec.nbytes:
        filesystem.read_into(tensors.as_bytes(tensor).numpy().data, file, start)
    return tensor


def _safetensors(file: Location) -> Values:
    # The library has the last word on a file that it can open. The bytes are read by range all the
    # same, which also works in a store, and maps no whole file into memory.
    if path := filesystem.storage_for(file).local_path(file):
        try:
            safe_open(path, "np")
        except SafetensorError as error:
            raise invalid_file_error(file, error) from error
    values = {}
    for key, (spec, start) in read_header(file).tensors.items():
        values[key] = LazyValue(spec, partial(_read_range, file, spec, start))
    return values


def unpickled(file: Location) -> object:
    """Objects of classes that are not allowed, such as a trainer's config, are passed over."""
    path = filesystem.storage_for(file).local_path(file)
    source: Path | io.BytesIO = path or io.BytesIO(filesystem.read(file))
    try:
        state = unpickler.load(source, ignore_unsafe=True)
        for key, tensor in _tensors_in(state):
            if not isinstance(tensor, Tensor):
                continue
            if tensor.layout != torch.strided or tensor.is_meta:
                raise ValueError(f"{key} has no plain values")
            limits.check_tensor_size(key, tensor.numel(), tensor.untyped_storage().nbytes())
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # a pickle can raise anything
        raise EMAError(
            f"{file} is no file of plain weights ({cause(error)}). Save its tensors as "
            ".safetensors."
        ) from error
    return state


def _tensors_in(value: object, path: str = "") -> Iterator[tuple[str, Tensor | Ignored]]:
    """What was passed over may have been a tensor of a subclass, so it is listed too."""
    if isinstance(value, Tensor | Ignored):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors_in(item, f"{path}.{key}" if path else str(key))


def read_file(file: Location) -> Values:
    """The tensors of a safetensors file or a pickle, by their dotted keys."""
    if file.suffix.lower() not in PICKLES:
        return _safetensors(file)
    values = {}
    for key, tensor in _tensors_in(unpickled(file)):
        if not isinstance(tensor, Tensor):
            raise EMAError(
                f"Reading {key} in {file} would run code. Save its tensors as .safetensors."
            )
        values[key] = LazyValue(Spec(key, tuple(tensor.shape), tensor.dtype), tensor.detach)
    return values


def _files_in_index(index: Location, present: Listing) -> list[str]:
    weight_map = json_object(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise EMAError(f"{index} has no 'weight_map' from keys to file names. Use another copy.")
    if missing := sorted(set(names) - present.keys()):
        raise EMAError(f"{index.parent} lacks {listing(missing)}, which its index names.")
    return sorted(set(names))


def find_in_folder(folder: Location, present: Listing) -> ModelFiles | None:
    """The files that a model folder's library would load."""
    candidates = [(stem, f"{stem}.safetensors") for stem in STEMS]
    candidates.append(("model", "pytorch_model.bin"))
    candidates += [(stem, f"{stem}.bin") for stem in ("diffusion_pytorch_model", "adapter_model")]
    for stem, name in candidates:
        if name in present:
            return ModelFiles(stem, [name])
        if f"{name}.index.json" in present:
            return ModelFiles(stem, _files_in_index(folder / f"{name}.index.json", present))
    return None


def read_folder(folder: Location, files: ModelFiles) -> Values:
    values: Values = {}
    for name in files.names:
        values |= read_file(folder / name)
    return values


def load(path: Location) -> Loaded:
    try:
        return _load(path)
    except OSError as error:
        raise EMAError(f"Could not read {path}: {cause(error)}") from error


def _load(path: Location) -> Loaded:
    present, step = filesystem.children(path), None
    if present:
        files = find_in_folder(path, present)
        if files is None:
            raise EMAError(
                f"{path} has no weight files, only {listing(sorted(present))}. Give a folder of "
                "save_pretrained(), or one checkpoint, as checkpoint.latest() finds it."
            )
        values, first_file = read_folder(path, files), path / files.names[0]
        if "config.json" in present:
            step = json_object(path / "config.json").get("optimization_step")
    elif path.suffix.lower() == ".safetensors":
        values, first_file = read_file(path), path
    else:
        return Loaded(unpickled(path))
    is_pickle = first_file.suffix.lower() in PICKLES
    position = None if is_pickle else step_metadata.position_in(read_header(first_file).metadata)
    return Loaded({key: lazy.read() for key, lazy in values.items()}, step, position)
