"""`fsdp-ema export`: a checkpoint's average as whole weights."""

from argparse import Namespace

from .._base import arguments
from .._export.huggingface.folder import ModelFolder
from .._weights import checkpoint_keys, checkpoint_weights
from ..checkpoint._format.reader import Reader
from . import inputs
from .destination import Destination


def run_export(args: Namespace) -> tuple[str, int]:
    out = Destination(args)

    def export(reader: Reader) -> str:
        key = args.key or checkpoint_keys.default_average(reader)
        values, model = checkpoint_weights.averaged_model(
            reader, key, args.model_key, args.tracked_only
        )

        def recorded() -> ModelFolder | None:
            folder = checkpoint_weights.recorded_folder(reader, key, model)
            if folder and not args.tracked_only:
                folder.files |= inputs.tokenizer_files(reader.path)
            return folder

        position = checkpoint_weights.stored_position(reader, key)
        return out.write([values], reader.step, recorded, position)

    return inputs.with_checkpoint(arguments.path("checkpoint", args.checkpoint), export), 0
