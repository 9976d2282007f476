"""What a save records of its models, so that the command can export them with no model code."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._base.messages import cause
from ..._core.model.scan import Scan
from ..._export.huggingface import libraries
from ..._export.huggingface.folder import ModelFolder
from ..._export.source import Spec
from .._format.manifest import Models


class CapturedModel(NamedTuple):
    scan: Scan
    state: dict[str, Any]
    tracked: frozenset[str]


class StageModel(NamedTuple):
    """The keys of a model's state dict that one pipeline stage has."""

    sources: dict[str, str | None]
    specs: dict[str, Spec]


def _key_of_model(
    wanted: Scan, models: Mapping[str, CapturedModel], averages: Mapping[str, Scan]
) -> str | None:
    """Where the state has the model of an average, which may be a part of a larger one."""
    for key, (scan, _, _) in models.items():
        if key in averages:
            continue
        if scan.parts == wanted.parts:
            return key
        first = wanted.entries[0]
        for name, entry in scan.by_name.items():
            if entry.tensor is first.tensor and name.endswith(f".{first.name}"):
                return f"{key}.{name.removesuffix(f'.{first.name}')}"
    return None


def describe_models(
    models: Mapping[str, CapturedModel],
    averages: Mapping[str, Scan],
    stages: Sequence[Mapping[str, StageModel]],
) -> Models:
    """Return the manifest's record of the `models`, for all pipeline `stages` together.

    `averages` has the scan of each average's model. All of these go by their key in the state.
    """
    described = Models()
    for key, scan in averages.items():
        described.own_model[key] = _key_of_model(scan, models, averages)
    specs: dict[str, dict[str, Spec]] = {}
    for stage in stages:
        for key, model in stage.items():
            described.sources.setdefault(key, {}).update(model.sources)
            specs.setdefault(key, {}).update(model.specs)
    # A model and its average mostly want the same folder, and a library is slow to tell it.
    folders: dict[tuple[int, frozenset[str]], dict[str, object]] = {}
    for key in sorted(models, key=averages.__contains__):
        scan, _, tracked = models[key]
        question = id(scan.parts[0]), tracked
        if question not in folders:
            try:
                folder = libraries.describe(scan.parts[0], specs[key], tracked)
                folders[question] = vars(folder)
            except Exception as error:  # a library's own code, and no reason to lose a save
                folders[question] = {"error": cause(error)}
        is_its_models = folders[question] == described.libraries.get(
            described.own_model.get(key) or ""
        )
        if folders[question] != vars(ModelFolder()) and not is_its_models:
            described.libraries[key] = folders[question]
    return described
