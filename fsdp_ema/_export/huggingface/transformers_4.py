"""What `save_pretrained` of transformers 4 does to a model's configs and keys.

transformers 5 has functions for these steps, which an export calls. In transformers 4 the steps are
inside `save_pretrained`, which needs all weights in memory. So this file repeats their effect.
"""

import copy
import inspect
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from ..._core.torch import module_internals
from ..source import Spec

T = TypeVar("T")


def _is_before(release: str) -> bool:
    """Return whether the installed transformers is older than `release`."""
    import transformers
    from packaging.version import Version  # which comes with transformers

    return Version(transformers.__version__) < Version(release)


def is_in_use() -> bool:
    """Return whether the installed transformers is older than 5."""
    return _is_before("5.0.0.dev0")


def index_has_parameter_count() -> bool:
    """Return whether the index of a sharded folder has the entry "total_parameters"."""
    return not _is_before("4.53.0.dev0")


def prepare_configs(model: Any, config: Any) -> Any:
    """Change `config`, a copy of the model's, as a save does. Return the generation config to save.

    Settings for generation move from the config to a copy of the model's generation config.
    """
    if "_attn_implementation_autoset" in vars(config):
        config._attn_implementation_autoset = False  # so that each load chooses anew
    if not model.can_generate():
        return None
    generation_config = copy.deepcopy(model.generation_config)
    for name, value in config._get_non_default_generation_parameters().items():
        setattr(generation_config, name, value)
        setattr(config, name, None)
    return generation_config


def _with_saved_keys(model: Any, state: Mapping[str, T]) -> dict[str, T]:
    """Return a state dict under the keys that a save gives it. Its values may be anything."""
    renames = _renames_to_published_keys(model)
    renamed = {_renamed(key, renames): value for key, value in state.items()}
    for key in model._keys_to_ignore_on_save or ():
        renamed.pop(key, None)
    return model._fix_state_dict_keys_on_save(renamed)


def with_saved_adapter_keys(model: Any, state: Mapping[str, T]) -> dict[str, T]:
    """Return the state dict of an added adapter under the keys that a save gives it.

    An older peft cannot undo the renames of a vision-language model, and would load an untrained
    adapter. So beside such a peft, the keys stay as they are.
    """
    from peft import PeftModel

    can_undo_renames = "key_mapping" in inspect.signature(PeftModel.from_pretrained).parameters
    return _with_saved_keys(model, state) if can_undo_renames else dict(state)


def sources_by_saved_key(model: Any, specs: Mapping[str, Spec]) -> dict[str, str]:
    """Return each key of the weight files, with the key of the model's state dict behind it."""
    sources = _with_saved_keys(model, {key: key for key in specs})
    for key in _keys_that_a_load_ties(model, sources, specs):
        del sources[key]
    return sources


def _renames_to_published_keys(model: Any) -> dict[str, str]:
    """Return the replacement for each pattern, to give a vision-language model its published keys.

    transformers 4.52 rearranged these models, and converts their keys at each load and save. It
    recognizes them by their class names. The model has the mapping for a load, which we reverse.
    """
    from transformers import modeling_utils

    classes = [type(model)] if _is_before("4.53.0.dev0") else type(model).__mro__
    class_names = " ".join(cls.__name__.lower() for cls in classes)
    if not any(name in class_names for name in getattr(modeling_utils, "VLMS", ())):
        return {}
    renames = {}
    for published_pattern, in_model in model._checkpoint_conversion_mapping.items():
        # The pattern r"^model(?!\.visual)" stands for the text "model".
        renames[in_model] = re.sub(r"^\^+|\(.*\)", "", published_pattern)
    return renames


def _renamed(key: str, renames: Mapping[str, str]) -> str:
    """Return `key` after the first of `renames` whose pattern occurs in it."""
    for pattern, replacement in renames.items():
        if re.search(pattern, key):
            return re.sub(pattern, replacement, key)
    return key


def _keys_that_a_load_ties(
    model: Any, sources: Mapping[str, str], specs: Mapping[str, Spec]
) -> list[str]:
    """Return the keys of `sources` that need no place in the files, since `from_pretrained` ties.

    Those are the keys that the model declares as tied, if their tensor really has another key.
    """
    keys_by_tie: dict[str, list[str]] = {}
    for key in sorted(sources):
        keys_by_tie.setdefault(specs[sources[key]].tie, []).append(key)
    patterns = _declared_tie_patterns(model)
    untied_output = _output_weight_that_a_load_leaves_untied(model)

    dropped = []
    for keys in keys_by_tie.values():
        if len(keys) == 1:
            continue
        declared = [key for key in keys if any(re.search(pattern, key) for pattern in patterns)]
        if declared == keys:
            declared.pop()  # the tensor needs one key
        dropped += [key for key in declared if sources[key] != untied_output]
    return dropped


def _declared_tie_patterns(model: Any) -> list[str]:
    """Return the regular expressions for the keys that any of the modules declares as tied."""
    patterns = []
    for path, module in model.named_modules():
        prefix = module_internals.without_wrappers(path)
        for attribute in ("_tied_weights_keys", "_dynamic_tied_weights_keys"):
            for pattern in getattr(module, attribute, None) or ():
                patterns.append(f"{prefix}.{pattern}" if prefix else pattern)
    return patterns


def _output_weight_that_a_load_leaves_untied(model: Any) -> str | None:
    """Return the key of the output layer's weight, if the config says not to tie that weight.

    If the user has tied it all the same, `save_pretrained` drops it, and a load then makes it
    random. An export keeps it.
    """
    if getattr(model.config.get_text_config(decoder=True), "tie_word_embeddings", True):
        return None
    output_layer = model.get_output_embeddings()
    for path, module in model.named_modules():
        if module is output_layer:
            return module_internals.without_wrappers(f"{path}.weight")
    return None
