"""`fsdp-ema export`: a checkpoint's average as whole weights."""

from argparse import Namespace
from functools import partial

from .._base import arguments
from ..checkpoint._read import weights
from ..checkpoint._read.reader import Reader
from . import inputs
from .outputs import Destination


def run(args: Namespace) -> tuple[str, int]:
    out = Destination(args)

    def export(reader: Reader) -> str:
        values, model = weights.averaged_model(reader, args.key, args.model_key, args.tracked_only)
        return out.write(
            [values], reader.step, partial(weights.recorded_folder, reader, args.key, model)
        )

    return inputs.with_checkpoint(arguments.path("checkpoint", args.checkpoint), export), 0
