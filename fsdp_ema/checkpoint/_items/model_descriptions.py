"""The record that a save makes of its models, so that the command can export without their code."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._base.messages import cause
from ..._core.model.scan import Scan
from ..._export.huggingface import libraries
from ..._export.huggingface.folder import ModelFolder
from ..._export.source import Spec
from .._format.manifest import Models


class CapturedModel(NamedTuple):
    """A model that a save has met, as an item or as the model of an average."""

    scan: Scan
    state: dict[str, Any]  # the model's state dict
    # The names of the tensors that are averaged, or for a model item, of those that are trained.
    # They tell which adapter of a peft model is to be exported.
    tracked: frozenset[str]


class StageModel(NamedTuple):
    """The keys of a model's state dict that one pipeline stage has."""

    sources: dict[str, str | None]  # as in `Models.sources`
    specs: dict[str, Spec]


def _key_of_averaged_model(
    averaged: Scan, models: Mapping[str, CapturedModel], averages: Mapping[str, Scan]
) -> str | None:
    """Return the key under which the state has the model of an average, or None if it has none.

    `averaged` is the scan of that model. If the model is a submodule of a saved model, the result
    is the submodule's flat key, such as "model.encoder".
    """
    for key, model in models.items():
        if key in averages:
            continue  # an average's key has no live weights
        if model.scan.parts == averaged.parts:
            return key
        # Look for the averaged model's first tensor in this model, under a longer name.
        first_entry = averaged.entries[0]
        suffix = f".{first_entry.name}"
        for name, entry in model.scan.by_name.items():
            if entry.tensor is first_entry.tensor and name.endswith(suffix):
                return f"{key}.{name.removesuffix(suffix)}"
    return None


def _describe_folder(model: CapturedModel, specs: Mapping[str, Spec]) -> dict[str, object]:
    """Return the fields of the `ModelFolder` that the model's library wants, or else its error."""
    try:
        return vars(libraries.describe(model.scan.parts[0], specs, model.tracked))
    except Exception as error:  # the library's own code has failed, which must not cost a save
        return {"error": cause(error)}


def describe_models(
    models: Mapping[str, CapturedModel],
    averages: Mapping[str, Scan],
    stages: Sequence[Mapping[str, StageModel]],
) -> Models:
    """Return the manifest's record of the models, for all pipeline stages together.

    All the mappings go by the key that a model or an average has in the state.

    Args:
        models: This rank's models, including the model of each average.
        averages: The scan of each average's model.
        stages: The part of each model that each pipeline stage has.
    """
    described = Models()
    for key, scan in averages.items():
        described.model_of_average[key] = _key_of_averaged_model(scan, models, averages)

    specs: dict[str, dict[str, Spec]] = {}
    for stage in stages:
        for key, stage_model in stage.items():
            described.sources.setdefault(key, {}).update(stage_model.sources)
            specs.setdefault(key, {}).update(stage_model.specs)

    # A model and its average mostly need the same folder, and a library is slow to describe one. So
    # the result is cached, by the module's id and the tracked names.
    folders: dict[tuple[int, frozenset[str]], dict[str, object]] = {}
    # Models come before averages, so that an average's folder can be compared with its model's.
    for key in sorted(models, key=lambda key: key in averages):
        model = models[key]
        cache_key = (id(model.scan.parts[0]), model.tracked)
        if cache_key not in folders:
            folders[cache_key] = _describe_folder(model, specs[key])
        folder = folders[cache_key]
        # A folder is not recorded if it is the default, or if an average's model has the same one.
        model_key = described.model_of_average.get(key) or ""
        is_recorded_for_model = folder == described.libraries.get(model_key)
        if folder != vars(ModelFolder()) and not is_recorded_for_model:
            described.libraries[key] = folder
    return described
