"""What is in a checkpoint: sizes, averages, their distance from the live weights, bad values."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from tqdm import tqdm

from . import kernels, views
from .arguments import dtype_name
from .checkpoint.reader import Reader
from .errors import listing
from .offline import progress


def _sizes(reader: Reader, keys: Iterable[str]) -> dict[str, Any]:
    specs = [spec for key in keys if (spec := reader.spec(key))]
    return {
        "tensors": len(specs),
        "values": sum(math.prod(shape) for shape, _ in specs),
        "bytes": sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs),
        "dtypes": sorted({dtype_name(dtype) for _, dtype in specs}),
    }


def _wide_pieces(tensor: Tensor) -> Iterator[Tensor]:
    dtype = kernels.widest(tensor)
    return (piece.to(dtype) for piece in kernels.pieces(tensor, kernels.WIDE_PIECE))


def _live_weights(reader: Reader, names: set[str]) -> tuple[str | None, views.View]:
    """The model that has all of an average's tensors, by their names."""
    shadows = {f"{key}.shadow" for key in views.averages(reader)}
    known = reader.record.get("sources", {})
    for key in sorted(reader.prefixes(), key=lambda key: (key != "model", key not in known)):
        tensors = [inner for inner in reader.children(key).values() if inner in reader]
        if key not in shadows and len(tensors) >= len(names) and any(map(reader.spec, tensors)):
            live = {lazy.spec.source: lazy for lazy in views.model(reader, key).values()}
            if all(name in live and live[name].spec.dtype for name in names):
                return key, live
    return None, {}


def _average(reader: Reader, key: str, bar: "tqdm[Any]") -> dict[str, Any]:
    meta, described = views.tracked(reader, key)
    names = sorted({item["names"][0] for item in described.values()})
    model_key, live = _live_weights(reader, set(names))
    apart = size = 0.0
    for name in names if model_key else ():
        average = reader.value(f"{key}.shadow.{name}")
        if live[name].spec.shape != average.shape:
            model_key = None
            break
        for ours, theirs in zip(
            _wide_pieces(average), _wide_pieces(live[name].read()), strict=True
        ):
            finite = ours.isfinite() & theirs.isfinite()
            apart += float((ours - theirs).where(finite, 0).norm()) ** 2
            size += float(theirs.where(finite, 0).norm()) ** 2
        bar.update(average.nbytes)
    return {
        "step": int(reader.value(f"{key}.step")),
        "num_updates": int(reader.value(f"{key}.num_updates")),
        "last_decay": meta["last_decay"],
        "settings": meta["settings"],
        **_sizes(reader, (f"{key}.shadow.{name}" for name in names)),
        "model_key": model_key,
        "distance": math.sqrt(apart) if model_key else None,
        "relative_distance": math.sqrt(apart / size) if model_key and size else None,
    }


def inspect(reader: Reader) -> dict[str, Any]:
    """A report that JSON can hold. It reads every tensor, and so checks every checksum."""
    averages = views.averages(reader)
    shadows = [key for average in averages for key in reader.under(f"{average}.shadow").values()]
    not_finite = {}
    with progress(_sizes(reader, [*reader.keys, *shadows])["bytes"], "reading") as bar:
        for key in filter(reader.spec, reader.keys):
            tensor = reader.value(key)
            if kernels.flaw(tensor, tensor.dtype):
                counts = [(p.isnan().sum(), p.isinf().sum()) for p in _wide_pieces(tensor)]
                nan, inf = (int(sum(column)) for column in zip(*counts, strict=True))
                not_finite[key] = {"nan": nan, "inf": inf}
            bar.update(tensor.nbytes)
        reports = {key: _average(reader, key, bar) for key in averages}
    return {
        "path": str(reader.path),
        "step": reader.step,
        "keys": {
            key: _sizes(reader, [key] if key in reader else reader.under(key).values())
            for key in reader.top_keys()
        },
        "averages": reports,
        "not_finite": not_finite,
    }


def _describe(sizes: dict[str, Any]) -> str:
    if not sizes["tensors"]:
        return "no tensors"
    return (
        f"{sizes['tensors']:,} tensors, {sizes['values']:,} values, "
        f"{tqdm.format_sizeof(sizes['bytes'], 'B')}, {', '.join(sizes['dtypes'])}"
    )


def as_text(report: dict[str, Any]) -> str:
    step = "" if report["step"] is None else f", saved at step {report['step']}"
    lines = [report["path"] + step]
    lines += [f"  {key}: {_describe(sizes)}" for key, sizes in report["keys"].items()]
    for key, average in report["averages"].items():
        distance = "unknown: the checkpoint lacks the live weights"
        if average["model_key"]:
            share = average["relative_distance"] or 0
            distance = (
                f"{average['distance']:.4g} from {average['model_key']!r}, {share:.3%} of its norm"
            )
        lines += [
            f"average {key!r}",
            f"  step {average['step']}, {average['num_updates']} updates, "
            f"last decay {average['last_decay']}",
            "  " + listing(f"{name}={value}" for name, value in average["settings"].items()),
            f"  {_describe(average)}",
            f"  distance {distance}",
        ]
    if not report["averages"]:
        lines.append("no averages")
    lines.append("not finite:" if report["not_finite"] else "all values are finite")
    lines += [
        f"  {k}: {n['nan']} NaN, {n['inf']} infinite" for k, n in report["not_finite"].items()
    ]
    return "\n".join(lines)
