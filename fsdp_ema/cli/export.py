"""`fsdp-ema export`: writing a checkpoint's average as whole weights."""

from argparse import Namespace

from .._base import arguments
from .._base.locations import Location
from .._export.huggingface.folder import ModelFolder
from .._weights import checkpoint_weights, selection, trainer_folders, without_a_model
from .._weights.checkpoint_keys import TOP
from .._weights.stored import Stored
from . import inputs
from .destination import Destination
from .result import Result


def _hint_at_best_checkpoint(given: Location, opened: Location) -> str:
    """Return a further line that names a run's best checkpoint, if another was read, or else "".

    A trainer's output folder, `given`, stands for its last checkpoint, which may not be the best.
    """
    last = trainer_folders.checkpoint_around(opened)
    if last is None:
        last = opened
    if last.parent != given or not trainer_folders.is_checkpoint(last):
        return ""
    best = trainer_folders.best_checkpoint(last)
    if best in (None, last):
        return ""
    return f"\nThat is the run's last checkpoint. For the one that evaluated best, give {best}"


def _key_to_export(stored: Stored, user_key: str | None) -> str:
    """Return the key that `--key` means, or with no `--key`, that of the default average."""
    key = inputs.resolve_key(stored, user_key)
    if key:
        return key
    # Under a trainer's `save_only_model`, the model files are the average.
    if key is None and selection.kind_of_model(stored, TOP) is selection.Kind.AVERAGE:
        return TOP
    return without_a_model.default_average_key(stored)


def run_export(args: Namespace) -> Result:
    """Write the average of `args.checkpoint`, and say what was read and written."""
    destination = Destination(args)
    given = arguments.path("checkpoint", args.checkpoint)

    def export(stored: Stored, path: Location) -> str:
        """Export from `stored`, which `given` has led to and which was opened at `path`."""
        key = _key_to_export(stored, args.key)
        selected = selection.select(
            stored, key, args.model_key, tracked_only=args.tracked_only, expects_average=True
        )

        def input_folder() -> ModelFolder | None:
            """Return the input's folder, with a trainer's tokenizer files for a whole model."""
            folder = inputs.folder_of(selected)
            if folder and not args.tracked_only:
                folder.files |= trainer_folders.tokenizer_files(path)
            return folder

        position = checkpoint_weights.stored_position(stored, selected.key)
        written = destination.write([selected.values], stored.step, input_folder, position)
        return f"Read {selected}{_hint_at_best_checkpoint(given, path)}\n{written}"

    return Result(inputs.with_checkpoint(given, export))
