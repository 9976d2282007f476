"""The commands that read a checkpoint and report on it."""

import json
import math
import re
import shlex
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn, TypedDict

import torch
from tqdm import tqdm

from .._average.other_libraries import is_optimizer_state
from .._base import arguments, report, storage, tensors
from .._base.arguments import dtype_name
from .._base.storage.interface import Location
from .._export.weights import Values
from ..checkpoint import manifest, roots, weights
from ..checkpoint.dcp_files import Trust
from ..checkpoint.optimizer import may_be_infinite
from ..checkpoint.reader import Reader
from ..errors import EMAError, NotFinite, cause, listing
from . import inputs

# `fsdp-ema inspect`: sizes, models, averages, their distance from the live weights, bad values.


# These records are what `--json` prints.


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

    for model_key in weights.live_models(reader):
        by_key = weights.model(reader, model_key)
        by_parameter_name = {lazy.spec.source: lazy for lazy in by_key.values()}
        live = by_key | by_parameter_name
        if all(has(live, name) for name in keys):
            return model_key, live
    return None, {}


def _average(reader: Reader, key: str, bar: "tqdm[NoReturn]") -> AverageReport:
    all_keys, described, meta = weights.average(reader, key)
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
            totals += tensors.squared_distance(average, live[name].read(), described[name].buffer)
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
    sizes = _sizes(reader, weights.names_at(reader, key).values())
    return {**sizes, "command": shlex.join(command)}


def _not_finite(reader: Reader, bar: "tqdm[NoReturn]") -> dict[str, dict[str, int]]:
    """It reads every item, and so checks every checksum."""
    found: dict[str, dict[str, int]] = {}
    for key, values, length in reader.each_chunk():
        if values is not None and tensors.flaw(values):
            counts = found.setdefault(key, {"nan": 0, "inf": 0})
            for (part,) in tensors.in_step(values):
                wide = part.to(tensors.widest(part))
                counts["nan"] += int(wide.isnan().sum())
                counts["inf"] += int(wide.isinf().sum())
        bar.update(length)
    return found


def _report(reader: Reader) -> Report:
    foreign = weights.foreign_averages(reader)
    average_keys = [*weights.averages(reader), *foreign]
    to_read = reader.nbytes  # everything once, and then each average again for its distance
    for key in average_keys:
        to_read += _sizes(reader, weights.average(reader, key).keys.values())["bytes"]
    with report.progress(to_read, "reading") as bar:
        not_finite = _not_finite(reader, bar)
        averages = {key: _average(reader, key, bar) for key in average_keys}

    models = {}
    for key in weights.models(reader):
        # Another trainer's average looks like a model, and is listed among the averages alone.
        if not weights.at_or_under(key, foreign):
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


def _describe(sizes: Sizes) -> str:
    if not sizes["tensors"]:
        return "no tensors"
    return (
        f"{sizes['tensors']:,} tensors, {sizes['values']:,} values, "
        f"{tqdm.format_sizeof(sizes['bytes'], 'B')}, {', '.join(sizes['dtypes'])}"
    )


def _distance(average: AverageReport) -> str:
    if not average["model_key"]:
        return "unknown: the checkpoint lacks the live weights"
    if average["distance"] is None:
        return f"not finite: the average or {average['model_key']!r} holds NaN or infinity"
    share = average["relative_distance"]
    of_norm = "" if share is None else f", {share:.3%} of its norm"
    return f"{average['distance']:.4g} from {average['model_key']!r}{of_norm}"


def _average_lines(key: str, average: AverageReport) -> Iterator[str]:
    if average["settings"]:
        yield f"average {key!r}"
        yield (
            f"  step {average['step']}, {average['num_updates']} updates, "
            f"last decay {average['last_decay']}"
        )
        yield "  " + listing(f"{name}={value}" for name, value in average["settings"].items())
    else:
        yield f"average {key!r}, another trainer's"
    yield f"  {_describe(average)}"
    yield f"  distance {_distance(average)}"
    yield f"  $ {average['command']}"


def _lines(found: Report) -> Iterator[str]:
    heading = [found["path"]]
    if found["step"] is not None:
        heading.append(f"saved at step {found['step']}")
    heading += [f"tagged {tag!r}" for tag in found["tags"]]
    yield ", ".join(heading)

    # A model at the top level would take a line for each of its tensors.
    has_model_at_top = weights.TOP in found["models"]
    for key, sizes in found["keys"].items():
        if not (has_model_at_top and sizes["tensors"] == 1):
            yield f"  {key}: {_describe(sizes)}"

    for key, model in found["models"].items():
        yield f"model {key!r}"
        yield f"  {_describe(model)}"
        yield f"  $ {model['command']}"

    for key, average in found["averages"].items():
        yield from _average_lines(key, average)
    if not found["averages"]:
        yield "no averages"

    yield "not finite:" if found["not_finite"] else "all values are finite"
    for key, counts in found["not_finite"].items():
        yield f"  {key}: {counts['nan']} NaN, {counts['inf']} infinite"


def run_inspect(args: Namespace) -> tuple[str, int]:
    found = inputs.with_checkpoint(arguments.path("checkpoint", args.checkpoint), _report)
    text = json.dumps(found, indent=2) if args.json else "\n".join(_lines(found))
    return text, 0


# `fsdp-ema verify`: every checksum of a checkpoint, or of all those in a root.


def _must_be_finite(reader: Reader) -> dict[str, bool]:
    """The keys of weights and optimizer state, and whether each may be a mask of infinities.

    Plain values are left out: a best loss may be anything.
    """
    can_be_mask: dict[str, bool] = {}
    if not reader.finite:  # or the save has looked at the models, and knew their buffers
        for key in weights.models(reader):
            can_be_mask |= dict.fromkeys(weights.names_at(reader, key).values(), True)
    for key in [*weights.averages(reader), *weights.foreign_averages(reader)]:
        keys, described, _ = weights.average(reader, key)
        can_be_mask |= {
            flat: described[name].buffer
            for name, flat in keys.items()
            if not (reader.finite and described[name].buffer)
        }
    for key in filter(is_optimizer_state, reader.keys):
        can_be_mask[key] = may_be_infinite(key)
    return can_be_mask


def _check(path: Location) -> str:
    """A note on a sound checkpoint. It raises for any other."""
    reader = Reader(path, Trust.STRANGER)
    named = re.match(roots.CHECKPOINT + "$", path.name) or re.match(roots.SNAPSHOT, path.name)
    if named and reader.step not in (None, roots.step_in(path.name)):
        raise EMAError(f"Its manifest says step {reader.step}.")
    if reader.finite is False:
        reader.verify()
        raise NotFinite("Its checksums are right, but its model or average is not finite.")
    can_be_mask = _must_be_finite(reader)
    bad: dict[str, None] = {}
    with report.progress(reader.nbytes, path.name) as bar:
        for piece, data in reader.fetch(reader.all_pieces()):
            values = reader.plain_tensor(piece, data) if piece.key in can_be_mask else None
            flaw = None if values is None else tensors.flaw(values)
            if flaw and tensors.shows_divergence(flaw, can_be_mask[piece.key]):
                bad[piece.key] = None
            bar.update(len(data))
    if bad:
        raise NotFinite(f"Its checksums are right, but {listing(bad)} is not finite.")
    if not reader.manifest:
        return f"ok, as far as can be told with no {manifest.NAME}"
    return "ok"


def _checkpoints_in(root: Location) -> dict[Location, bool]:
    """Each finished checkpoint, and whether it has a manifest. One that lost it is to be named."""
    present = storage.children(root)
    found = {}
    for name in sorted(present, key=lambda name: (roots.step_in(name), name)):
        is_folder = present[name] is None
        if not is_folder or name.startswith("."):
            continue
        files = storage.children(root / name)
        if manifest.NAME in files:
            found[root / name] = True
        elif any(map(manifest.is_ours, files)) and roots.UNFINISHED + name not in present:
            found[root / name] = False
    return found


def run_verify(args: Namespace) -> tuple[str, int]:
    path = arguments.path("checkpoint", args.checkpoint)
    found = {path: not inputs.was_pruned(path)}
    if not manifest.is_checkpoint(storage.children(path)):
        found = _checkpoints_in(inputs.root_in(path))
        if not found:
            Reader(path, Trust.STRANGER)  # says what `path` is instead
    lines, status = [], 0
    for each, had_manifest in found.items():
        try:
            lines.append(f"{each}: {_check(each)}")
        except (EMAError, OSError) as error:
            if had_manifest and inputs.was_pruned(each):
                lines.append(f"{each}: pruned while it was being read")
                if each == path:  # in a root, that is only a running job's retention
                    status = 1
            else:
                lines.append(f"{each}: FAILED. {cause(error)}")
                status = 1
    return "\n".join(lines), status
