"""The folder of a model that saves itself through huggingface_hub's `PyTorchModelHubMixin`.

Copies of that mixin, such as LeRobot's, have the same layout. No saving code of the model itself
is run. Such code would read the live shards, and may talk to other ranks or to the network. But a
folder is described on rank 0 alone, and in every `checkpoint.save`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._base.messages import listing
from ..source import Spec
from . import configs
from .conversion import renaming_recipe
from .folder import ModelFolder
from .model_info import defined_by, files_written_by


def describe(model: Any, specs: Mapping[str, Spec] | None) -> ModelFolder:
    """Return the folder that the mixin would write. With `specs=None`, every key is kept."""
    folder = ModelFolder(can_shard=False)  # the mixin's `from_pretrained` reads no index
    if specs is not None:
        _keep_one_name_of_each_tie(folder, specs)

    config = _find_config(model)
    configs.add_config(folder, config)
    _warn_of_lost_arguments(folder, model, config)

    # Only the mixin's own model card is written, because a subclass's card may be validated online.
    # The model opens without a card.
    if defined_by(model, "generate_model_card") == "huggingface_hub.ModelHubMixin":
        card = model.generate_model_card()
        folder.files |= files_written_by(lambda path: card.save(Path(path, "README.md")))
    return folder


def _find_config(model: object) -> object:
    """Return the settings from which `from_pretrained` builds the model, or None."""
    config_attribute = getattr(model, "config", None)
    saver = defined_by(model, "_save_pretrained")
    has_custom_saver = saver != "huggingface_hub.PyTorchModelHubMixin"
    if has_custom_saver and hasattr(config_attribute, "save_pretrained"):
        return config_attribute  # as in LeRobot, whose config adds the policy's type

    # The mixin records those arguments of the constructor that JSON can hold.
    recorded_arguments = getattr(model, "_hub_mixin_config", None)
    takes_config = "config" in getattr(model, "_hub_mixin_init_parameters", ())
    if recorded_arguments is None and (has_custom_saver or takes_config):
        return config_attribute
    return recorded_arguments


def _warn_of_lost_arguments(folder: ModelFolder, model: Any, config: object) -> None:
    """Add a warning about the constructor's arguments that config.json cannot bring back.

    `from_pretrained` hands the values of config.json to the constructor as they are. So an argument
    is lost if it was turned into text, or if the mixin did not record it.
    """
    lost = configs.fields_written_as_text(config)
    is_recorded_arguments = config is getattr(model, "_hub_mixin_config", None)
    if is_recorded_arguments and isinstance(config, dict):
        parameters = list(model._hub_mixin_init_parameters.items())  # noqa: SLF001
        for name, parameter in parameters[1:]:  # the first is `self`
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not is_variadic and name not in config and name != "config":
                lost.append(name)
    if lost:
        folder.add_warning(
            f"config.json cannot hold {listing(lost, most=20)} as the model has them. Pass them "
            "to from_pretrained(), or the model may differ from the exported one."
        )


def _keep_one_name_of_each_tie(folder: ModelFolder, specs: Mapping[str, Spec]) -> None:
    """Have `folder` store each tied tensor once, as safetensors' `save_model` does.

    The name that sorts first is kept. The file's header maps each other name to that one.
    """
    kept_keys: dict[str, str] = {}  # by `Spec.tie`, which tied keys share
    for key in sorted(specs):
        kept_key = kept_keys.setdefault(specs[key].tie, key)
        if kept_key != key:
            folder.metadata[key] = kept_key
    if len(kept_keys) < len(specs):
        folder.conversion = renaming_recipe({key: key for key in kept_keys.values()})
