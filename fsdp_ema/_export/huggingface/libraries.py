"""Filling in the `ModelFolder` of a model from a Hugging Face library, or of any other module.

None of these packages is imported unless the model comes from it.
"""

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from ..._base.dtypes import dtype_name
from ..._base.messages import listing
from ..._core.torch import module_internals
from ..source import Spec
from . import configs, fsdp_subclasses, hub_mixin, recording
from .adapters import averaged_adapter_name, describe_adapter
from .folder import ModelFolder
from .model_info import (
    defined_by,
    files_written_by,
    generation_config_file,
    has_adapter,
    is_library_class,
)

# The classes whose saving methods a folder export stands in for.
_KNOWN_SAVERS = {
    "transformers.PreTrainedModel",
    "diffusers.ModelMixin",
    "peft.PeftModel",
    "huggingface_hub.ModelHubMixin",
    "huggingface_hub.PyTorchModelHubMixin",
}

# How transformers converts each model's keys, with the specs that this was worked out for. For a
# mixture of experts that takes seconds, and each save needs it.
_conversions: WeakKeyDictionary[nn.Module, tuple[object, dict[str, Any]]] = WeakKeyDictionary()


def kept_in_float32(model: nn.Module, keys: Iterable[str]) -> dict[str, list[str]]:
    """The keys that `from_pretrained` loads in float32, by the name of the dtype that is asked."""
    patterns: dict[str, list[str]] = {"float16": [], "bfloat16": []}
    for path, module in model.named_modules():
        always = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
        usually = list(getattr(module, "_keep_in_fp32_modules", None) or ())
        if not always and not usually:
            continue
        # diffusers' names are whole words, and hold for any dtype.
        if is_library_class(module, "diffusers", "ModelMixin"):
            always, usually = [rf"(?<![^.]){re.escape(name)}(?![^.])" for name in usually], []
        start = re.escape(module_internals.without_wrappers(path))
        for dtype, globs in (("float16", always + usually), ("bfloat16", always)):
            patterns[dtype] += [f"{start}.*{glob.replace('*', '.*')}" for glob in globs]
    matchers = {dtype: re.compile("|".join(each)) for dtype, each in patterns.items() if each}
    keys = list(keys)
    return {dtype: list(filter(matcher.match, keys)) for dtype, matcher in matchers.items()}


def describe(model: Any, specs: Mapping[str, Spec] | None, tracked: Collection[str]) -> ModelFolder:
    """How `model`'s own library stores a state dict with these `specs`.

    With None, the keys are the caller's affair, and only the config is the library's.
    """
    with fsdp_subclasses.without_fsdp_subclasses(model):
        folder = _describe(model, specs, tracked)
        _warn_of_own_saving_code(folder, model)
    folder.float32 = kept_in_float32(model, specs or ())
    return folder


def _describe(
    model: Any, specs: Mapping[str, Spec] | None, tracked: Collection[str]
) -> ModelFolder:
    if has_adapter(model) and specs is not None:
        return describe_adapter(model, averaged_adapter_name(model, tracked), specs, tracked)
    if is_library_class(model, "peft", "PeftModel"):
        model = model.get_base_model()
    if defined_by(model, "save_pretrained") == "huggingface_hub.ModelHubMixin":
        return hub_mixin.describe(model, specs)
    if is_library_class(model, "transformers", "PreTrainedModel"):
        return _transformers(model, specs)
    if is_library_class(model, "diffusers", "ModelMixin"):
        files = {model.config_name: model.to_json_string()}
        return ModelFolder("diffusion_pytorch_model", files=files)
    if defined_by(model, "_save_pretrained"):  # a copy of the hub's mixin, or an override of it
        return hub_mixin.describe(model, specs)
    folder = ModelFolder()
    configs.add_config(folder, getattr(model, "config", None))
    if specs is not None:
        _warn_of_borrowed_config(folder, model)
    return folder


def _warn_of_own_saving_code(folder: ModelFolder, model: nn.Module) -> None:
    for method in ("save_pretrained", "_save_pretrained"):
        owner = defined_by(model, method)
        if owner and owner not in _KNOWN_SAVERS:
            folder.add_warning(
                f"{type(model).__name__} has its own {method}(), which an export does not run. "
                f"The folder has {listing(['the weights', *folder.files])}. If that method writes "
                "other files or keys, load the weights into an unsharded model, and call its "
                "save_pretrained()."
            )
            return


def _warn_of_borrowed_config(folder: ModelFolder, model: nn.Module) -> None:
    """The folder of a wrapper that shares its inner model's config looks like that model's."""
    config = getattr(model, "config", None)
    if config is None:
        return
    for path, module in model.named_modules():
        if defined_by(module, "save_pretrained") and getattr(module, "config", None) is config:
            if module is not model:
                prefix = module_internals.without_wrappers(path)
                folder.add_warning(
                    f"config.json is that of the {type(module).__name__} at {prefix!r}, but the "
                    f"keys are those of the {type(model).__name__} around it, so from_pretrained() "
                    "may not find the weights. Average the inner model, or rename the keys with "
                    "transform=."
                )
            return


def _without_ties(model: Any, specs: Mapping[str, Spec]) -> list[str]:
    """`from_pretrained` makes again the ties that the model declares."""
    declared = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    dropped = {
        key
        for key, source in declared
        if key in specs and source in specs and specs[key].source == specs[source].source
    }
    dropped.update(model._keys_to_ignore_on_save or ())
    return [key for key in specs if key not in dropped]


def _transformers(model: Any, specs: Mapping[str, Spec] | None) -> ModelFolder:
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.dynamic_module_utils import custom_object_save

    kind, config = type(model), copy.deepcopy(model.config)
    config.architectures, config.dtype = [kind.__name__], dtype_name(model.dtype)

    def write(folder: str) -> None:
        if getattr(kind, "_auto_class", None):
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)

    folder = ModelFolder(
        files=files_written_by(write) | generation_config_file(model),
        index={"total_parameters": model.num_parameters()},
        config_has_dtype=True,
    )
    if specs is not None:
        kept = {key: specs[key] for key in _without_ties(model, specs)}
        if model not in _conversions or _conversions[model][0] != kept:
            notes = recording.record(partial(revert_weight_conversion, model), kept)
            _conversions[model] = kept, notes
        folder.conversion = _conversions[model][1]
    return folder
