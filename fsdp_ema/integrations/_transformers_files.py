"""What the transformers trainer writes and reads beside the files of transformers itself."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from .. import checkpoint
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

FOLDER, LIVE = trainer_folders.ROOT, trainer_folders.LIVE
_MARKER_TEXT = "The model in this folder is the average of the trained weights.\n"


def live_weights(ema: EMA) -> object:
    """The model; or of a model with an adapter, all but the frozen base."""
    average = average_of(ema)
    scan = average.scan()
    if not model_info.has_adapter(scan.parts[0]):
        return scan.parts[0]
    state = scan.state_dict()
    in_adapter = adapters.adapter_keys(scan.parts[0], specs_of(state), average.tensors)
    return {
        key: value for key, value in state.items() if key in in_adapter or key in average.tensors
    }


def load_live_weights(model: nn.Module, folder: str) -> None:
    path = checkpoint.latest(Path(folder, FOLDER))
    if path is None or not (reader := Reader(path)).has(LIVE):
        return  # the trainer's own files are the live weights
    fingerprints.refuse_stale_root(path.parent)
    live: object = unwrap(model)
    if LIVE not in reader.models.sources:
        saved = reader.under(LIVE)
        live = {key: value for key, value in Scan(model).state_dict().items() if key in saved}
    checkpoint.load({LIVE: live}, path)


def remove_stale_averages(folder: Path, step: int) -> None:
    """Clear a checkpoint that is about to be overwritten, or a load would take the old weights."""
    if (folder / FOLDER / f"step-{step}").is_dir():
        with suppress(FileNotFoundError):  # with `save_on_each_node`, another node may be quicker
            shutil.rmtree(folder / FOLDER)


def mark_model_files(folder: Path, are_the_average: bool) -> None:
    """Leave a note by which the command tells a checkpoint's averaged model from a live one."""
    (folder / fingerprints.RECORD).unlink(missing_ok=True)  # it is of files that are about to go
    marker = folder / trainer_folders.AVERAGE_MARKER
    if are_the_average:
        folder.mkdir(parents=True, exist_ok=True)
        marker.write_text(_MARKER_TEXT)
    else:
        marker.unlink(missing_ok=True)


def record_fingerprints(folder: Path) -> None:
    """Note what was just saved, so that a later overwrite can be detected."""
    with suppress(OSError):  # the checkpoint is whole without the record
        (folder / fingerprints.RECORD).write_text(fingerprints.record_for(folder))


def is_checkpoint(folder: str, output_dir: str) -> bool:
    """Tell a trainer's checkpoint, which may have the model alone, from a saved model."""
    if checkpoint.latest(Path(folder, FOLDER)):
        return True
    # `save_state()` writes a state file into `output_dir`, beside a saved model.
    is_output_dir = Path(folder).resolve() == Path(output_dir).resolve()
    return Path(folder, TRAINER_STATE_NAME).exists() and not is_output_dir


def step_of(folder: str) -> int:
    return TrainerState.load_from_json(str(Path(folder, TRAINER_STATE_NAME))).global_step


def saves_whole_weights(trainer: Any) -> bool:
    return "FULL_STATE_DICT" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)


def export_as_it_stands(model: nn.Module, folder: str, ema: EMA) -> None:
    """Collective. Write the weights that the model holds as a folder for `from_pretrained`."""
    with collective.call("Trainer.save_model", None) as ranks:
        scan = ranks.together(lambda: Scan(model), f"export to {folder}")
        values = ModelValues(
            scan, {}, averaged=average_of(ema).tensors.keys() & scan.by_name.keys()
        )
        options = ExportOptions(dtype=None, tracked_only=False, transform=None)
        Export(ranks, values, folder, "5GB", options).write(ranks)
