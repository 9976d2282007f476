"""`fsdp-ema inspect`: sizes, models, averages, their distance from the live weights, bad values."""

import json
import math
import shlex
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import torch
from tqdm import tqdm

from .._base import arguments, report, tensors
from .._base.arguments import dtype_name
from .._export.weights import Values
from ..checkpoint._read import weights
from ..checkpoint._read.reader import Reader
from ..errors import listing
from . import inputs


def _sizes(reader: Reader, keys: Iterable[str]) -> dict[str, Any]:
    specs = [spec for key in keys if (spec := reader.spec(key))]
    return {
        "tensors": len(specs),
        "values": sum(math.prod(shape) for shape, _ in specs),
        "bytes": sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs),
        "dtypes": sorted({dtype_name(dtype) for _, dtype in specs}),
    }


def _command(name: str, reader: Reader, *flags: str) -> str:
    out = ["--out"] * (name == "merge") + ["out.safetensors"]
    return shlex.join(["fsdp-ema", name, f"{reader.path}", *out, *flags])


def _live_weights(reader: Reader, shapes: dict[str, Any]) -> tuple[str | None, Values]:
    """The model that has all of an average's tensors, by their names."""
    keys = sorted(weights.live_models(reader), key=lambda key: key != "model")
    for key in keys:
        values = weights.model(reader, key)
        live = values | {lazy.spec.source: lazy for lazy in values.values()}
        if all(name in live and live[name].spec[1:2] == (shape,) for name, shape in shapes.items()):
            return key, live
    return None, {}


def _average(reader: Reader, key: str, bar: "tqdm[Any]") -> dict[str, Any]:
    keys, described, meta = weights.average(reader, key)
    names = sorted({item.names[0] for item in described.values()})
    shapes = {name: (reader.spec(keys[name]) or [None])[0] for name in names}
    model_key, live = _live_weights(reader, shapes)
    totals = torch.zeros(3, dtype=torch.float64, device="cpu")
    for name in names if model_key else ():
        average = reader.value(keys[name])
        totals += tensors.squared_distance(average, live[name].read(), described[name].buffer)
        bar.update(average.nbytes)
    apart, size, _ = totals.tolist()
    known = model_key and math.isfinite(apart)  # JSON has no NaN
    flags = ["--model-key", model_key] if model_key else []
    if not model_key and meta and not meta.whole_model:
        flags = ["--tracked-only"]
    return {
        **{n: int(reader.value(f"{key}.{n}")) if meta else None for n in ("step", "num_updates")},
        "last_decay": meta.last_decay if meta else None,
        "settings": meta.settings if meta else {},
        **_sizes(reader, (keys[name] for name in names)),
        "model_key": model_key,
        "distance": math.sqrt(apart) if known else None,
        "relative_distance": math.sqrt(apart / size) if known and size else None,
        "command": _command("export", reader, "--key", key, *flags),
    }


def _not_finite(reader: Reader, bar: "tqdm[Any]") -> dict[str, dict[str, int]]:
    """It reads every item, and so checks every checksum."""
    found: dict[str, dict[str, int]] = {}
    for piece, data in reader.fetch(reader.all_pieces()):
        values = reader.plain_tensor(piece, data)
        if values is not None and tensors.flaw(values):
            counts = found.setdefault(piece.key, {"nan": 0, "inf": 0})
            for (part,) in tensors.in_step(values):
                wide = part.to(tensors.widest(part))
                counts["nan"] += int(wide.isnan().sum())
                counts["inf"] += int(wide.isinf().sum())
        bar.update(len(data))
    return found


def _report(reader: Reader) -> dict[str, Any]:
    keys, averages = [*weights.averages(reader), *weights.foreign_averages(reader)], {}
    size = sum(_sizes(reader, weights.average(reader, key).keys.values())["bytes"] for key in keys)
    with report.progress(reader.nbytes + size, "reading") as bar:
        not_finite = _not_finite(reader, bar)
        for key in keys:
            averages[key] = _average(reader, key, bar)
    models = {
        key: _sizes(reader, weights.names_at(reader, key).values())
        | {"command": _command("merge", reader, "--key", key)}
        for key in weights.models(reader)
        if not any(
            f"{each}.".startswith(f"{key}.") and each not in weights.averages(reader)
            for each in keys
        )
    }
    return {
        "path": f"{reader.path}",
        "step": reader.step,
        "tags": reader.manifest.tags if reader.manifest else [],
        "keys": {
            key: _sizes(reader, [key] if key in reader else reader.under(key).values())
            for key in reader.top_keys()
        },
        "models": models,
        "averages": averages,
        "not_finite": not_finite,
    }


def _describe(sizes: dict[str, Any]) -> str:
    if not sizes["tensors"]:
        return "no tensors"
    return (
        f"{sizes['tensors']:,} tensors, {sizes['values']:,} values, "
        f"{tqdm.format_sizeof(sizes['bytes'], 'B')}, {', '.join(sizes['dtypes'])}"
    )


def _distance(average: dict[str, Any]) -> str:
    if not average["model_key"]:
        return "unknown: the checkpoint lacks the live weights"
    if average["distance"] is None:
        return f"not finite: the average or {average['model_key']!r} holds NaN or infinity"
    share = average["relative_distance"]
    of_norm = "" if share is None else f", {share:.3%} of its norm"
    return f"{average['distance']:.4g} from {average['model_key']!r}{of_norm}"


def _as_text(found: dict[str, Any]) -> str:
    step = "" if found["step"] is None else f", saved at step {found['step']}"
    lines = [found["path"] + step + "".join(f", tagged {tag!r}" for tag in found["tags"])]
    # A model at the top level would take a line for each of its tensors.
    at_top = weights.TOP in found["models"]
    shown = {k: sizes for k, sizes in found["keys"].items() if not at_top or sizes["tensors"] != 1}
    lines += [f"  {key}: {_describe(sizes)}" for key, sizes in shown.items()]
    for key, model in found["models"].items():
        lines += f"model {key!r}", f"  {_describe(model)}", f"  $ {model['command']}"
    for key, average in found["averages"].items():
        lines.append(f"average {key!r}" + ("" if average["settings"] else ", another trainer's"))
        if average["settings"]:
            lines += [
                f"  step {average['step']}, {average['num_updates']} updates, "
                f"last decay {average['last_decay']}",
                "  " + listing(f"{name}={value}" for name, value in average["settings"].items()),
            ]
        lines += f"  {_describe(average)}", f"  distance {_distance(average)}"
        lines.append(f"  $ {average['command']}")
    if not found["averages"]:
        lines.append("no averages")
    lines.append("not finite:" if found["not_finite"] else "all values are finite")
    lines += [f"  {k}: {n['nan']} NaN, {n['inf']} infinite" for k, n in found["not_finite"].items()]
    return "\n".join(lines)


def run(args: Namespace) -> tuple[str, int]:
    found = inputs.with_checkpoint(arguments.path("checkpoint", args.checkpoint), _report)
    return json.dumps(found, indent=2) if args.json else _as_text(found), 0
