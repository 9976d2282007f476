"""`fsdp-ema verify`: every checksum of a checkpoint, or of all those in a root."""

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


def _must_be_finite(reader: Stored) -> dict[str, bool]:
    """The keys of weights and optimizer state, and whether each may be a mask of infinities.

    Plain values are left out: a best loss may be anything.
    """
    can_be_mask: dict[str, bool] = {}
    if not reader.finite:  # or the save has looked at the models, and knew their buffers
        for key in checkpoint_keys.models(reader):
            can_be_mask |= dict.fromkeys(checkpoint_keys.names_at(reader, key).values(), True)
    for key in without_a_model.average_keys(reader):
        _, keys, described, *_ = checkpoint_weights.average(reader, key)
        can_be_mask |= {
            flat: described[name].buffer
            for name, flat in keys.items()
            if not (reader.finite and described[name].buffer)
        }
    for key in filter(is_optimizer_state, reader.keys):
        can_be_mask[key] = may_be_infinite(key)
    return can_be_mask


def _check(path: Location) -> str:
    """A note on a sound checkpoint. It raises for any other."""
    reader = opening.open_located(path)
    has_checksums = isinstance(reader, Reader) or weight_files.check_checksums(path)
    named = re.match(folder_names.CHECKPOINT + "$", path.name) or re.match(
        folder_names.SNAPSHOT, path.name
    )
    if named and reader.step not in (None, folder_names.step_in(path.name)):
        raise EMAError(f"Its manifest says step {reader.step}.")
    if isinstance(reader, Reader) and reader.finite is False:
        reader.verify()
        raise NotFinite("Its checksums are right, but its model or average is not finite.")
    can_be_mask = _must_be_finite(reader)
    bad: dict[str, None] = {}
    with report.progress(reader.nbytes, path.name) as bar:
        for key, values, length in reader.each_chunk():
            if values is not None and key in can_be_mask:
                nonfinite = finiteness.find_nonfinite(values)
                if finiteness.shows_divergence(nonfinite, can_be_mask[key]):
                    bad[key] = None
            bar.update(length)
    if bad:
        raise NotFinite(f"No checksum is wrong, but {listing(bad)} is not finite.")
    if not has_checksums:
        return "ok, as far as can be told with no checksums"
    if isinstance(reader, Reader) and not reader.manifest:
        return f"ok, as far as can be told with no {manifest.NAME}"
    return "ok"


def _checkpoints_in(root: Location) -> dict[Location, bool]:
    """Each finished checkpoint, and whether it has a manifest. One that lost it is to be named."""
    present = filesystem.children(root)
    found = {}
    for name in sorted(present, key=lambda name: (folder_names.step_in(name), name)):
        is_folder = present[name] is None
        if not is_folder or name.startswith("."):
            continue
        files = filesystem.children(root / name)
        if manifest.NAME in files:
            found[root / name] = True
        elif any(map(manifest.is_ours, files)) and folder_names.UNFINISHED + name not in present:
            found[root / name] = False
    return found


def run_verify(args: Namespace) -> tuple[str, int]:
    path = arguments.path("checkpoint", args.checkpoint)
    found = {path: not inputs.was_pruned(path)}
    if not manifest.is_checkpoint(filesystem.children(path)):
        found = _checkpoints_in(opening.root_in(path))
    if not found:
        located = opening.locate(path, prefers_checkpoint=True)
        if not filesystem.is_file(located):
            opening.open_located(located)  # if it is no model folder, this says what it is
        found = {located: False}
    lines, status = [], 0
    for each, had_manifest in found.items():
        try:
            lines.append(f"{each}: {_check(each)}")
        except (EMAError, OSError) as error:
            if had_manifest and inputs.was_pruned(each):
                lines.append(f"{each}: pruned while it was being read")
                if each == path:  # in a root, that is only a running job's retention
                    status = 1
            else:
                lines.append(f"{each}: FAILED. {cause(error)}")
                status = 1
    return "\n".join(lines), status
