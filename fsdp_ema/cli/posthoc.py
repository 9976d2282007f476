"""`fsdp-ema posthoc`: making an average of any length from post-hoc snapshots."""

from argparse import Namespace
from functools import partial

from .._base import arguments
from .._weights import checkpoint_weights
from ..posthoc import from_directory
from .destination import Destination
from .result import Result


def run_posthoc(args: Namespace) -> Result:
    """Write one average for each width in `args.sigma_rel`."""
    widths = list(dict.fromkeys(args.sigma_rel))  # each width once, in the order given
    if len(widths) > 1 and "{sigma_rel}" not in args.out:
        raise ValueError(
            "For several widths, --out needs {sigma_rel}, as in 'ema-{sigma_rel}.safetensors'."
        )
    paths = [args.out.replace("{sigma_rel}", str(width)) for width in widths]
    destination = Destination(args, paths)
    directory = arguments.path("directory", args.directory)
    step = None if args.step is None else arguments.integer("--step", args.step)
    values_by_width, last_snapshot, position = from_directory.from_directory(
        directory, widths, step, args.tracked_only
    )
    input_folder = partial(checkpoint_weights.recorded_folder, last_snapshot, "model")
    written = destination.write(values_by_width, position.step, input_folder, position)
    source = f"Read the snapshots up to {last_snapshot.path}, for step {position.step}"
    return Result(f"{source}\n{written}")
