"""Noticing that another run has saved over a checkpoint of our transformers trainer.

A plain trainer rewrites the model, the optimizer and the trainer's state, and leaves our files of
the earlier run beside them. So our trainer records a fingerprint of each of those files. A change
to one kind alone proves nothing: a callback may save the model again, or a user edit the state.
"""

import json
import re
from contextlib import suppress

import xxhash

from .._base.locations import Location
from .._storage import filesystem
from ..errors import EMAError
from .weight_files import json_object

RECORD = "ema_fingerprints.json"
MODEL = "model"
_KINDS_OF_FILE = {
    MODEL: re.compile(r".*model.*\.(safetensors|bin)"),
    "optimizer": re.compile(r"optimizer\.(pt|bin)"),
    "state": re.compile(r"trainer_state\.json"),
}
_SAMPLES, _SAMPLE_BYTES = 32, 4096


def _fingerprint(file: Location, size: int) -> str:
    """Hash evenly spaced blocks of a file, which may have many gigabytes."""
    digest = xxhash.xxh3_64(str(size).encode())
    for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
        block = bytearray(min(_SAMPLE_BYTES, size - start))
        filesystem.read_into(memoryview(block), file, start)
        digest.update(block)
    return digest.hexdigest()


def _fingerprints(folder: Location) -> dict[str, str]:
    found = {}
    for name, size in filesystem.children(folder).items():
        if size is not None and any(files.fullmatch(name) for files in _KINDS_OF_FILE.values()):
            found[name] = _fingerprint(folder / name, size)
    return found


def record_for(folder: Location) -> str:
    """Return the text of `RECORD` for a checkpoint that has just been saved."""
    return json.dumps(_fingerprints(folder), indent=2) + "\n"


def changed_kinds(folder: Location) -> set[str]:
    """Return the kinds of file that were written after the record. A deletion is no change."""
    recorded = None
    if filesystem.is_file(folder / RECORD):
        with suppress(EMAError):  # a kill has cut the record short
            recorded = json_object(folder / RECORD)
    if recorded is None:
        return set()
    changed = [name for name, found in _fingerprints(folder).items() if recorded.get(name) != found]
    return {kind for kind, files in _KINDS_OF_FILE.items() if any(map(files.fullmatch, changed))}


def refuse_stale_root(root: Location) -> None:
    """Raise if another run has saved over the trainer's checkpoint that `root` is inside."""
    folder = root.parent
    if len(changed_kinds(folder)) > 1:
        raise EMAError(
            f"Another run seems to have saved over {folder}, so {root} belongs to the earlier run. "
            f"To export that all the same, give {root}. To go on with the later run, move it away. "
            f"If both are of one run, delete {RECORD} there."
        )
