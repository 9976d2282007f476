"""The folder of a peft adapter: which keys go into it, under which names, with which config.

The model may be a `PeftModel`, or a model of transformers or diffusers after `add_adapter()`. In
this file, `specs` describes the model's whole state dict, and `tracked` has the names that the
average tracks.
"""

import copy
import json
from collections.abc import Collection, Mapping
from typing import Any
from unittest.mock import patch

from torch import Tensor

from ..._base.messages import listing
from ...errors import EMAError
from ..source import Spec
from . import fsdp_subclasses, recording, transformers_4
from .conversion import Recipe
from .folder import ModelFolder
from .model_info import files_written_by, generation_config_file, is_library_class


def averaged_adapter_name(model: Any, tracked: Collection[str]) -> str:
    """Return the name of the adapter to export: the averaged one, or of several, the active one."""
    # An adapter's name is one of the dotted words in the names of its tensors.
    tracked_words: set[str] = set()
    for tensor_name in tracked:
        tracked_words.update(tensor_name.split("."))
    candidates = [name for name in model.peft_config if name in tracked_words]
    if not candidates:
        candidates = list(model.peft_config)

    if len(candidates) > 1:
        active = model.active_adapters  # a property in peft, and a method in the other libraries
        if callable(active):
            active = active()
        active_candidates = [name for name in candidates if name in active]
        if len(active_candidates) != 1:
            raise EMAError(
                f"The EMA averages the adapters {listing(candidates)}, and a folder holds one. "
                "Choose it with set_adapter() before each export."
            )
        return active_candidates[0]
    return candidates[0]


def adapter_keys(model: Any, specs: Mapping[str, Spec], tracked: Collection[str]) -> set[str]:
    """Return the model's keys that go into the folder of any of its adapters."""
    keys: set[str] = set()
    with fsdp_subclasses.without_fsdp_subclasses(model):
        for name in model.peft_config:
            folder = describe_adapter(model, name, specs, tracked)
            keys.update(folder.sources() or ())
    return keys


def describe_adapter(
    model: Any, name: str, specs: Mapping[str, Spec], tracked: Collection[str]
) -> ModelFolder:
    """Return the folder that the model's library would write for the adapter `name`."""
    is_peft_model = is_library_class(model, "peft", "PeftModel")
    is_diffusers_model = is_library_class(model, "diffusers", "ModelMixin")
    # transformers gives its keys the prefix that they would have in a `PeftModel`.
    prefix = "" if is_peft_model or is_diffusers_model else "base_model.model."

    # A shallow copy, because a deep one would change the order in which peft writes the config's
    # sets.
    config = copy.copy(model.peft_config[name])
    recipe = _record_adapter(model, name, specs, prefix)
    if is_library_class(model, "transformers", "PreTrainedModel") and transformers_4.is_in_use():
        recipe["keys"] = transformers_4.with_saved_adapter_keys(model, recipe["keys"])
    folder = ModelFolder("adapter_model", can_shard=False, conversion=recipe)
    folder.left_out = _averages_left_out(model, folder, specs, tracked)

    if is_diffusers_model:
        # diffusers keeps the adapter's config in the header of the weight file.
        folder.stem = "pytorch_lora_weights"
        folder.metadata = {"lora_adapter_metadata": json.dumps(config.to_dict(), default=sorted)}
    elif is_peft_model:
        folder.files = _peft_model_files(model, config)
    else:
        folder.files = files_written_by(config.save_pretrained) | generation_config_file(model)
    return folder


def _record_adapter(model: Any, name: str, specs: Mapping[str, Spec], prefix: str) -> Recipe:
    """Return the recipe by which peft picks and renames an adapter's keys, each after `prefix`.

    See [Note: conversions].
    """
    from peft import get_peft_model_state_dict

    config = model.peft_config[name]
    base_name = config.base_model_name_or_path
    # If peft knew the base model's name, it would ask the hub whether the vocabulary has grown. So
    # we hide the name, and answer that question from local files.
    with patch.object(config, "base_model_name_or_path", None):
        save_embeddings = True if _has_resized_vocabulary(model, base_name) else "auto"

        def convert(state: dict[str, object]) -> dict[str, Tensor]:
            picked = get_peft_model_state_dict(
                model, state, name, save_embedding_layers=save_embeddings
            )
            return {prefix + key: value for key, value in picked.items()}

        return recording.record(convert, specs)


def _has_resized_vocabulary(model: Any, base_name: str | None) -> bool:
    """Return whether the model's vocabulary size differs from that of its base model.

    The base model's config is read from its folder or from the local cache.
    """
    if not base_name:
        return False
    try:
        base_config = type(model.config).from_pretrained(base_name, local_files_only=True)
        base_size = base_config.get_text_config().vocab_size
        return bool(base_size != model.config.get_text_config().vocab_size)
    except (OSError, ValueError, TypeError, AttributeError):
        return False  # the base model is not to be found, or is not a language model


def _averages_left_out(
    model: Any, folder: ModelFolder, specs: Mapping[str, Spec], tracked: Collection[str]
) -> list[str]:
    """Return the tracked keys of the base model whose tensors are not in the adapter's folder."""
    # Compare by `Spec.tie`, so that a tied tensor counts as written under all of its names.
    written = {specs[key].tie for key in folder.sources() or ()}
    left_out = []
    for key in tracked:
        if key not in specs or specs[key].tie in written:
            continue
        belongs_to_an_adapter = any(word in model.peft_config for word in key.split("."))
        if not belongs_to_an_adapter:
            left_out.append(key)
    return left_out


def _peft_model_files(model: Any, config: Any) -> dict[str, str]:
    """Return the model card and the config, as `PeftModel.save_pretrained` writes them.

    `config` is a copy of the adapter's config, and is changed here.
    """
    base = model.get_base_model()
    config.inference_mode = True
    if config.base_model_name_or_path is None:
        config.base_model_name_or_path = vars(base).get("name_or_path") or None

    auto_mapping = None
    if not config.task_type:
        base_class = type(base)
        auto_mapping = {
            "base_model_class": base_class.__name__,
            "parent_library": base_class.__module__,
        }

    def write(path: str) -> None:
        model.create_or_update_model_card(path)
        config.save_pretrained(path, auto_mapping_dict=auto_mapping)

    return files_written_by(write)
