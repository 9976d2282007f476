"""The one way to open stored weights, for `load_weights`, the command and Lightning.

`locate` finds the weights that a path stands for, and `open_located` opens them. No code from a
file is run, and the limits on an untrusted file hold.
"""

import torch
from torch import Tensor

from .._base.locations import Location
from .._base.messages import cause
from .._export import step_metadata
from .._export.safetensors_header import read_header
from .._storage import filesystem, limits
from .._storage.unpickler import Ignored
from ..checkpoint import latest
from ..checkpoint._format import manifest, tree
from ..checkpoint._format.archives import Trust
from ..checkpoint._format.reader import Reader
from ..errors import EMAError
from . import fingerprints, trainer_folders, weight_files
from .stored import Stored, ValuesReader, in_memory, leaves_of
from .weight_files import ModelFiles


def _is_root(path: Location) -> bool:
    return any(name.startswith("step-") for name in filesystem.children(path))


def root_in(path: Location) -> Location:
    """Return `path`, or the root of ours inside a trainer's checkpoint or output folder."""
    if _is_root(path):
        return path
    root = trainer_folders.last_checkpoint(path) / trainer_folders.ROOT
    return root if _is_root(root) else path


def locate(path: Location, prefers_checkpoint: bool = False) -> Location:
    """Return the DCP folder, the file or the model folder that `path` stands for.

    A root stands for its latest checkpoint, and a trainer's checkpoint for ours inside it. If a
    run's folder has both checkpoints and a saved model, it stands for the model, unless
    `prefers_checkpoint` is set.
    """
    present = filesystem.children(path)
    if not present or manifest.is_checkpoint(present):
        return path
    may_be_a_saved_model = not prefers_checkpoint and not _is_root(path / trainer_folders.ROOT)
    if may_be_a_saved_model and weight_files.find_in_folder(path, present):
        return path
    root = root_in(path)
    if root == path:
        return latest(root) or trainer_folders.last_checkpoint(path)
    fingerprints.refuse_stale_root(root)
    return latest(root) or root.parent


def open_located(path: Location) -> Stored:
    present = filesystem.children(path)
    if not present and filesystem.is_file(path):
        return _open_file(path)
    if not manifest.is_checkpoint(present) and (
        files := weight_files.find_in_folder(path, present)
    ):
        return open_model_folder(path, files)
    return Reader(path, Trust.UNTRUSTED)  # if it is no checkpoint either, this says what it is


def open_state(state: object, name: str) -> ValuesReader:
    """Open nested containers that are in memory. Messages call them `name`."""
    try:
        limits.check_containers(state)
    except ValueError as error:
        raise ValueError(f"{name} cannot be searched: {error}. Pass only the average.") from None
    return ValuesReader(name, {path: in_memory(tree.flat(path), v) for path, v in leaves_of(state)})


def open_model_folder(folder: Location, files: ModelFiles) -> ValuesReader:
    parts = [_open_file(folder / name) for name in files.names]
    stored = ValuesReader(folder, {path: lazy for part in parts for path, lazy in part.items()})
    stored.unreadable = {key for part in parts for key in part.unreadable}
    stored.position = parts[0].position
    if filesystem.is_file(folder / "config.json"):
        config = weight_files.json_object(folder / "config.json")
        stored.config_step = config.get("optimization_step")
    return stored


def _open_file(file: Location) -> ValuesReader:
    if file.suffix.lower() == ".safetensors":
        values = weight_files.safetensors_values(file)
        stored = ValuesReader(file, {(key,): lazy for key, lazy in values.items()})
        stored.position = step_metadata.position_in(read_header(file).metadata)
        return stored
    try:
        return _open_pickle(file)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # a pickle can raise anything
        raise EMAError(
            f"{file} is no file of plain weights ({cause(error)}). Save its tensors as "
            ".safetensors."
        ) from error


def _open_pickle(file: Location) -> ValuesReader:
    values, unreadable = {}, set()
    for path, value in leaves_of(weight_files.unpickled(file)):
        key = tree.flat(path)
        if _is_unreadable(value):
            unreadable.add(key)
            value = None
        elif isinstance(value, Tensor):
            limits.check_tensor_size(key, value.numel(), value.untyped_storage().nbytes())
        values[path] = in_memory(key, value)
    stored = ValuesReader(file, values)
    stored.unreadable = unreadable
    return stored


def _is_unreadable(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.layout != torch.strided or value.is_meta or value.is_nested
    return isinstance(value, Ignored)  # it may have been a config, or a tensor of a subclass
