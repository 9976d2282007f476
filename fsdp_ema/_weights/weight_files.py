"""Reading weight files and model folders that anyone may have written. No code from them is run."""

import io
import json
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._base.locations import Location
from .._base.messages import cause, listing
from .._core.torch import tensors
from .._export.file_names import STEMS
from .._export.safetensors_header import invalid_file_error, read_header
from .._export.source import LazyValue, Spec, Values
from .._storage import filesystem, unpickler
from .._storage.interface import Listing
from ..errors import Damaged, EMAError


class ModelFiles(NamedTuple):
    stem: str
    names: list[str]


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


def safetensors_values(file: Location) -> Values:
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


def _source(file: Location) -> Path | io.BytesIO:
    return filesystem.storage_for(file).local_path(file) or io.BytesIO(filesystem.read(file))


def unpickled(file: Location) -> object:
    """Objects of classes that are not allowed, such as a trainer's config, are passed over."""
    return unpickler.load(_source(file), ignore_unsafe=True)


def check_checksums(path: Location) -> bool:
    """Check each member of a `torch.save` archive. Returns False if `path` has no checksums."""
    if path.suffix.lower() == ".safetensors" or not filesystem.is_file(path):
        return False
    with zipfile.ZipFile(_source(path)) as archive:
        if not any(member.CRC for member in archive.infolist()):
            return False  # they were switched off
        if damaged := archive.testzip():
            raise Damaged(
                f"{path} is damaged (the checksum of {damaged} is wrong). Use another copy."
            )
    return True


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
