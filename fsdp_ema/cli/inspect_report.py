"""What `fsdp-ema inspect` measures: sizes, models, averages, distances and bad values.

The records here are what `--json` prints.
"""

import math
import shlex
from collections.abc import Iterable, Mapping
from typing import NoReturn, TypedDict

import torch
from tqdm import tqdm

from .._base.dtypes import dtype_name
from .._comm import health
from .._core.torch import finiteness, tensors
from .._export.source import Values
from .._process import report
from .._weights import checkpoint_keys, checkpoint_weights
from ..checkpoint._format.reader import Reader


class Sizes(TypedDict):
    tensors: int
    values: int
    bytes: int
    dtypes: list[str]


class ModelReport(Sizes):
    command: str  # the one that writes its weights


class AverageReport(Sizes):
    """What only our own averages record is None or empty for another trainer's."""

    step: int | None
    num_updates: int | None
    last_decay: float | None
    settings: Mapping[str, object]
    model_key: str | None  # where its live weights are
    distance: float | None
    relative_distance: float | None
    command: str


class Report(TypedDict):
    path: str
    step: int | None
    tags: list[str]
    keys: dict[str, Sizes]
    models: dict[str, ModelReport]
    averages: dict[str, AverageReport]
    not_finite: dict[str, dict[str, int]]


def _sizes(reader: Reader, keys: Iterable[str]) -> Sizes:
    specs = list(filter(None, map(reader.spec, keys)))
    return {
        "tensors": len(specs),
        "values": sum(math.prod(shape) for shape, _ in specs),
        "bytes": sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs),
        "dtypes": sorted({dtype_name(dtype) for _, dtype in specs}),
    }


def _live_weights(reader: Reader, keys: Mapping[str, str]) -> tuple[str | None, Values]:
    """The model that has all of an average's tensors. `keys` has the stored key of each name."""

    def has(live: Values, name: str) -> bool:
        spec = reader.spec(keys[name])
        return name in live and spec is not None and live[name].spec.shape == spec.shape

    for model_key in checkpoint_keys.live_models(reader):
        by_key = checkpoint_weights.model(reader, model_key)
        by_parameter_name = {lazy.spec.source: lazy for lazy in by_key.values()}
        live = by_key | by_parameter_name
        if all(has(live, name) for name in keys):
            return model_key, live
    return None, {}


def _average(reader: Reader, key: str, bar: "tqdm[NoReturn]") -> AverageReport:
    all_keys, described, meta = checkpoint_weights.average(reader, key)
    names = sorted({info.names[0] for info in described.values()})  # one for each tied tensor
    keys = {name: all_keys[name] for name in names}
    model_key, live = _live_weights(reader, keys)

    distance = relative_distance = None
    command = ["fsdp-ema", "export", f"{reader.path}", "out.safetensors", "--key", key]
    if model_key:
        command += "--model-key", model_key
        totals = torch.zeros(3, dtype=torch.float64, device="cpu")
        for name in names:
            average = reader.value(keys[name])
            totals += health.squared_distance(average, live[name].read(), described[name].buffer)
            bar.update(average.nbytes)
        squared_distance, squared_norm, _ = totals.tolist()
        if math.isfinite(squared_distance):  # JSON has no NaN
            distance = math.sqrt(squared_distance)
            relative_distance = math.sqrt(squared_distance / squared_norm) if squared_norm else None
    elif meta and not meta.whole_model:
        command.append("--tracked-only")

    return {
        "step": int(reader.value(f"{key}.step")) if meta else None,
        "num_updates": int(reader.value(f"{key}.num_updates")) if meta else None,
        "last_decay": meta.last_decay if meta else None,
        "settings": meta.settings if meta else {},
        **_sizes(reader, keys.values()),
        "model_key": model_key,
        "distance": distance,
        "relative_distance": relative_distance,
        "command": shlex.join(command),
    }


def _model(reader: Reader, key: str) -> ModelReport:
    command = ["fsdp-ema", "merge", f"{reader.path}", "--out", "out.safetensors", "--key", key]
    sizes = _sizes(reader, checkpoint_keys.names_at(reader, key).values())
    return {**sizes, "command": shlex.join(command)}


def _not_finite(reader: Reader, bar: "tqdm[NoReturn]") -> dict[str, dict[str, int]]:
    """It reads every item, and so checks every checksum."""
    found: dict[str, dict[str, int]] = {}
    for key, values, length in reader.each_chunk():
        if values is not None and finiteness.find_nonfinite(values):
            counts = found.setdefault(key, {"nan": 0, "inf": 0})
            for (part,) in tensors.zip_segments(values):
                wide = part.to(tensors.widest(part))
                counts["nan"] += int(wide.isnan().sum())
                counts["inf"] += int(wide.isinf().sum())
        bar.update(length)
    return found


def make_report(reader: Reader) -> Report:
    foreign = checkpoint_keys.foreign_averages(reader)
    average_keys = [*checkpoint_keys.averages(reader), *foreign]
    to_read = reader.nbytes  # everything once, and then each average again for its distance
    for key in average_keys:
        to_read += _sizes(reader, checkpoint_weights.average(reader, key).keys.values())["bytes"]
    with report.progress(to_read, "reading") as bar:
        not_finite = _not_finite(reader, bar)
        averages = {key: _average(reader, key, bar) for key in average_keys}

    models = {}
    for key in checkpoint_keys.models(reader):
        # Another trainer's average looks like a model, and is listed among the averages alone.
        if not checkpoint_keys.at_or_under(key, foreign):
            models[key] = _model(reader, key)

    top_level = {}
    for key in reader.top_keys():
        top_level[key] = _sizes(reader, [key] if key in reader else reader.under(key).values())
    return {
        "path": f"{reader.path}",
        "step": reader.step,
        "tags": reader.manifest.tags if reader.manifest else [],
        "keys": top_level,
        "models": models,
        "averages": averages,
        "not_finite": not_finite,
    }
