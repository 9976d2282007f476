"""What `fsdp-ema inspect` measures: sizes, models, averages, distances and bad values.

The records here are what `--json` prints.
"""

import math
import shlex
import warnings
from collections.abc import Iterable, Mapping
from typing import NoReturn, TypedDict

import torch
from tqdm import tqdm

from .._base.dtypes import dtype_name
from .._comm import health
from .._core.torch import finiteness, tensors
from .._export.source import Values
from .._process import report
from .._weights import checkpoint_keys, checkpoint_weights, selection, without_a_model
from .._weights.checkpoint_keys import inside, is_at_or_under
from .._weights.checkpoint_weights import StoredAverage
from .._weights.stored import Stored
from ..errors import EMAError


class Sizes(TypedDict):
    tensors: int
    values: int
    bytes: int
    dtypes: list[str]


class ModelReport(Sizes):
    is_average: bool  # as a trainer's model files are under `save_only_model`
    command: str | None  # the one that writes its weights, if any can


class AverageReport(Sizes):
    """What only our own averages record is None or empty for another trainer's."""

    step: int | None
    num_updates: int | None
    last_decay: float | None
    settings: Mapping[str, object]
    model_key: str | None  # where its live weights are
    distance: float | None
    relative_distance: float | None
    command: str | None


class Report(TypedDict):
    path: str
    step: int | None
    tags: list[str]
    keys: dict[str, Sizes]
    models: dict[str, ModelReport]
    averages: dict[str, AverageReport]
    not_finite: dict[str, dict[str, int]]


def _sizes(reader: Stored, keys: Iterable[str]) -> Sizes:
    specs = list(filter(None, map(reader.spec, keys)))
    return {
        "tensors": len(specs),
        "values": sum(math.prod(shape) for shape, _ in specs),
        "bytes": sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs),
        "dtypes": sorted({dtype_name(dtype) for _, dtype in specs}),
    }


def _command(reader: Stored, key: str, is_average: bool) -> str | None:
    """Return the first command for the weights at `key` that would not be refused."""
    start = ["export", f"{reader.path}"] if is_average else ["merge", f"{reader.path}", "--out"]
    for flags in ([], ["--tracked-only"]):
        try:
            with warnings.catch_warnings(record=True):  # the command gives them when it is run
                chosen = selection.select(
                    reader, key, None, tracked_only=bool(flags), expects_average=is_average
                )
        except EMAError:
            continue
        has_only_tensors = all(lazy.spec.dtype for lazy in chosen.values.values())
        out = "out.safetensors" if has_only_tensors else "out.pt"
        return shlex.join(["fsdp-ema", *start, out, "--key", key, *flags])
    return None


def _live_weights(reader: Stored, found: StoredAverage) -> tuple[str | None, Values]:
    """Return the key and the weights of an average's model, if that has all of its tensors."""
    try:
        model_key = checkpoint_weights.own_model_key(reader, found, is_needed=True)
        by_key = checkpoint_weights.model(reader, model_key) if model_key else {}
    except EMAError:
        return None, {}
    by_parameter_name = {lazy.spec.source: lazy for lazy in by_key.values()}
    live = by_key | by_parameter_name
    for info in found.described.values():
        name = info.names[0]
        spec = reader.spec(found.keys[name])
        if name not in live or spec is None or live[name].spec.shape != spec.shape:
            return None, {}
    return model_key, live


def _average(reader: Stored, found: StoredAverage, bar: "tqdm[NoReturn]") -> AverageReport:
    key, all_keys, described, meta, _ = found
    names = sorted({info.names[0] for info in described.values()})  # one for each tied tensor
    keys = {name: all_keys[name] for name in names}
    model_key, live = _live_weights(reader, found)

    distance = relative_distance = None
    if model_key:
        totals = torch.zeros(3, dtype=torch.float64, device="cpu")
        for name in names:
            average = reader.value(keys[name])
            totals += health.squared_distance(average, live[name].read(), described[name].buffer)
            bar.update(average.nbytes)
        squared_distance, squared_norm, _ = totals.tolist()
        if math.isfinite(squared_distance):  # JSON has no NaN
            distance = math.sqrt(squared_distance)
            relative_distance = math.sqrt(squared_distance / squared_norm) if squared_norm else None

    return {
        "step": int(reader.value(inside(key, "step"))) if meta else None,
        "num_updates": int(reader.value(inside(key, "num_updates"))) if meta else None,
        "last_decay": meta.last_decay if meta else None,
        "settings": meta.settings if meta else {},
        **_sizes(reader, keys.values()),
        "model_key": model_key,
        "distance": distance,
        "relative_distance": relative_distance,
        "command": _command(reader, key, is_average=True),
    }


def _model(reader: Stored, key: str) -> ModelReport:
    sizes = _sizes(reader, checkpoint_keys.names_at(reader, key).values())
    is_average = selection.kind_of_model(reader, key) is selection.Kind.AVERAGE
    return {**sizes, "is_average": is_average, "command": _command(reader, key, is_average)}


def _not_finite(reader: Stored, bar: "tqdm[NoReturn]") -> dict[str, dict[str, int]]:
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


def make_report(reader: Stored) -> Report:
    found = [
        checkpoint_weights.average(reader, key) for key in without_a_model.average_keys(reader)
    ]
    to_read = reader.nbytes  # everything once, and then each average again for its distance
    to_read += sum(_sizes(reader, each.keys.values())["bytes"] for each in found)
    with report.progress(to_read, "reading") as bar:
        not_finite = _not_finite(reader, bar)
        averages = {each.key: _average(reader, each, bar) for each in found}

    models, live_models = {}, checkpoint_keys.live_models(reader)
    for key in checkpoint_keys.models(reader):
        # Another trainer's average looks like a model, and is listed among the averages alone.
        holds_an_average = any(is_at_or_under(each, key) for each in averages)
        if key not in averages and (key in live_models or not holds_an_average):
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
