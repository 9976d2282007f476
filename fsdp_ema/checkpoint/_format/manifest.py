"""The manifest: the JSON file that marks a DCP folder as complete and as ours, and describes it.

From format 2 on, the file's first field is the format's number, and its last field is a checksum of
all the bytes before that field. Format 3 has the same fields as format 2. It marks a checkpoint
with values that differ by rank, which release 0.2 would misread.
"""

import json
import re
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..._base.locations import Location
from ..._base.versioned_json import parse_json
from ..._storage import filesystem
from ...errors import Damaged

NAME = "fsdp_ema.json"  # the manifest's file name
METADATA = ".metadata"  # the usual name of DCP's metadata file
USUAL_FORMAT = 2
BY_RANK_FORMAT = 3

# The first bytes of the file, for each format that has a checksum.
_HEADERS = {number: b'{\n "format": %d,' % number for number in (USUAL_FORMAT, BY_RANK_FORMAT)}
# The last bytes of the file, with a place for the checksum.
_FOOTER = b',\n "crc32": "%08x"\n}\n'
_FOOTER_BYTES = len(_FOOTER % 0)
_HEAD_BYTES = 4096  # how much of the file `read_head` reads

# The type of each stored field, by its name in the file.
_REQUIRED_FIELDS = {"step": int, "order": int, "files": dict, "index_crc32": int, "sources": dict}
_OPTIONAL_FIELDS: dict[str, type | tuple[type, ...]] = {
    "index": str,
    "finite": bool,
    "tags": list,
    "libraries": dict,
    "models": dict,
    "origin": int,
    "update_every": int,
    "gammas": dict,
    "earlier": list,
    "stretches": list,
    "after": (int, type(None)),
    "frozen": (str, type(None)),
}


@dataclass
class Models:
    """The record of the saved models, which an export needs when it has no model code.

    Each dict goes by the key that a model or an average has in the saved state.

    Attributes:
        sources: Each key of the model's state dict, with the name of the parameter or buffer behind
            it. Tied keys have the same name. The name is None if a hook computes the value.
        libraries: The fields of the `ModelFolder` that the model's library wants, or
            `{"error": why they could not be found}`.
        model_of_average: The key of each average's model, or None if the state lacked that model.
            For a submodule of a saved model, it is a flat key such as "model.encoder".
    """

    sources: dict[str, dict[str, str | None]] = field(default_factory=dict)
    libraries: dict[str, dict[str, Any]] = field(default_factory=dict)
    model_of_average: dict[str, str | None] = field(default_factory=dict)


@dataclass
class SnapshotInfo:
    """The further fields in the manifest of a post-hoc snapshot. See `posthoc/history.py`.

    The names and the order of these attributes are stored in the file.

    Attributes:
        origin: The step from which the averages count.
        update_every: The number of steps from one update of the averages to the next.
        gammas: The exponent of each power-function average, by the average's label.
        stretches: The earlier snapshots of the run, as (token, first step, last step, count).
        frozen: The name of the folder that has the frozen parameters, if there is one.
        earlier: The names of the earlier snapshots. Format 1 has this in place of `stretches`.
    """

    origin: int
    update_every: int
    gammas: dict[str, float]
    stretches: Sequence[tuple[str, int, int, int]] = ()
    frozen: str | None = None
    earlier: Sequence[str] = ()


@dataclass
class Manifest:
    """The contents of a manifest file.

    `to_bytes` shows the stored name of each field. Format 1 has only the `_REQUIRED_FIELDS`, and in
    a snapshot those of `SnapshotInfo`.

    Attributes:
        step: The step that the save was given.
        order: The place of this save among the saves in its root. A later save has a higher number.
        tags: The checkpoint's tags.
        snapshot: The further fields of a post-hoc snapshot. None for any other checkpoint.
        after: The step that the run had last saved or loaded in this root.
        format: The format's number. The writer fills in this attribute and all that follow.
        finite: Whether the save found no diverged values. None in format 1, which does not say.
        models: What an export needs to know about the models.
        files: The size in bytes of each data file and of the metadata file.
        metadata_file: The name of DCP's metadata file, which has another name in an object store.
        metadata_crc32: The checksum of the metadata file.
    """

    step: int
    order: int
    tags: list[str] = field(default_factory=list)
    snapshot: SnapshotInfo | None = None
    after: int | None = None
    format: int = USUAL_FORMAT
    finite: bool | None = None
    models: Models = field(default_factory=Models)
    files: dict[str, int] = field(default_factory=dict)
    metadata_file: str = METADATA
    metadata_crc32: int = 0

    def to_bytes(self) -> bytes:
        """Return the bytes of the file. `read_head` needs its fields to come before "sources"."""
        fields: dict[str, object] = {"step": self.step, "order": self.order}
        if self.snapshot:
            fields |= vars(self.snapshot)
            del fields["earlier"]  # only format 1 has this field
        fields |= {
            "tags": self.tags,
            "finite": self.finite,
            "after": self.after,
            "sources": self.models.sources,
            "libraries": self.models.libraries,
            "models": self.models.model_of_average,
            "files": self.files,
            "index": self.metadata_file,
            "index_crc32": self.metadata_crc32,
        }
        return encode(fields, self.format)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Manifest":
        """Return the manifest for the parsed JSON of a file of any format."""
        snapshot = None
        if fields.keys() >= {"origin", "update_every", "gammas"}:
            snapshot_names = fields.keys() & SnapshotInfo.__dataclass_fields__
            snapshot = SnapshotInfo(**{name: fields[name] for name in snapshot_names})
        return cls(
            step=fields["step"],
            order=fields["order"],
            tags=fields.get("tags", []),
            snapshot=snapshot,
            after=fields.get("after"),
            format=fields["format"],
            finite=fields.get("finite"),
            models=Models(fields["sources"], fields.get("libraries", {}), fields.get("models", {})),
            files=fields["files"],
            metadata_file=fields.get("index", METADATA),
            metadata_crc32=fields["index_crc32"],
        )


def encode(fields: dict[str, object], number: int = USUAL_FORMAT) -> bytes:
    """Return the bytes of a manifest of format `number`: one field to a line, then the checksum."""
    lines = [f'\n "{name}": {json.dumps(value)}' for name, value in fields.items()]
    body = _HEADERS[number] + ",".join(lines).encode()
    return body + _FOOTER % zlib.crc32(body)


def _header_that_fits_the_checksum(data: bytes) -> bytes | None:
    """Return the header that `data` was written with, or None if no header fits the checksum.

    Each known header is tried in place of the file's first bytes, so the right header is found even
    if those bytes are damaged.
    """
    for header in _HEADERS.values():
        body = header + data[len(header) : -_FOOTER_BYTES]
        if data.endswith(_FOOTER % zlib.crc32(body)):
            return header
    return None


def decode(data: bytes, folder: Location) -> Manifest:
    """Check and parse the bytes of a manifest. `folder` is only for error messages."""

    def damaged(how: str) -> Damaged:
        return Damaged(f"{folder / NAME} is damaged ({how}). Use another copy or checkpoint.")

    # Damage to the header is looked for before parsing. Otherwise a damaged format number could be
    # reported as a newer format.
    header = _header_that_fits_the_checksum(data)
    if header and not data.startswith(header):
        raise damaged("its checksum is wrong")
    record = parse_json(data, f"{folder / NAME}", max(_HEADERS), _REQUIRED_FIELDS)
    # Format 1 has no checksum. A file that says "1" and has one is a later format with damage.
    needs_checksum = record["format"] != 1 or "crc32" in record
    if needs_checksum and not header:
        raise damaged("its checksum is wrong")

    for name, kind in (_REQUIRED_FIELDS | _OPTIONAL_FIELDS).items():
        if name in record and not isinstance(record[name], kind):
            raise damaged(f"its {name!r} is a {type(record[name]).__name__}")
    if not all(isinstance(size, int) for size in record["files"].values()):
        raise damaged("its 'files' are no sizes")
    if not all(isinstance(names, dict) for names in record["sources"].values()):
        raise damaged("its 'sources' are no names")
    if "index" in record and record["index"] not in record["files"]:
        raise damaged("its metadata is none of its files")
    return Manifest.from_fields(record)


def read_head(folder: Location) -> Manifest | None:
    """Return a manifest with only `step`, `order`, `tags` and `finite`, from the file's start.

    These fields stand before the long ones, so one short read gets them. The checksum is not
    verified. The result is None for format 1, or if the fields cannot be read in this way.
    """
    head = bytearray(_HEAD_BYTES)
    with suppress(OSError, ValueError, KeyError):
        filesystem.storage_for(folder).read_into(memoryview(head), folder / NAME, 0)
        if head.startswith(tuple(_HEADERS.values())):
            end_of_short_fields = head.index(b',\n "sources"')
            fields = json.loads(head[:end_of_short_fields] + b"}")
            return Manifest(
                fields["step"], fields["order"], fields["tags"], finite=fields["finite"]
            )
    return None


def stated_step(data: bytes) -> int | None:
    """Return the step in a manifest that may be damaged, or None if no step can be read."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        step = json.loads(data)["step"]
        if isinstance(step, int):
            return step
    return None


def read(folder: Location, present: Collection[str] = ()) -> Manifest | None:
    """Return the checked manifest of `folder`, or None if the folder has no manifest.

    `present` is a listing of the folder. If it lists a manifest that cannot be found, the error is
    raised.
    """
    try:
        return decode(filesystem.read(folder / NAME), folder)
    except (FileNotFoundError, NotADirectoryError):
        if NAME in present:
            raise
        return None


def metadata_files(present: Collection[str]) -> list[str]:
    """Return the names of DCP's metadata files among the file names in `present`.

    There is usually one such file. `dcp.save(use_collectives=False)` writes one for each rank.
    """
    if METADATA in present:
        return [METADATA]
    return sorted(name for name in present if re.fullmatch(r"__\d+\.metadata", name))


def is_checkpoint(present: Collection[str]) -> bool:
    """Return whether a folder with these file names is a DCP folder, ours or another tool's."""
    return NAME in present or bool(metadata_files(present))


def is_checkpoint_file(name: str) -> bool:
    """Return whether a file in a checkpoint's folder belongs to the checkpoint, not to the user."""
    return name == NAME or name.startswith(METADATA) or name.endswith((".distcp", METADATA))


def require_sizes(folder: Location, wanted: dict[str, int], found: dict[str, int | None]) -> None:
    """Raise `Damaged` if a `wanted` file is missing from the listing `found`, or is too short."""
    for name, wanted_size in wanted.items():
        size = found.get(name)
        if size is None:
            raise Damaged(
                f"{folder / name} is missing. Restore it, or use another checkpoint. Every rank "
                "must see the same file system."
            )
        if size < wanted_size:
            raise Damaged(
                f"{folder / name} is truncated: it has {size:,} of {wanted_size:,} bytes. Copy it "
                "again, or use another checkpoint."
            )
