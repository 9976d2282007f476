"""`ModelFolder`: the record of a model folder's file names, configs and keys."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._base.dtypes import dtype_name
from ...errors import EMAError
from ..file_names import STEMS, stem_of

# The entry of `ModelFolder.metadata` that holds the folder's warnings, one on each line.
_WARNINGS = "fsdp_ema.warnings"


@dataclass
class ModelFolder:
    """What a model's library expects in a folder.

    A checkpoint's manifest stores these fields, and every release passes them to its own
    `ModelFolder`. So add no field: earlier releases would take the manifest for damaged.
    """

    stem: str = "model"
    can_shard: bool = True
    files: dict[str, str] = field(default_factory=dict)  # the configs and code, by name
    conversion: dict[str, Any] | None = None  # see `conversion`
    metadata: dict[str, str] = field(default_factory=dict)  # see `header` and `warnings`
    index: dict[str, Any] = field(default_factory=dict)  # for the index of the shards
    config_has_dtype: bool = False
    left_out: list[str] = field(default_factory=list)  # averaged, but no part of an adapter
    # The model's keys that stay in float32, by the name of the dtype that is asked.
    float32: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # It may come from an untrusted checkpoint, and must not lead out of the folder.
        if self.stem not in STEMS or not all(re.fullmatch(r"\w[\w.+ -]*", n) for n in self.files):
            raise EMAError(f"A model's folder cannot have {[self.stem, *self.files]}. Pass --like.")

    @property
    def index_name(self) -> str:
        return f"{self.stem}.safetensors.index.json"

    @property
    def header(self) -> dict[str, str]:
        """The metadata for each weight file."""
        return {key: value for key, value in self.metadata.items() if key != _WARNINGS}

    @property
    def warnings(self) -> list[str]:
        """What the folder lacks. These are given when it is written, not when it is described."""
        return self.metadata.get(_WARNINGS, "").splitlines()

    def add_warning(self, message: str) -> None:
        self.metadata[_WARNINGS] = "\n".join([*self.warnings, message])

    def sources(self) -> set[str] | None:
        """The keys of the model that go into the files, or None for all."""
        steps = self.conversion["steps"] if self.conversion else ()
        return {step for step in steps if isinstance(step, str)} or None

    def texts(self, dtype: torch.dtype | None) -> dict[str, str]:
        """`files`, for weights that are cast to `dtype`."""
        if not (dtype and self.config_has_dtype):
            return self.files
        config = json.loads(self.files["config.json"])
        config["torch_dtype" if "torch_dtype" in config else "dtype"] = dtype_name(dtype)
        return self.files | {"config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}

    def conflicting_files(self, present: Iterable[str]) -> list[str]:
        """The files among `present` that a library would load in place of ours, or over them."""
        if self.stem in ("adapter_model", "pytorch_lora_weights"):
            return []  # an adapter may lie beside its base
        # diffusers loads LoRA weights only when it is asked to.
        fine = (self.stem, None, *["pytorch_lora_weights"] * (self.stem != "model"))
        older = ["diffusion_pytorch_model.bin"] * (self.stem == "model") + ["adapter_model.bin"]
        return sorted(name for name in present if stem_of(name) not in fine or name in older)
