"""`fsdp-ema posthoc`: an average of any length from snapshots."""

from argparse import Namespace

from .._base import arguments
from ..checkpoint import weights
from ..posthoc import synthesis
from .outputs import Destination


def run(args: Namespace) -> tuple[str, int]:
    out, directory = Destination(args), arguments.path("directory", args.directory)
    step = None if args.step is None else arguments.integer("--step", args.step)
    values, last = synthesis.from_directory(directory, args.sigma_rel, step, args.tracked_only)
    return out.write(values, step or last.step, lambda: weights.recorded_folder(last, "model"))
