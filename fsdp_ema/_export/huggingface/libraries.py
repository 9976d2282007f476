"""Filling in the `ModelFolder` of a model from a Hugging Face library, or of any other module.

None of those libraries is imported unless the model comes from it.
"""

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from ..._base.dtypes import dtype_name
from ..._base.messages import listing
from ..._core.torch import module_internals
from ..source import Spec
from . import configs, fsdp_subclasses, hub_mixin, recording, transformers_4
from .adapters import averaged_adapter_name, describe_adapter
from .conversion import Recipe, renaming_recipe
from .folder import ModelFolder, dtype_fields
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


class _CachedRecipe(NamedTuple):
    """The recipe by which transformers converts a model's keys, and the specs it was made for."""

    specs: dict[str, Spec]
    recipe: Recipe


# Each save needs the recipe, and for a mixture of experts it takes seconds to record.
_recipe_cache: WeakKeyDictionary[nn.Module, _CachedRecipe] = WeakKeyDictionary()


def kept_in_float32(model: nn.Module, keys: Iterable[str]) -> dict[str, list[str]]:
    """Return the `keys` that `from_pretrained` keeps in float32 when asked for a 16-bit dtype.

    The result goes by the name of that dtype. A dtype is missing if no module has a rule for it.
    """
    patterns: dict[str, list[str]] = {"float16": [], "bfloat16": []}
    for path, module in model.named_modules():
        # Both lists have globs, which may match anywhere in a key after this module's path.
        for_both_dtypes = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
        for_float16 = list(getattr(module, "_keep_in_fp32_modules", None) or ())
        if not for_both_dtypes and not for_float16:
            continue
        if is_library_class(module, "diffusers", "ModelMixin"):
            # In diffusers, `_keep_in_fp32_modules` has whole words, and holds for any dtype.
            for_both_dtypes = [_whole_word_pattern(name) for name in for_float16]
            for_float16 = []
        prefix = module_internals.without_wrappers(path)
        patterns["float16"] += _key_patterns(prefix, for_both_dtypes + for_float16)
        patterns["bfloat16"] += _key_patterns(prefix, for_both_dtypes)

    keys = list(keys)
    kept = {}
    for dtype, dtype_patterns in patterns.items():
        if dtype_patterns:
            matcher = re.compile("|".join(dtype_patterns))
            kept[dtype] = [key for key in keys if matcher.match(key)]
    return kept


def _whole_word_pattern(word: str) -> str:
    """Return a regular expression for `word` with a dot or an end of the key on each side."""
    return rf"(?<![^.]){re.escape(word)}(?![^.])"


def _key_patterns(path: str, globs: list[str]) -> list[str]:
    """Return a regular expression for each glob, to match keys under `path` that contain it.

    Only `*` is translated. The rest of a glob is read as a regular expression.
    """
    # A dot must follow the path, so that "encoder" does not stand for "encoder_2".
    start = rf"{re.escape(path)}(?=\.)" if path else ""
    return [f"{start}.*{glob.replace('*', '.*')}" for glob in globs]


def describe(
    model: nn.Module, specs: Mapping[str, Spec] | None, tracked: Collection[str]
) -> ModelFolder:
    """Return the folder in which the library of `model` would store it.

    Args:
        specs: The model's whole state dict. With None, the caller's keys are written as they are,
            and only the config comes from the library.
        tracked: The names that the average tracks. They tell which adapter to export.
    """
    with fsdp_subclasses.without_fsdp_subclasses(model):
        folder = _describe_by_library(model, specs, tracked)
        _warn_of_custom_saving_code(folder, model)
    folder.float32 = kept_in_float32(model, specs or ())
    return folder


def _describe_by_library(
    model: Any, specs: Mapping[str, Spec] | None, tracked: Collection[str]
) -> ModelFolder:
    """Return the folder of the model's library, or a generic one. The first check to pass wins."""
    if has_adapter(model) and specs is not None:
        return describe_adapter(model, averaged_adapter_name(model, tracked), specs, tracked)
    if is_library_class(model, "peft", "PeftModel"):
        model = model.get_base_model()  # the keys are the caller's, and the config is the base's

    if defined_by(model, "save_pretrained") == "huggingface_hub.ModelHubMixin":
        return hub_mixin.describe(model, specs)
    if is_library_class(model, "transformers", "PreTrainedModel"):
        return _describe_transformers_model(model, specs)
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


def _warn_of_custom_saving_code(folder: ModelFolder, model: nn.Module) -> None:
    """Add a warning if the model has a saving method that an export does not stand in for."""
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
    """Add a warning if `model` is a wrapper that shares the config of a model inside it.

    The wrapper's folder then looks like the inner model's, but has other keys.
    """
    config = getattr(model, "config", None)
    if config is None:
        return
    # The outermost module that has this config and can save itself counts as the config's owner.
    for path, module in model.named_modules():
        if not defined_by(module, "save_pretrained"):
            continue
        if getattr(module, "config", None) is not config:
            continue
        if module is not model:
            prefix = module_internals.without_wrappers(path)
            folder.add_warning(
                f"config.json is that of the {type(module).__name__} at {prefix!r}, but the "
                f"keys are those of the {type(model).__name__} around it, so from_pretrained() "
                "may not find the weights. Average the inner model, or rename the keys with "
                "transform=."
            )
        return


def _describe_transformers_model(model: Any, specs: Mapping[str, Spec] | None) -> ModelFolder:
    """Return the folder that `PreTrainedModel.save_pretrained` would write."""
    from transformers.dynamic_module_utils import custom_object_save

    model_class = type(model)
    config = copy.deepcopy(model.config)
    config.architectures = [model_class.__name__]
    for name in dtype_fields(vars(config)):
        setattr(config, name, dtype_name(model.dtype))
    generation_config = None
    if transformers_4.is_in_use():
        generation_config = transformers_4.prepare_configs(model, config)

    def write_config(path: str) -> None:
        if getattr(model_class, "_auto_class", None):  # a custom model, whose code is saved too
            custom_object_save(model, path, config=config)
        config.save_pretrained(path)

    files = files_written_by(write_config) | generation_config_file(model, generation_config)
    folder = ModelFolder(files=files, config_has_dtype=True)
    if transformers_4.index_has_parameter_count():
        folder.index = {"total_parameters": model.num_parameters()}
    if specs is not None:
        folder.conversion = _transformers_recipe(model, specs)
    return folder


def _transformers_recipe(model: Any, specs: Mapping[str, Spec]) -> Recipe:
    """Return the recipe by which transformers makes its files' tensors from the model's."""
    if transformers_4.is_in_use():
        return renaming_recipe(transformers_4.sources_by_saved_key(model, specs))

    from transformers.core_model_loading import revert_weight_conversion

    saved_specs = _specs_that_transformers_saves(model, specs)
    cached = _recipe_cache.get(model)
    if cached is None or cached.specs != saved_specs:
        recipe = recording.record(partial(revert_weight_conversion, model), saved_specs)
        _recipe_cache[model] = _CachedRecipe(saved_specs, recipe)
    return _recipe_cache[model].recipe


def _specs_that_transformers_saves(model: Any, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Return `specs` without the model's declared ties, and without the keys that it never saves.

    `from_pretrained` makes the declared ties again. A key is dropped for a declared tie only if its
    tensor really is tied.
    """
    dropped = set()
    declared_ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    for key, tied_to in declared_ties.items():
        if key in specs and tied_to in specs and specs[key].tie == specs[tied_to].tie:
            dropped.add(key)
    dropped.update(model._keys_to_ignore_on_save or ())
    return {key: spec for key, spec in specs.items() if key not in dropped}
