"""The measurements of `fsdp-ema inspect`: sizes, models, averages, distances and bad values.

The `TypedDict`s here are what `--json` prints.
"""

import math
import shlex
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, NoReturn, TypedDict

import torch
from tqdm import tqdm

from .._base.dtypes import dtype_name
from .._comm import health
from .._core.torch import finiteness, tensors
from .._export.source import LazyValues
from .._process import report
from .._weights import checkpoint_keys, checkpoint_weights, selection, without_a_model
from .._weights.checkpoint_keys import is_at_or_under
from .._weights.checkpoint_weights import StoredAverage, read_counter
from .._weights.stored import Stored
from ..errors import EMAError


class Sizes(TypedDict):
    """The totals of a set of tensors."""

    tensors: int
    values: int
    bytes: int
    dtypes: list[str]


class ModelReport(Sizes):
    """The report on one state dict."""

    is_average: bool  # as a trainer's model files are under `save_only_model`
    command: str | None  # the command line that writes these weights to a file, if any can


class AverageReport(Sizes):
    """The report on one average. A tied tensor counts once."""

    # Only our averages record these four. For a foreign average they are None or empty.
    step: int | None
    num_updates: int | None
    last_decay: float | None
    settings: Mapping[str, object]

    model_key: str | None  # the key of its live weights, if they are stored
    distance: float | None  # the L2 distance from the live weights, if that is finite
    relative_distance: float | None  # the distance over the norm of the live weights
    command: str | None  # the command line that writes the average to a file, if any can


class Report(TypedDict):
    """The report on one checkpoint."""

    path: str
    step: int | None
    tags: list[str]
    keys: dict[str, Sizes]  # by each key at the top level
    models: dict[str, ModelReport]
    averages: dict[str, AverageReport]
    not_finite: dict[str, dict[str, int]]  # by flat key, the counts of "nan" and of "inf"


class _LiveModel(NamedTuple):
    """The stored model of an average."""

    key: str
    values: LazyValues  # by the keys of its state dict, and also by the names of its tensors


class _Distance(NamedTuple):
    """The fields `distance` and `relative_distance` of an `AverageReport`."""

    absolute: float | None = None
    relative: float | None = None


def _sizes(stored: Stored, flat_keys: Iterable[str]) -> Sizes:
    """Return the totals of the tensors among `flat_keys`."""
    sizes: Sizes = {"tensors": 0, "values": 0, "bytes": 0, "dtypes": []}
    dtype_names = set()
    for flat_key in flat_keys:
        spec = stored.spec(flat_key)
        if spec is None:
            continue
        values = math.prod(spec.shape)
        sizes["tensors"] += 1
        sizes["values"] += values
        sizes["bytes"] += values * spec.dtype.itemsize
        dtype_names.add(dtype_name(spec.dtype))
    sizes["dtypes"] = sorted(dtype_names)
    return sizes


def _command(stored: Stored, key: str, is_average: bool) -> str | None:
    """Return a command line that writes the weights at `key`, or None if it would be refused.

    The line has `--tracked-only` only if it would be refused without that flag.
    """
    for tracked_only in (False, True):
        try:
            # Drop the warnings here. The command gives them when it is run.
            with warnings.catch_warnings(record=True):
                selected = selection.select(
                    stored, key, None, tracked_only=tracked_only, expects_average=is_average
                )
        except EMAError:
            continue
        has_only_tensors = all(lazy.spec.dtype for lazy in selected.values.values())
        out = "out.safetensors" if has_only_tensors else "out.pt"
        if is_average:
            words = ["fsdp-ema", "export", f"{stored.path}", out, "--key", key]
        else:
            words = ["fsdp-ema", "merge", f"{stored.path}", "--out", out, "--key", key]
        if tracked_only:
            words.append("--tracked-only")
        return shlex.join(words)
    return None


def _live_model(stored: Stored, average: StoredAverage) -> _LiveModel | None:
    """Return an average's model, or None unless one is stored with all its tensors and shapes."""
    try:
        model_key = checkpoint_weights.model_key_of(stored, average, is_needed=True)
        if not model_key:
            return None
        by_key = checkpoint_weights.model_values(stored, model_key)
    except EMAError:
        return None
    by_tensor_name = {lazy.spec.tie: lazy for lazy in by_key.values()}
    live = by_key | by_tensor_name
    for info in average.tensor_infos.values():
        name = info.names[0]
        spec = stored.spec(average.flat_keys[name])
        if name not in live or spec is None or live[name].spec.shape != spec.shape:
            return None
    return _LiveModel(model_key, live)


def _distance(
    stored: Stored,
    average: StoredAverage,
    names: list[str],
    live: LazyValues,
    bar: "tqdm[NoReturn]",
) -> _Distance:
    """Read the average's tensors with these `names`, and return their distance from `live`."""
    totals = torch.zeros(3, dtype=torch.float64, device="cpu")
    for name in names:
        tensor = stored.value(average.flat_keys[name])
        is_buffer = average.tensor_infos[name].buffer
        totals += health.squared_distance(tensor, live[name].read(), is_buffer)
        bar.update(tensor.nbytes)
    squared_distance, squared_live_norm, _ = totals.tolist()
    if not math.isfinite(squared_distance):  # JSON has no NaN
        return _Distance()
    relative = math.sqrt(squared_distance / squared_live_norm) if squared_live_norm else None
    return _Distance(math.sqrt(squared_distance), relative)


def _average_report(stored: Stored, average: StoredAverage, bar: "tqdm[NoReturn]") -> AverageReport:
    """Return the report on `average`. This reads the average and its live weights."""
    # A tied tensor counts once, by its first name.
    names = sorted({info.names[0] for info in average.tensor_infos.values()})
    flat_keys = [average.flat_keys[name] for name in names]
    model = _live_model(stored, average)
    distance = _distance(stored, average, names, model.values, bar) if model else _Distance()
    meta = average.meta
    return {
        "step": read_counter(stored, average.key, "step") if meta else None,
        "num_updates": read_counter(stored, average.key, "num_updates") if meta else None,
        "last_decay": meta.last_decay if meta else None,
        "settings": meta.settings if meta else {},
        **_sizes(stored, flat_keys),
        "model_key": model.key if model else None,
        "distance": distance.absolute,
        "relative_distance": distance.relative,
        "command": _command(stored, average.key, is_average=True),
    }


def _model_reports(stored: Stored, average_keys: Collection[str]) -> dict[str, ModelReport]:
    """Return the report on each state dict that is not reported among the `average_keys`."""
    live_keys = checkpoint_keys.live_model_keys(stored)
    reports: dict[str, ModelReport] = {}
    for key in checkpoint_keys.model_keys(stored):
        # A foreign average looks like a model, and so may the marked container around it.
        contains_an_average = any(is_at_or_under(inner, key) for inner in average_keys)
        if key in average_keys or (contains_an_average and key not in live_keys):
            continue
        sizes = _sizes(stored, checkpoint_keys.names_at(stored, key).values())
        is_average = selection.kind_of_model(stored, key) is selection.Kind.AVERAGE
        command = _command(stored, key, is_average)
        reports[key] = {**sizes, "is_average": is_average, "command": command}
    return reports


def _count_nonfinite(stored: Stored, bar: "tqdm[NoReturn]") -> dict[str, dict[str, int]]:
    """Return the counts of NaNs and infinities of each tensor that has any, by flat key.

    This reads every piece of a DCP folder, and so also checks every checksum there.
    """
    counts_by_key: dict[str, dict[str, int]] = {}
    for flat_key, chunk, nbytes in stored.each_piece():
        if chunk is not None and finiteness.find_nonfinite(chunk):
            counts = counts_by_key.setdefault(flat_key, {"nan": 0, "inf": 0})
            for (segment,) in tensors.zip_segments(chunk):
                wide = segment.to(tensors.widest_dtype(segment))
                counts["nan"] += int(wide.isnan().sum())
                counts["inf"] += int(wide.isinf().sum())
        bar.update(nbytes)
    return counts_by_key


def _top_level_sizes(stored: Stored) -> dict[str, Sizes]:
    """Return the totals of the value or the container at each key of the top level."""
    sizes = {}
    for key in stored.top_keys():
        flat_keys = [key] if key in stored else stored.under(key).values()
        sizes[key] = _sizes(stored, flat_keys)
    return sizes


def make_report(stored: Stored) -> Report:
    """Read all of `stored`, and return the report on it."""
    average_keys = without_a_model.average_keys(stored)
    averages = [checkpoint_weights.stored_average(stored, key) for key in average_keys]
    # The progress bar counts everything once, and then each average again for its distance.
    bytes_to_read = stored.nbytes
    for average in averages:
        bytes_to_read += _sizes(stored, average.flat_keys.values())["bytes"]
    with report.progress(bytes_to_read, "reading") as bar:
        not_finite = _count_nonfinite(stored, bar)
        average_reports = {each.key: _average_report(stored, each, bar) for each in averages}
    model_reports = _model_reports(stored, average_reports.keys())
    return {
        "path": f"{stored.path}",
        "step": stored.step,
        "tags": stored.manifest.tags if stored.manifest else [],
        "keys": _top_level_sizes(stored),
        "models": model_reports,
        "averages": average_reports,
        "not_finite": not_finite,
    }
