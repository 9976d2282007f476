"""`fsdp-ema inspect`: printing the report on a checkpoint, as text or as JSON."""

import json
from argparse import Namespace
from collections.abc import Iterator

from tqdm import tqdm

from .._base import arguments
from .._base.messages import listing
from .._weights import checkpoint_keys
from . import inputs
from .inspect_report import AverageReport, Report, Sizes, make_report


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


def _command_line(command: str | None) -> str:
    return f"  $ {command}" if command else "  the command cannot write it; export says why"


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
    yield _command_line(average["command"])


def _lines(found: Report) -> Iterator[str]:
    heading = [found["path"]]
    if found["step"] is not None:
        heading.append(f"saved at step {found['step']}")
    heading += [f"tagged {tag!r}" for tag in found["tags"]]
    yield ", ".join(heading)

    # A model at the top level would take a line for each of its tensors.
    has_model_at_top = checkpoint_keys.TOP in found["models"]
    for key, sizes in found["keys"].items():
        if not (has_model_at_top and sizes["tensors"] == 1):
            yield f"  {key}: {_describe(sizes)}"

    for key, model in found["models"].items():
        yield f"model {key!r}" + (", which is an average" if model["is_average"] else "")
        yield f"  {_describe(model)}"
        yield _command_line(model["command"])

    for key, average in found["averages"].items():
        yield from _average_lines(key, average)
    has_averaged_model = any(model["is_average"] for model in found["models"].values())
    if not found["averages"] and not has_averaged_model:
        yield "no averages"

    yield "not finite:" if found["not_finite"] else "all values are finite"
    for key, counts in found["not_finite"].items():
        yield f"  {key}: {counts['nan']} NaN, {counts['inf']} infinite"


def run_inspect(args: Namespace) -> tuple[str, int]:
    path = arguments.path("checkpoint", args.checkpoint)
    found = inputs.with_checkpoint(path, lambda stored, _: make_report(stored))
    text = json.dumps(found, indent=2) if args.json else "\n".join(_lines(found))
    return text, 0
