"""`fsdp-ema export`: a checkpoint's average as whole weights."""

from argparse import Namespace

from .._base import arguments
from .._base.locations import Location
from .._export.huggingface.folder import ModelFolder
from .._weights import checkpoint_weights, selection, trainer_folders, without_a_model
from .._weights.checkpoint_keys import TOP
from .._weights.stored import Stored
from . import inputs
from .destination import Destination


def _note_on_the_best(given: Location, read: Location) -> str:
    """A trainer's output folder stands for its last checkpoint, which may not be the best."""
    last = trainer_folders.checkpoint_around(read) or read
    if last.parent != given or not trainer_folders.is_checkpoint(last):
        return ""
    best = trainer_folders.best_checkpoint(last)
    if best in (None, last):
        return ""
    return f"\nThat is the run's last checkpoint. For the one that evaluated best, give {best}"


def run_export(args: Namespace) -> tuple[str, int]:
    out, given = Destination(args), arguments.path("checkpoint", args.checkpoint)

    def export(stored: Stored, path: Location) -> str:
        key = inputs.key_in(stored, args.key)
        if key is None and selection.kind_of_model(stored, TOP) is selection.Kind.AVERAGE:
            key = TOP  # under `save_only_model`, the model files are the average
        key = key or without_a_model.default_average(stored)
        chosen = selection.select(
            stored, key, args.model_key, tracked_only=args.tracked_only, expects_average=True
        )

        def recorded() -> ModelFolder | None:
            folder = inputs.folder_of(chosen)
            if folder and not args.tracked_only:
                folder.files |= trainer_folders.tokenizer_files(path)
            return folder

        position = checkpoint_weights.stored_position(stored, chosen.key)
        written = out.write([chosen.values], stored.step, recorded, position)
        return f"Read {chosen}{_note_on_the_best(given, path)}\n{written}"

    return inputs.with_checkpoint(given, export), 0
