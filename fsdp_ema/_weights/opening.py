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
from .stored import Stored, ValuesReader, as_lazy_value, leaves_of
from .weight_files import ModelFiles


def _is_root(path: Location) -> bool:
    return any(name.startswith("step-") for name in filesystem.children(path))


def root_in(path: Location) -> Location:
    """Return our root inside a trainer's checkpoint or output folder, or else `path` itself."""
    if _is_root(path):
        return path
    root = trainer_folders.last_checkpoint(path) / trainer_folders.ROOT_NAME
    return root if _is_root(root) else path


def locate(path: Location, prefers_checkpoint: bool = False) -> Location:
    """Return the DCP folder, the file or the model folder that `path` stands for.

    A root stands for its latest checkpoint, and a trainer's output folder for its last checkpoint.
    A trainer's checkpoint stands for our checkpoint inside it, or else for its own model files.

    If a run's folder has both checkpoints and a saved model, it stands for the model, unless
    `prefers_checkpoint` is set.
    """
    listing = filesystem.children(path)
    if not listing or manifest.is_checkpoint(listing):  # a file has no listing
        return path
    # A folder with our root in it is a trainer's checkpoint, where the root goes before the model.
    may_be_a_saved_model = not prefers_checkpoint and not _is_root(path / trainer_folders.ROOT_NAME)
    if may_be_a_saved_model and weight_files.find_in_folder(path, listing):
        return path

    root = root_in(path)
    is_inside_a_trainers_checkpoint = root != path
    if is_inside_a_trainers_checkpoint:
        fingerprints.refuse_stale_root(root)
    if checkpoint := latest(root):
        return checkpoint
    if is_inside_a_trainers_checkpoint:
        return root.parent
    return trainer_folders.last_checkpoint(path)


def open_located(path: Location) -> Stored:
    """Open the file, the model folder or the DCP folder at `path`, which `locate` has returned."""
    listing = filesystem.children(path)
    if not listing and filesystem.is_file(path):
        return _open_file(path)
    if not manifest.is_checkpoint(listing):
        files = weight_files.find_in_folder(path, listing)
        if files is not None:
            return open_model_folder(path, files)
    # If the path is no checkpoint either, the reader's error says what is there.
    return Reader(path, Trust.UNTRUSTED)


def open_state(state: object, name: str) -> ValuesReader:
    """Open nested containers that are in memory. Messages call them `name`."""
    try:
        limits.check_containers(state)
    except ValueError as error:
        raise ValueError(f"{name} cannot be searched: {error}. Pass only the average.") from None
    values = {path: as_lazy_value(tree.flat(path), value) for path, value in leaves_of(state)}
    return ValuesReader(name, values)


def open_model_folder(folder: Location, files: ModelFiles) -> ValuesReader:
    """Open the weight `files` of a model folder as one set of weights."""
    opened_files = [_open_file(folder / name) for name in files.names]
    values = {}
    for opened in opened_files:
        values.update(opened.lazy_values())
    stored = ValuesReader(folder, values)
    for opened in opened_files:
        stored.unreadable |= opened.unreadable
    stored.position = opened_files[0].position
    if filesystem.is_file(folder / "config.json"):
        config = weight_files.read_json_object(folder / "config.json")
        stored.config_step = config.get("optimization_step")
    return stored


def _open_file(file: Location) -> ValuesReader:
    """Open a .safetensors file. A file with any other suffix is taken for one of `torch.save`."""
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
    """Open a `torch.save` file. An unreadable value in it is refused only if it is asked for."""
    values = {}
    unreadable = set()
    for path, value in leaves_of(weight_files.unpickle(file)):
        flat_key = tree.flat(path)
        if _is_unreadable(value):
            unreadable.add(flat_key)
            value = None
        elif isinstance(value, Tensor):
            limits.check_tensor_size(flat_key, value.numel(), value.untyped_storage().nbytes())
        values[path] = as_lazy_value(flat_key, value)
    stored = ValuesReader(file, values)
    stored.unreadable = unreadable
    return stored


def _is_unreadable(value: object) -> bool:
    """Return whether `value` is a tensor with no plain values, or an object that was not built."""
    if isinstance(value, Tensor):
        return value.layout != torch.strided or value.is_meta or value.is_nested
    # The unpickler has skipped this object. It may have been a config, or a tensor of a subclass.
    return isinstance(value, Ignored)
