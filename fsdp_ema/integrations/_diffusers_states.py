"""Going on from the average that diffusers' `EMAModel` has saved in a state folder of accelerate.

diffusers' scripts save that average as a model folder, such as `unet_ema`. Its `config.json` is the
model's config, with the average's settings and its count `optimization_step` added.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from .._core.average.holder import average_of
from .._storage import filesystem
from .._weights import marks, weight_files
from ..config import parse
from ..ema import EMA
from ..errors import EMAError, warn


def is_average_of_such_a_model(folder: Path, model: nn.Module) -> bool:
    """Return whether `folder` has the config that `EMAModel` saves for a model of this class."""
    if not (folder / "config.json").is_file():
        return False
    config = weight_files.read_json_object(folder / "config.json")
    class_names = [each.__name__ for each in type(model).__mro__]  # FSDP2 makes a subclass
    return "optimization_step" in config and config.get("_class_name") in class_names


def averages_in(state_folder: Path, model: nn.Module) -> list[Path]:
    """Return the folders of `EMAModel` in `state_folder` that may be averages of `model`.

    The config alone is no proof, because a model that was fine-tuned from an average keeps the
    count in its config. So the folder's name must say "average" too.
    """
    marked = [folder for folder in sorted(state_folder.iterdir()) if marks.is_marked(folder.name)]
    return [folder for folder in marked if is_average_of_such_a_model(folder, model)]


def load(ema: EMA, folder: Path) -> None:
    """Load the weights and the count in `folder`, and warn if `ema` has other settings."""
    try:
        if not weight_files.find_in_folder(folder, filesystem.children(folder)):
            raise EMAError("It has no file of weights.")
        ema.load_weights(folder)
    except (EMAError, ValueError) as error:
        raise EMAError(
            f"{folder} is an average of diffusers' EMAModel, which cannot be used. {error} To do "
            "without it, move it out of the state folder."
        ) from error

    theirs = weight_files.read_json_object(folder / "config.json")
    if theirs.get("min_decay") and not theirs.get("use_ema_warmup"):
        warn(
            f"The average in {folder} has min_decay={theirs['min_decay']}, which our schedule "
            "`rational` lacks. The two differ for as long as the decay is below that."
        )
    config = _as_our_config(theirs)
    saved = parse(config)
    assert saved is not None
    start_step = average_of(ema).settings["start_step"]
    if (saved["decay"], saved["start_step"]) != (ema.decay, start_step):
        warn(
            f"The average in {folder} continues with the settings in the code: {ema.decay!r} and "
            f"start_step={start_step}. To go on as that run did, give prepare_ema() {config}."
        )


def _as_our_config(theirs: Mapping[str, Any]) -> dict[str, object]:
    """Return the config that gives the same average as an `EMAModel` with these settings."""
    start_step = theirs.get("update_after_step", 0)
    decay = {"type": "rational", "max_decay": theirs.get("decay")}
    if not theirs.get("use_ema_warmup"):
        return {"decay": decay, "start_step": start_step + 1}
    decay["type"] = "warmup"
    for key in ("inv_gamma", "power", "min_decay"):
        decay[key] = theirs.get(key)
    return {"decay": decay, "start_step": start_step}
