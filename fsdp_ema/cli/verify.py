"""`fsdp-ema verify`: checking the checksums and the values of a checkpoint, or of a whole root."""

import re
from argparse import Namespace

from .._base import arguments
from .._base.locations import Location
from .._base.messages import cause, listing
from .._core.torch import finiteness
from .._process import report
from .._storage import filesystem
from .._weights import checkpoint_keys, checkpoint_weights, opening, weight_files, without_a_model
from .._weights.marks import is_optimizer_state
from .._weights.stored import Stored
from ..checkpoint._format import manifest
from ..checkpoint._format.reader import Reader
from ..checkpoint._items.optimizer_state import may_be_infinite
from ..checkpoint._root import folder_names
from ..errors import EMAError, NotFinite
from . import inputs
from .result import Result


def _infinity_rules(stored: Stored) -> dict[str, bool]:
    """Return, by flat key, whether each weight and each optimizer state may hold infinities.

    A buffer that is a mask may. None of these values may hold NaN. Plain values are left out, and
    so go unchecked: a best loss may be anything.
    """
    # If the manifest says "finite", the save has checked the models and the averages' buffers. The
    # save knew which tensors are buffers, so those are not checked again.
    was_checked_by_save = bool(stored.finite)
    allows_infinity = {}
    if not was_checked_by_save:
        for key in checkpoint_keys.model_keys(stored):
            for flat_key in checkpoint_keys.names_at(stored, key).values():
                allows_infinity[flat_key] = True  # any of them may be a buffer
    for key in without_a_model.average_keys(stored):
        average = checkpoint_weights.stored_average(stored, key)
        for name, flat_key in average.flat_keys.items():
            is_buffer = average.tensor_infos[name].buffer
            if not (was_checked_by_save and is_buffer):
                allows_infinity[flat_key] = is_buffer
    for flat_key in stored.keys:
        if is_optimizer_state(flat_key):
            allows_infinity[flat_key] = may_be_infinite(flat_key)
    return allows_infinity


def _diverged_keys(stored: Stored, label: str) -> list[str]:
    """Read every chunk, and return the flat keys whose values show that training had diverged.

    Reading a DCP folder also checks its checksums. `label` is for the progress bar.
    """
    allows_infinity = _infinity_rules(stored)
    diverged: dict[str, None] = {}  # as an ordered set
    with report.progress(stored.nbytes, label) as bar:
        for flat_key, chunk, nbytes in stored.each_piece():
            if chunk is not None and flat_key in allows_infinity:
                nonfinite = finiteness.find_nonfinite(chunk)
                if finiteness.shows_divergence(nonfinite, allows_infinity[flat_key]):
                    diverged[flat_key] = None
            bar.update(nbytes)
    return list(diverged)


def _is_a_name_of_ours(name: str) -> bool:
    """Return whether `name` is that of a checkpoint, "step-8", or a snapshot, "step-8-0a1b2c3d"."""
    if re.match(folder_names.CHECKPOINT + "$", name):
        return True
    return bool(re.match(folder_names.SNAPSHOT, name))


def _verify_one(path: Location) -> str:
    """Return the verdict on a sound checkpoint, which starts with "ok". Raise for any other."""
    stored = opening.open_located(path)
    has_checksums = isinstance(stored, Reader) or weight_files.check_checksums(path)
    if _is_a_name_of_ours(path.name) and stored.step not in (None, folder_names.step_in(path.name)):
        raise EMAError(f"Its manifest says step {stored.step}.")
    if isinstance(stored, Reader) and stored.finite is False:
        stored.verify()
        raise NotFinite("Its checksums are right, but its model or average is not finite.")
    if diverged := _diverged_keys(stored, path.name):
        raise NotFinite(f"No checksum is wrong, but {listing(diverged)} is not finite.")
    if not has_checksums:
        return "ok, as far as can be told with no checksums"
    if isinstance(stored, Reader) and not stored.manifest:
        return f"ok, as far as can be told with no {manifest.NAME}"
    return "ok"


def _checkpoints_in(root: Location) -> dict[Location, bool]:
    """Return each finished checkpoint in `root` in order of step, with whether it has a manifest.

    A checkpoint that has lost its manifest is included, so that the report names it.
    """
    present = filesystem.children(root)
    has_manifest = {}
    for name in sorted(present, key=lambda name: (folder_names.step_in(name), name)):
        is_folder = present[name] is None
        if not is_folder or name.startswith("."):
            continue
        files = filesystem.children(root / name)
        is_unfinished = folder_names.UNFINISHED + name in present
        if manifest.NAME in files:
            has_manifest[root / name] = True
        elif any(manifest.is_checkpoint_file(file) for file in files) and not is_unfinished:
            has_manifest[root / name] = False
    return has_manifest


def _checkpoints_to_verify(path: Location) -> dict[Location, bool]:
    """Return each checkpoint that `path` stands for, with whether it has a manifest."""
    has_manifest = inputs.has_manifest(path)
    if manifest.is_checkpoint(filesystem.children(path)):
        return {path: has_manifest}
    if checkpoints := _checkpoints_in(opening.root_in(path)):
        return checkpoints
    # What remains is a weight file or a model folder.
    located = opening.locate(path, prefers_checkpoint=True)
    if not filesystem.is_file(located):
        opening.open_located(located)  # if it is no model folder, the error says what is there
    return {located: False}


def run_verify(args: Namespace) -> Result:
    """Return a line for each checkpoint in `args.checkpoint`, and status 1 if any has failed."""
    path = arguments.path("checkpoint", args.checkpoint)
    lines = []
    status = 0
    for checkpoint, had_manifest in _checkpoints_to_verify(path).items():
        try:
            lines.append(f"{checkpoint}: {_verify_one(checkpoint)}")
        except (EMAError, OSError) as error:
            if had_manifest and inputs.was_pruned(checkpoint):
                lines.append(f"{checkpoint}: pruned while it was being read")
                # In a root, that is only a running job's retention. It is a failure only for a
                # checkpoint that the user has named.
                if checkpoint == path:
                    status = 1
            else:
                lines.append(f"{checkpoint}: FAILED. {cause(error)}")
                status = 1
    return Result("\n".join(lines), status)
