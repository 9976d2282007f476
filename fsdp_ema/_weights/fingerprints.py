"""Noticing that another run has saved over a checkpoint of our transformers trainer.

A plain `Trainer` that saves to the same folder rewrites three kinds of file: the model, the
optimizer and the trainer's state. It leaves our files of the earlier run beside the new ones. So
our trainer records a fingerprint of each file of those kinds.

A change to one kind alone proves nothing: a callback may save the model again, or a user may edit
the state. Changes to two kinds are taken for another run.
"""

import json
import re

import xxhash

from .._base.locations import Location
from .._storage import filesystem
from ..errors import EMAError
from .weight_files import read_json_object

# The file that has the fingerprints, by file name.
RECORD_FILE = "ema_fingerprints.json"

MODEL = "model"
# The file names of each kind.
_KINDS_OF_FILE = {
    # A weight file with "model" in its name: "model-00001-of-00002.safetensors",
    # "adapter_model.safetensors", "pytorch_model.bin". Not "training_args.bin".
    MODEL: re.compile(r".*model.*\.(safetensors|bin)"),
    # "optimizer.pt" or "optimizer.bin".
    "optimizer": re.compile(r"optimizer\.(pt|bin)"),
    "state": re.compile(r"trainer_state\.json"),
}

# A fingerprint reads about this many blocks of this size.
_SAMPLES = 32
_SAMPLE_BYTES = 4096


def _fingerprint(file: Location, size: int) -> str:
    """Hash the size of a file and evenly spaced blocks of it, since it may have many gigabytes."""
    digest = xxhash.xxh3_64(str(size).encode())
    stride = max(_SAMPLE_BYTES, size // _SAMPLES)
    for start in range(0, size, stride):
        block = bytearray(min(_SAMPLE_BYTES, size - start))
        filesystem.read_into(memoryview(block), file, start)
        digest.update(block)
    return digest.hexdigest()


def _kind_of_file(name: str) -> str | None:
    """Return the kind of the file with this name, or None if it gets no fingerprint."""
    for kind, pattern in _KINDS_OF_FILE.items():
        if pattern.fullmatch(name):
            return kind
    return None


def _fingerprints(folder: Location) -> dict[str, str]:
    """Return the fingerprint of each file of the three kinds in `folder`, by file name."""
    fingerprints = {}
    for name, size in filesystem.children(folder).items():
        if size is not None and _kind_of_file(name):  # a folder has no size
            fingerprints[name] = _fingerprint(folder / name, size)
    return fingerprints


def record_for(folder: Location) -> str:
    """Return the text of `RECORD_FILE` for a checkpoint that has just been saved."""
    return json.dumps(_fingerprints(folder), indent=2) + "\n"


def changed_kinds(folder: Location) -> set[str]:
    """Return the kinds of file that were written after the record.

    A deletion is no change. Without a readable record, nothing counts as changed.
    """
    if not filesystem.is_file(folder / RECORD_FILE):
        return set()
    try:
        recorded = read_json_object(folder / RECORD_FILE)
    except EMAError:  # the run was killed while it wrote the record
        return set()
    kinds = set()
    for name, fingerprint in _fingerprints(folder).items():
        kind = _kind_of_file(name)
        if kind and recorded.get(name) != fingerprint:
            kinds.add(kind)
    return kinds


def refuse_stale_root(root: Location) -> None:
    """Raise if another run has saved over the trainer's checkpoint that `root` is inside."""
    folder = root.parent
    if len(changed_kinds(folder)) > 1:
        raise EMAError(
            f"Another run seems to have saved over {folder}, so {root} belongs to the earlier run. "
            f"To export that all the same, give {root}. To go on with the later run, move it away. "
            f"If both are of one run, delete {RECORD_FILE} there."
        )
