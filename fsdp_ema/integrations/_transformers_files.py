"""The files that our transformers trainer writes and reads, next to those of transformers itself.

transformers saves each checkpoint as a folder `checkpoint-N`. We add up to three things to it:

- The subfolder `EMA_FOLDER`, a root for `checkpoint.save` with the averages and the live weights.
- A marker file, which says that the folder's model files hold the average.
- A record of fingerprints of the trainer's files, which shows if another run saves over them.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from torch import nn
from transformers import Trainer, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from .. import checkpoint
from .._base.locations import Location
from .._comm import collective
from .._core.average.holder import average_of
from .._core.model.scan import Scan, unwrap
from .._export.averaged_state import ExportOptions, ModelValues
from .._export.export import Export
from .._export.huggingface import adapters, model_info
from .._export.source import specs_of
from .._weights import fingerprints, trainer_folders
from ..checkpoint._format.reader import Reader
from ..ema import EMA

EMA_FOLDER = trainer_folders.ROOT_NAME
# The key of the live weights in the checkpoint under `EMA_FOLDER`.
LIVE_KEY = trainer_folders.LIVE_KEY
_MARKER_TEXT = "The model in this folder is the average of the trained weights.\n"


def live_weights_to_save(ema: EMA) -> nn.Module | dict[str, object]:
    """Return the value to save under `LIVE_KEY`.

    This is the model itself. For a model with a peft adapter, it is a state dict that leaves out
    the frozen base, and has only the adapter's tensors and the tracked tensors.
    """
    average = average_of(ema)
    scan = average.scan()
    model = scan.parts[0]
    if not model_info.has_adapter(model):
        return model
    state = scan.state_dict()
    adapter_keys = adapters.adapter_keys(model, specs_of(state), average.tensors)
    return {
        key: value for key, value in state.items() if key in adapter_keys or key in average.tensors
    }


def find_saved_state(folder: str) -> tuple[Location | None, list[str]]:
    """Return the path and the top-level keys of what we have stored in the checkpoint `folder`.

    If we have stored nothing there, the path is None and there are no keys.
    """
    path = checkpoint.latest(Path(folder, EMA_FOLDER))
    keys = list(Reader(path).top_keys()) if path else []
    return path, keys


def load_live_weights(model: nn.Module, folder: str) -> None:
    """Collective. Load the live weights that we have stored in the checkpoint `folder`, if any.

    If we have stored none, the trainer's own model files count as the live weights.
    """
    path = checkpoint.latest(Path(folder, EMA_FOLDER))
    if path is None:
        return
    reader = Reader(path)
    if not reader.has(LIVE_KEY):
        return
    fingerprints.refuse_stale_root(path.parent)
    destination: object = unwrap(model)
    was_saved_as_a_model = LIVE_KEY in reader.models.sources
    if not was_saved_as_a_model:
        # `live_weights_to_save` gave a state dict without the frozen base. Load only its keys.
        saved = reader.under(LIVE_KEY)
        destination = {key: each for key, each in Scan(model).state_dict().items() if key in saved}
    checkpoint.load({LIVE_KEY: destination}, path)


def remove_stale_averages(folder: Path, step: int) -> None:
    """Delete our subfolder from a checkpoint that is about to be overwritten with the model alone.

    Otherwise a later load would take the earlier run's weights from there.
    """
    if (folder / EMA_FOLDER / f"step-{step}").is_dir():
        # With `save_on_each_node`, another node may delete the same files first.
        with suppress(FileNotFoundError):
            shutil.rmtree(folder / EMA_FOLDER)


def mark_model_files(folder: Path, are_the_average: bool) -> None:
    """Write or delete the marker file, before the trainer saves a checkpoint in `folder`.

    The `fsdp-ema` command and `load_weights` read the marker, to tell an averaged model from a live
    model.
    """
    # Any earlier record has the fingerprints of files that are about to be overwritten.
    (folder / fingerprints.RECORD_FILE).unlink(missing_ok=True)
    marker = folder / trainer_folders.AVERAGE_MARKER
    if are_the_average:
        folder.mkdir(parents=True, exist_ok=True)
        marker.write_text(_MARKER_TEXT)
    else:
        marker.unlink(missing_ok=True)


def record_fingerprints(folder: Path) -> None:
    """Record fingerprints of the files just saved, so that a later overwrite can be detected."""
    with suppress(OSError):  # the checkpoint is complete without the record
        (folder / fingerprints.RECORD_FILE).write_text(fingerprints.record_for(folder))


def is_checkpoint(folder: str, output_dir: str) -> bool:
    """Return whether `folder` is a trainer's checkpoint, and not only a saved model.

    A checkpoint of `save_only_model` has no subfolder of ours, but it has the trainer's state file.
    """
    if checkpoint.latest(Path(folder, EMA_FOLDER)):
        return True
    # In `output_dir` the state file proves nothing, because `save_state()` writes one there, next
    # to a saved model.
    is_output_dir = Path(folder).resolve() == Path(output_dir).resolve()
    return Path(folder, TRAINER_STATE_NAME).exists() and not is_output_dir


def step_of(folder: str) -> int:
    """Return the trainer's step at which the checkpoint `folder` was saved."""
    state_file = Path(folder, TRAINER_STATE_NAME)
    return TrainerState.load_from_json(str(state_file)).global_step


def saves_whole_weights(trainer: Trainer) -> bool:
    """Return whether a trainer with FSDP gathers full state dicts, and not sharded ones."""
    return "FULL_STATE_DICT" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)


def export_as_it_stands(model: nn.Module, folder: str, ema: EMA) -> None:
    """Collective. Write the weights that the model holds now as a folder for `from_pretrained`.

    No values are taken from `ema`. It only tells the export which tensors are tracked.
    """
    with collective.call("Trainer.save_model", None) as ranks:
        scan = ranks.together(lambda: Scan(model), f"export to {folder}")
        tracked_names = average_of(ema).tensors.keys() & scan.by_name.keys()
        source = ModelValues(scan, {}, averaged=tracked_names)
        options = ExportOptions(dtype=None, tracked_only=False, transform=None)
        export = Export(ranks, source, folder, max_shard_size="5GB", options=options)
        export.write(ranks)
