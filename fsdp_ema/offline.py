"""Making weight files from checkpoints and snapshots, in one process, one tensor at a time."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from . import arguments, kernels, profiles, snapshots, views, weightfiles
from .blend import Blend
from .errors import EMAError, listing
from .views import Lazy, View
from .weightfiles import FolderFormat, Output, Spec


def progress(total: int, doing: str) -> "tqdm[Any]":
    """A bar over `total` bytes, which short work never shows."""
    return tqdm(total=total, desc=doing, unit="B", unit_scale=True, delay=1, leave=False)


def write(view: View, path: Path, dtype: torch.dtype | None, max_shard_size: int) -> None:
    specs = {
        key: spec._replace(dtype=spec.dtype and weightfiles.output_dtype(spec.dtype, dtype))
        for key, (spec, *_) in view.items()
    }
    output = Output(path, specs, max_shard_size, FolderFormat())
    try:
        output.begin()
        with progress(sum(spec.nbytes for spec in specs.values()), path.name) as bar:
            for name, keys in output.files.items():
                whole = {}
                for key in keys:
                    if specs[key].source not in whole:
                        whole[specs[key].source] = _read(key, view[key], specs[key].dtype)
                    bar.update(specs[key].nbytes)
                output.write(name, whole)
        output.commit()
    finally:
        output.discard()


def _read(key: str, lazy: Lazy, dtype: torch.dtype | None) -> Any:
    value = lazy.read()
    if dtype is None:
        return value
    weightfiles.check_values(key, value, dtype, lazy.is_average, lazy.is_buffer)
    return value.to(dtype)


def merge_weights(count: int, weights: Sequence[float] | None, decay: float | None) -> list[float]:
    """Each checkpoint's share. With `decay`, those of an average that starts as the first."""
    if decay is not None:
        decay = arguments.fraction("--decay", decay)
        return [decay ** (count - 1 - at) * (1 - decay if at else 1) for at in range(count)]
    weights = [arguments.positive("A weight", w, or_zero=True) for w in weights or [1] * count]
    if len(weights) != count:
        raise ValueError(
            f"There are {count} checkpoints but {len(weights)} weights. Give one each."
        )
    if not any(weights):
        raise ValueError("All the weights are 0. Give at least one checkpoint a share.")
    return [weight / sum(weights) for weight in weights]


def merged(inputs: Sequence[tuple[Path, View]], weights: Sequence[float]) -> View:
    """The weighted mean of floating-point tensors, and the last input's other values."""
    last_path, last = inputs[-1]
    for path, view in inputs:
        if differing := sorted(view.keys() ^ last.keys()):
            raise EMAError(
                f"{path} and {last_path} do not match: only one has {listing(differing)}. "
                "Merge checkpoints of one model."
            )
        for key, (spec, *_) in view.items():
            if (spec.shape, _averages(spec)) != (last[key].spec.shape, _averages(last[key].spec)):
                raise EMAError(
                    f"{key} is {spec[1:]} in {path} but {last[key].spec[1:]} in {last_path}. "
                    "Merge checkpoints of one model."
                )

    def mean(key: str) -> Tensor:
        anchor = last[key].read()
        blend = Blend(anchor)
        for (_, view), weight in zip(inputs[:-1], weights, strict=False):
            blend.add(view[key].read(), weight)
        result = blend.result()
        # An infinity that the last input lacks is no mask.
        if kernels.flaw(result, result.dtype):
            result.masked_fill_(result.isinf() & ~anchor.isinf(), torch.nan)
        return result

    return {
        key: Lazy(lazy.spec, partial(mean, key), True, True) if _averages(lazy.spec) else lazy
        for key, lazy in last.items()
    }


def _averages(spec: Spec) -> bool:
    return spec.dtype is not None and (spec.dtype.is_floating_point or spec.dtype.is_complex)


def synthesized(directory: Path, sigma_rel: float, step: int | None, tracked_only: bool) -> View:
    """What `PostHocEMA.synthesize(...).export(...)` gives, for the run that wrote last."""
    moments = snapshots.History.last_saved(directory).moments()
    step = moments[-1].step if step is None else arguments.integer("--step", step)
    moments, wanted = snapshots.choose(moments, sigma_rel, step)
    known = [profile for moment in moments for profile in moment.profiles()]
    weights, error = profiles.fit(known, wanted)
    profiles.warn_if_poor(known, wanted, error)
    opened = {each.step: snapshots.Snapshot(each.folder) for each in moments if each.folder}
    terms = [(opened[each.step], label) for each in moments for label in each.gammas]
    last, last_label = terms[-1]
    _, described = views.tracked(last.reader, last_label)

    def mix(name: str) -> Tensor:
        anchor = last.value(name, last_label)
        blend = Blend(anchor)
        for (snapshot, label), weight in reversed([*zip(terms[:-1], weights, strict=False)]):
            blend.add(snapshot.value(name, label), weight)
        return blend.result().to(anchor.dtype)

    sources = last.reader.record["sources"]["model"]
    views.refuse_computed(sources)
    view = {}
    for key, name in sources.items():
        lazy = views.stored_value(*last.find(name, last_label), name)
        if item := described.get(name):
            spec = lazy.spec._replace(dtype=getattr(torch, item["dtype"]))
            view[key] = Lazy(spec, partial(mix, name), True, item["buffer"])
        elif not tracked_only:
            view[key] = lazy
    if not tracked_only:
        for key, inner in last.reader.children("extra").items():
            view[key] = views.stored_value(last.reader, inner, key)
    return view
