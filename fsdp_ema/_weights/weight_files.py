"""Reading weight files and model folders that anyone may have written. No code from them is run."""

import io
import json
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from .._base.locations import Location
from .._base.messages import cause, listing
from .._core.torch import tensors
from .._export.file_names import STEMS
from .._export.safetensors_header import read_header
from .._export.source import LazyValue, LazyValues, Spec
from .._storage import filesystem, unpickler
from .._storage.interface import Listing
from ..errors import Damaged, EMAError

# The names that a model folder's weight file may have, in the order in which they are looked for,
# each with the stem of its safetensors form.
_STEM_BY_FILE_NAME = {
    **{f"{stem}.safetensors": stem for stem in STEMS},
    "pytorch_model.bin": "model",
    "diffusion_pytorch_model.bin": "diffusion_pytorch_model",
    "adapter_model.bin": "adapter_model",
}


class ModelFiles(NamedTuple):
    """The weight files of a model folder."""

    stem: str  # one of `STEMS`: the name that the folder's library gives a safetensors file
    names: list[str]  # one file, or all the files that an index names


def read_json_object(file: Location) -> dict[str, Any]:
    """Return the JSON object in `file`, or raise `EMAError` if the file holds anything else."""
    try:
        parsed = json.loads(filesystem.read(file))
        if not isinstance(parsed, dict):
            raise ValueError(f"it holds a {type(parsed).__name__}")
    except (ValueError, RecursionError) as error:
        raise EMAError(f"{file} is no JSON object ({cause(error)}). Use another copy.") from error
    return parsed


def _read_tensor(file: Location, spec: Spec, start: int) -> Tensor:
    """Read the tensor whose bytes begin at the offset `start` of `file`."""
    assert spec.dtype
    tensor = tensors.host_buffer(spec.shape, spec.dtype)
    if spec.nbytes:
        filesystem.read_into(tensors.as_bytes(tensor).numpy().data, file, start)
    return tensor


def safetensors_values(file: Location) -> LazyValues:
    """Return the tensors of a safetensors file as lazy values, by key."""
    # The safetensors library is not used. Reading by byte range also works in an object store, maps
    # no whole file into memory, and opens the dtypes that an older release of the library refuses.
    values = {}
    for key, (spec, start) in read_header(file).tensors.items():
        values[key] = LazyValue(spec, partial(_read_tensor, file, spec, start))
    return values


def _local_path_or_bytes(file: Location) -> Path | io.BytesIO:
    """Return the path of a local file, or the whole content of a file in an object store."""
    if local_path := filesystem.storage_for(file).local_path(file):
        return local_path
    return io.BytesIO(filesystem.read(file))


def unpickle(file: Location) -> object:
    """Return the content of a `torch.save` file.

    An object of a class that is not allowed, such as a trainer's config, becomes an `Ignored`.
    """
    return unpickler.load(_local_path_or_bytes(file), ignore_unsafe=True)


def check_checksums(path: Location) -> bool:
    """Raise if a member of a `torch.save` archive has a wrong checksum.

    Return whether `path` had checksums to check. A safetensors file and a folder have none.
    """
    if path.suffix.lower() == ".safetensors" or not filesystem.is_file(path):
        return False
    with zipfile.ZipFile(_local_path_or_bytes(path)) as archive:
        if not any(member.CRC for member in archive.infolist()):
            return False  # checksums were switched off when the file was saved
        if damaged := archive.testzip():
            raise Damaged(
                f"{path} is damaged (the checksum of {damaged} is wrong). Use another copy."
            )
    return True


def _files_in_index(index: Location, present: Listing) -> list[str]:
    """Return the names of the files that `index` lists, or raise if one is not `present`."""
    weight_map = read_json_object(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise EMAError(f"{index} has no 'weight_map' from keys to file names. Use another copy.")
    if missing := sorted(set(names) - present.keys()):
        raise EMAError(f"{index.parent} lacks {listing(missing)}, which its index names.")
    return sorted(set(names))


def find_in_folder(folder: Location, present: Listing) -> ModelFiles | None:
    """Return the weight files that a model folder's library would load, or None if it has none.

    `present` is the listing of `folder`.
    """
    for name, stem in _STEM_BY_FILE_NAME.items():
        if name in present:
            return ModelFiles(stem, [name])
        index_name = f"{name}.index.json"
        if index_name in present:
            return ModelFiles(stem, _files_in_index(folder / index_name, present))
    return None
