"""The folder of a model that saves itself through huggingface_hub's `PyTorchModelHubMixin`.

Copies of that mixin, such as LeRobot's, have the same layout. No saving code of the model itself
is run. It would read the live shards, and may talk to other ranks or to the network, while a
folder is described on rank 0 alone, and in every `checkpoint.save`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..._base.messages import listing
from ..source import Spec
from . import configs
from .conversion import renaming
from .folder import ModelFolder
from .model_info import defined_by, files_written_by


def describe(model: Any, specs: Mapping[str, Spec] | None) -> ModelFolder:
    folder = ModelFolder(can_shard=False)  # its `from_pretrained` reads no index
    if specs is not None:
        _keep_one_name_of_each_tie(folder, specs)
    configs.add_config(folder, config := _config(model))
    _warn_of_lost_arguments(folder, model, config)
    # A subclass's own card may be validated online. The model opens without one.
    if defined_by(model, "generate_model_card") == "huggingface_hub.ModelHubMixin":
        card = model.generate_model_card()
        folder.files |= files_written_by(lambda path: card.save(Path(path, "README.md")))
    return folder


def _config(model: Any) -> object:
    """Return the settings from which `from_pretrained` builds the model, or None."""
    own_config = getattr(model, "config", None)
    saves_itself = defined_by(model, "_save_pretrained") != "huggingface_hub.PyTorchModelHubMixin"
    if saves_itself and hasattr(own_config, "save_pretrained"):
        return own_config  # as in LeRobot, whose config adds the policy's type
    # The mixin records those arguments of the constructor that JSON can hold.
    arguments = getattr(model, "_hub_mixin_config", None)
    takes_config = "config" in getattr(model, "_hub_mixin_init_parameters", ())
    if arguments is None and (saves_itself or takes_config):
        return own_config
    return arguments


def _warn_of_lost_arguments(folder: ModelFolder, model: Any, config: Any) -> None:
    """`from_pretrained` hands the values of config.json to the constructor as they are."""
    lost = configs.written_as_text(config)
    is_arguments = config is getattr(model, "_hub_mixin_config", None)
    if is_arguments and isinstance(config, dict):
        for name, parameter in list(model._hub_mixin_init_parameters.items())[1:]:  # noqa: SLF001
            is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_named and name not in config and name != "config":
                lost.append(name)
    if lost:
        folder.add_warning(
            f"config.json cannot hold {listing(lost, most=20)} as the model has them. Pass them "
            "to from_pretrained(), or the model may differ from the exported one."
        )


def _keep_one_name_of_each_tie(folder: ModelFolder, specs: Mapping[str, Spec]) -> None:
    """safetensors' `save_model` keeps the name that sorts first, and its header has the others."""
    kept: dict[str, str] = {}  # by the tensor's source
    for key in sorted(specs):
        first = kept.setdefault(specs[key].source, key)
        if first != key:
            folder.metadata[key] = first
    if len(kept) < len(specs):
        folder.conversion = renaming({key: key for key in kept.values()})
