"""`fsdp-ema inspect`: printing the report on a checkpoint, as text or as JSON."""

import json
from argparse import Namespace
from collections.abc import Iterator

from tqdm import tqdm

from .._base import arguments
from .._base.messages import listing
from .._weights import checkpoint_keys
from . import inputs
from .inspect_report import AverageReport, ModelReport, Report, Sizes, make_report
from .result import Result


def _describe_sizes(sizes: Sizes) -> str:
    """Return a text such as "12 tensors, 4,096 values, 16.4kB, float32"."""
    if not sizes["tensors"]:
        return "no tensors"
    return (
        f"{sizes['tensors']:,} tensors, {sizes['values']:,} values, "
        f"{tqdm.format_sizeof(sizes['bytes'], 'B')}, {', '.join(sizes['dtypes'])}"
    )


def _describe_distance(average: AverageReport) -> str:
    """Return the average's distance from its live weights as text, or why there is no distance."""
    if not average["model_key"]:
        return "unknown: no live weights were found for it"
    if average["distance"] is None:
        return f"not finite: the average or {average['model_key']!r} holds NaN or infinity"
    text = f"{average['distance']:.4g} from {average['model_key']!r}"
    if average["relative_distance"] is not None:
        text += f", {average['relative_distance']:.3%} of its norm"
    return text


def _command_line(command: str | None) -> str:
    return f"  $ {command}" if command else "  the command cannot write it; export says why"


def _heading(report: Report) -> str:
    """Return the first line, with the checkpoint's path, step and tags."""
    parts = [report["path"]]
    if report["step"] is not None:
        parts.append(f"saved at step {report['step']}")
    parts += [f"tagged {tag!r}" for tag in report["tags"]]
    return ", ".join(parts)


def _model_lines(key: str, model: ModelReport) -> Iterator[str]:
    remark = ", which is an average" if model["is_average"] else ""
    yield f"model {key!r}{remark}"
    yield f"  {_describe_sizes(model)}"
    yield _command_line(model["command"])


def _average_lines(key: str, average: AverageReport) -> Iterator[str]:
    """Yield the lines on one average. Only an average of ours has counters and settings."""
    if average["settings"]:
        yield f"average {key!r}"
        yield (
            f"  step {average['step']}, {average['num_updates']} updates, "
            f"last decay {average['last_decay']}"
        )
        yield "  " + listing(f"{name}={value}" for name, value in average["settings"].items())
    else:
        yield f"average {key!r}, stored with no settings"
    yield f"  {_describe_sizes(average)}"
    yield f"  distance {_describe_distance(average)}"
    yield _command_line(average["command"])


def _lines(report: Report) -> Iterator[str]:
    """Yield the report as lines of text."""
    yield _heading(report)

    # A model at the top level would take a line for each of its tensors, so those are left out.
    has_model_at_top = checkpoint_keys.TOP in report["models"]
    for key, sizes in report["keys"].items():
        if not (has_model_at_top and sizes["tensors"] == 1):
            yield f"  {key}: {_describe_sizes(sizes)}"

    for key, model in report["models"].items():
        yield from _model_lines(key, model)

    for key, average in report["averages"].items():
        yield from _average_lines(key, average)
    has_averaged_model = any(model["is_average"] for model in report["models"].values())
    if not report["averages"] and not has_averaged_model:
        yield "no averages"

    yield "not finite:" if report["not_finite"] else "all values are finite"
    for key, counts in report["not_finite"].items():
        yield f"  {key}: {counts['nan']} NaN, {counts['inf']} infinite"


def run_inspect(args: Namespace) -> Result:
    """Return the report on `args.checkpoint`."""
    path = arguments.path("checkpoint", args.checkpoint)
    report = inputs.with_checkpoint(path, lambda stored, _: make_report(stored))
    if args.json:
        return Result(json.dumps(report, indent=2))
    return Result("\n".join(_lines(report)))
