"""`fsdp-ema posthoc`: an average of any length from snapshots."""

from argparse import Namespace
from functools import partial

from .._base import arguments
from .._weights import checkpoint_weights
from ..posthoc import from_directory
from .destination import Destination


def run_posthoc(args: Namespace) -> tuple[str, int]:
    widths = list(dict.fromkeys(args.sigma_rel))
    if len(widths) > 1 and "{sigma_rel}" not in args.out:
        raise ValueError(
            "For several widths, --out needs {sigma_rel}, as in 'ema-{sigma_rel}.safetensors'."
        )
    out = Destination(args, [args.out.replace("{sigma_rel}", str(width)) for width in widths])
    directory = arguments.path("directory", args.directory)
    step = None if args.step is None else arguments.integer("--step", args.step)
    each, last, position = from_directory.from_directory(directory, widths, step, args.tracked_only)
    recorded = partial(checkpoint_weights.recorded_folder, last, "model")
    return out.write(each, position.step, recorded, position), 0
