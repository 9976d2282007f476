"""The file that marks a DCP folder as complete and as ours, and says what is in it.

From format 2 on, its last field is a checksum of all the bytes before it. Format 3 has the same
fields. It marks a checkpoint with values that differ by rank, which release 0.2 would misread.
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

NAME = "fsdp_ema.json"
METADATA = ".metadata"
USUAL_FORMAT, BY_RANK_FORMAT = 2, 3

_STARTS = {number: b'{\n "format": %d,' % number for number in (USUAL_FORMAT, BY_RANK_FORMAT)}
_END = b',\n "crc32": "%08x"\n}\n'
_HEAD_BYTES = 4096
_NONE = type(None)
_REQUIRED = {"step": int, "order": int, "files": dict, "index_crc32": int, "sources": dict}
_OPTIONAL: dict[str, type | tuple[type, ...]] = {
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
    "after": (int, _NONE),
    "frozen": (str, _NONE),
}


@dataclass
class Models:
    """What an export needs to know when it has no model code. All go by the key in the state."""

    # For each key of a model's state dict, the tensor behind it. None if a hook computes it.
    sources: dict[str, dict[str, str | None]] = field(default_factory=dict)
    # The fields of a `ModelFolder`, or {"error": why there are none}.
    libraries: dict[str, dict[str, Any]] = field(default_factory=dict)
    # For each average, the key of its model. None if the state did not hold that model.
    own_model: dict[str, str | None] = field(default_factory=dict)


@dataclass
class SnapshotInfo:
    """What the manifest of a post-hoc snapshot has besides. See `posthoc.history`."""

    origin: int
    update_every: int
    gammas: dict[str, float]
    stretches: Sequence[tuple[str, int, int, int]] = ()
    frozen: str | None = None
    earlier: Sequence[str] = ()  # format 1 has this in place of `stretches`


@dataclass
class Manifest:
    """`to_bytes` has the stored name of each field. Format 1 has only those in `_REQUIRED`."""

    step: int
    order: int  # of saving, within the root
    tags: list[str] = field(default_factory=list)
    snapshot: SnapshotInfo | None = None
    after: int | None = None  # the step that the run had last saved or loaded in this root
    # The writer fills in the rest.
    format: int = USUAL_FORMAT
    finite: bool | None = None  # format 1 does not say
    models: Models = field(default_factory=Models)
    files: dict[str, int] = field(default_factory=dict)  # the size of each
    metadata_file: str = METADATA  # it has another name in a store
    metadata_crc32: int = 0

    def to_bytes(self) -> bytes:
        fields: dict[str, object] = {"step": self.step, "order": self.order}
        if self.snapshot:
            fields |= vars(self.snapshot)
            del fields["earlier"]
        fields |= {
            "tags": self.tags,
            "finite": self.finite,
            "after": self.after,
            "sources": self.models.sources,
            "libraries": self.models.libraries,
            "models": self.models.own_model,
            "files": self.files,
            "index": self.metadata_file,
            "index_crc32": self.metadata_crc32,
        }
        return encode(fields, self.format)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Manifest":
        snapshot = None
        if fields.keys() >= {"origin", "update_every", "gammas"}:
            known = fields.keys() & SnapshotInfo.__dataclass_fields__
            snapshot = SnapshotInfo(**{name: fields[name] for name in known})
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
    lines = (f'\n "{name}": {json.dumps(value)}' for name, value in fields.items())
    body = _STARTS[number] + ",".join(lines).encode()
    return body + _END % zlib.crc32(body)


def _start_that_fits_the_checksum(data: bytes) -> bytes | None:
    """Return the first bytes that `data` was written with, whatever has become of them."""
    for start in _STARTS.values():
        body = start + data[len(start) : -len(_END % 0)]
        if data.endswith(_END % zlib.crc32(body)):
            return start
    return None


def decode(data: bytes, folder: Location) -> Manifest:
    def damaged(how: str) -> Damaged:
        return Damaged(f"{folder / NAME} is damaged ({how}). Use another copy or checkpoint.")

    start = _start_that_fits_the_checksum(data)
    if start and not data.startswith(start):
        raise damaged("its checksum is wrong")
    record = parse_json(data, f"{folder / NAME}", max(_STARTS), _REQUIRED)
    if not start and (record["format"] != 1 or "crc32" in record):
        raise damaged("its checksum is wrong")
    for name, kind in (_REQUIRED | _OPTIONAL).items():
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
    """The step, order, tags and `finite` alone, unchecked. They stand before the long fields."""
    head = bytearray(_HEAD_BYTES)
    with suppress(OSError, ValueError, KeyError):
        filesystem.storage_for(folder).read_into(memoryview(head), folder / NAME, 0)
        if head.startswith(tuple(_STARTS.values())):
            fields = json.loads(head[: head.index(b',\n "sources"')] + b"}")
            return Manifest(
                fields["step"], fields["order"], fields["tags"], finite=fields["finite"]
            )
    return None


def stated_step(data: bytes) -> int | None:
    """The step in a manifest, sound or not."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        step = json.loads(data)["step"]
        return step if isinstance(step, int) else None
    return None


def read(folder: Location, present: Collection[str] = ()) -> Manifest | None:
    """None if the folder has no manifest. `present` is a listing of it, which has to agree."""
    try:
        return decode(filesystem.read(folder / NAME), folder)
    except (FileNotFoundError, NotADirectoryError):
        if NAME in present:
            raise
        return None


def metadata_files(present: Collection[str]) -> list[str]:
    """DCP's metadata file, or that of each rank that `dcp.save(use_collectives=False)` writes."""
    if METADATA in present:
        return [METADATA]
    return sorted(name for name in present if re.fullmatch(r"__\d+\.metadata", name))


def is_checkpoint(present: Collection[str]) -> bool:
    return NAME in present or bool(metadata_files(present))


def is_ours(name: str) -> bool:
    """Whether a file in a checkpoint's folder is part of it, and not one that a user put there."""
    return name == NAME or name.startswith(METADATA) or name.endswith((".distcp", METADATA))


def require_sizes(folder: Location, wanted: dict[str, int], found: dict[str, int | None]) -> None:
    """Refuse a file that is missing or too short."""
    for name, size in wanted.items():
        if (present := found.get(name)) is None:
            raise Damaged(
                f"{folder / name} is missing. Restore it, or use another checkpoint. Every rank "
                "must see the same file system."
            )
        if present < size:
            raise Damaged(
                f"{folder / name} is truncated: it has {present:,} of {size:,} bytes. Copy it "
                "again, or use another checkpoint."
            )
