"""The folder of a peft adapter: which keys go into it, under which names, with which config."""

import copy
import json
from collections.abc import Collection, Mapping
from typing import Any
from unittest.mock import patch

from ..._base.messages import listing
from ...errors import EMAError
from ..source import Spec
from . import fsdp_subclasses, recording
from .folder import ModelFolder
from .model_info import files_written_by, generation_config_file, is_library_class


def _has_new_vocabulary(model: Any, base_name: str | None) -> bool:
    """Whether the embeddings were resized. The base's config is in its folder or the cache."""
    if not base_name:
        return False
    try:
        base = type(model.config).from_pretrained(base_name, local_files_only=True)
        return bool(base.get_text_config().vocab_size != model.config.get_text_config().vocab_size)
    except (OSError, ValueError, TypeError, AttributeError):  # no base, or no language model
        return False


def averaged_adapter_name(model: Any, tracked: Collection[str]) -> str:
    words = {word for name in tracked for word in name.split(".")}
    names = [name for name in model.peft_config if name in words] or list(model.peft_config)
    if len(names) > 1:
        active = model.active_adapters
        active = active() if callable(active) else active
        if len(chosen := [name for name in names if name in active]) != 1:
            raise EMAError(
                f"The EMA averages the adapters {listing(names)}, and a folder holds one. "
                "Choose it with set_adapter() before each export."
            )
        names = chosen
    return names[0]


def adapter_keys(model: Any, specs: Mapping[str, Spec], tracked: Collection[str]) -> set[str]:
    """The keys that go into the folder of any of the model's adapters."""
    with fsdp_subclasses.without_fsdp_subclasses(model):
        folders = [describe_adapter(model, name, specs, tracked) for name in model.peft_config]
    return {key for folder in folders for key in folder.sources() or ()}


def describe_adapter(
    model: Any, name: str, specs: Mapping[str, Spec], tracked: Collection[str]
) -> ModelFolder:
    from peft import get_peft_model_state_dict

    is_peft, is_diffusers = (
        is_library_class(model, "peft", "PeftModel"),
        is_library_class(model, "diffusers", "ModelMixin"),
    )
    prefix = "" if is_peft or is_diffusers else "base_model.model."

    def pick(embeddings: bool | str) -> dict[str, Any]:
        def convert(state: dict[str, Any]) -> dict[str, Any]:
            picked = get_peft_model_state_dict(model, state, name, save_embedding_layers=embeddings)
            return {prefix + key: value for key, value in picked.items()}

        return recording.record(convert, specs)

    # A deep copy would change the order in which peft writes the config's sets.
    config = copy.copy(model.peft_config[name])
    # peft would ask the hub whether the vocabulary has grown, if it knew the base model's name.
    with patch.object(model.peft_config[name], "base_model_name_or_path", None):
        notes = pick(_has_new_vocabulary(model, config.base_model_name_or_path) or "auto")
    kept = {specs[step].source for step in notes["steps"] if isinstance(step, str)}
    folder = ModelFolder("adapter_model", can_shard=False, conversion=notes)
    folder.left_out = [
        key
        for key in tracked
        if key in specs
        and specs[key].source not in kept
        and set(key.split(".")).isdisjoint(model.peft_config)
    ]
    if is_diffusers:
        folder.stem = "pytorch_lora_weights"
        folder.metadata = {"lora_adapter_metadata": json.dumps(config.to_dict(), default=sorted)}
        return folder
    if not is_peft:
        folder.files = files_written_by(config.save_pretrained) | generation_config_file(model)
        return folder
    base = model.get_base_model()
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or (
        vars(base).get("name_or_path") or None
    )
    mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}

    def write(path: str) -> None:
        model.create_or_update_model_card(path)
        config.save_pretrained(path, auto_mapping_dict=None if config.task_type else mapping)

    folder.files = files_written_by(write)
    return folder
