"""`ModelFolder`: the record of a model folder's file names, configs and keys."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._base.dtypes import dtype_name
from ...errors import EMAError
from ..file_names import STEMS, stem_of

# The key in `ModelFolder.metadata` that holds the folder's warnings, one on each line.
_WARNINGS_KEY = "fsdp_ema.warnings"
# The name of a file directly in a folder: it has no separator, and does not start with a dot.
_PLAIN_FILE_NAME = re.compile(r"\w[\w.+ -]*")


def dtype_fields(config: Collection[str]) -> list[str]:
    """Return the fields in which a transformers config has the weights' dtype, or should get it.

    transformers 4.56 renamed the field. An older release keeps both if it reads a newer config.
    """
    present = [name for name in ("torch_dtype", "dtype") if name in config]
    return present if present else ["dtype"]


@dataclass
class ModelFolder:
    """A description of the folder that a model's library expects: all but the weights' values.

    A checkpoint's manifest stores these fields, and every release passes them to its own
    `ModelFolder`. So add no field: earlier releases would take the manifest for damaged.

    Attributes:
        stem: How the names of the weight files start; one of `STEMS`.
        can_shard: Whether the library can open weights that are split over several files.
        files: The text of the other files, such as configs and code, by name.
        conversion: The recipe that makes the files' tensors from the model's, or None if they are
            written as they are. See [Note: conversions].
        metadata: The metadata for each weight file, plus the warnings. Read it through `header`
            and `warnings`.
        index: The metadata for the index, if there are several weight files.
        config_has_dtype: Whether config.json names the weights' dtype, and so must follow a cast.
        left_out: The keys that are averaged, but are no part of the adapter in this folder.
        float32: The model's keys that stay in float32, by the name of the dtype that is asked for.
    """

    stem: str = "model"
    can_shard: bool = True
    files: dict[str, str] = field(default_factory=dict)
    conversion: dict[str, Any] | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    index: dict[str, Any] = field(default_factory=dict)
    config_has_dtype: bool = False
    left_out: list[str] = field(default_factory=list)
    float32: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The names may come from an untrusted checkpoint, and must not lead out of the folder.
        if self.stem not in STEMS or not all(map(_PLAIN_FILE_NAME.fullmatch, self.files)):
            raise EMAError(f"A model's folder cannot have {[self.stem, *self.files]}. Pass --like.")

    @property
    def index_name(self) -> str:
        return f"{self.stem}.safetensors.index.json"

    @property
    def header(self) -> dict[str, str]:
        """The metadata for the header of each weight file."""
        return {key: value for key, value in self.metadata.items() if key != _WARNINGS_KEY}

    @property
    def warnings(self) -> list[str]:
        """The messages about what the folder lacks.

        They are given when the folder is written, not when it is described.
        """
        return self.metadata.get(_WARNINGS_KEY, "").splitlines()

    def add_warning(self, message: str) -> None:
        self.metadata[_WARNINGS_KEY] = "\n".join([*self.warnings, message])

    def sources(self) -> set[str] | None:
        """Return the keys of the model that go into the files, or None for all of them."""
        if not self.conversion:
            return None
        keys = {step for step in self.conversion["steps"] if isinstance(step, str)}
        return keys if keys else None

    def texts(self, dtype: torch.dtype | None) -> dict[str, str]:
        """Return `files`, with config.json adjusted for weights that are cast to `dtype`."""
        if not dtype or not self.config_has_dtype:
            return self.files
        config = json.loads(self.files["config.json"])
        for name in dtype_fields(config):
            config[name] = dtype_name(dtype)
        return self.files | {"config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}

    def conflicting_files(self, present: Iterable[str]) -> list[str]:
        """Return the `present` files that a library would load in place of ours, or over them."""
        if self.stem in ("adapter_model", "pytorch_lora_weights"):
            return []  # an adapter may share a folder with its base model

        harmless_stems = [self.stem, None]  # None stands for any file without a known stem
        conflicting_pickles = ["adapter_model.bin"]
        if self.stem == "model":
            conflicting_pickles.append("diffusion_pytorch_model.bin")
        else:
            # diffusers loads LoRA weights only when it is asked to.
            harmless_stems.append("pytorch_lora_weights")

        conflicting = []
        for name in present:
            if stem_of(name) not in harmless_stems or name in conflicting_pickles:
                conflicting.append(name)
        return sorted(conflicting)
