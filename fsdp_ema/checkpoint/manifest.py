"""The file that marks a DCP folder as complete and as ours, and says when it was saved."""

import json
import zlib
from pathlib import Path
from typing import Any

from .. import disk
from ..errors import EMAError
from ..state import parse_json

NAME = "fsdp_ema.json"
INDEX = ".metadata"
FORMAT = 1


def exists(folder: Path) -> bool:
    return (folder / NAME).is_file()


def read(folder: Path) -> dict[str, Any]:
    keys = "step", "order", "files", "index_crc32", "sources"
    return parse_json((folder / NAME).read_bytes(), str(folder / NAME), FORMAT, keys)


def write(folder: Path, **fields: Any) -> None:
    files = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
    checksum = zlib.crc32((folder / INDEX).read_bytes())
    record = {"format": FORMAT, **fields, "files": files, "index_crc32": checksum}
    (folder / NAME).write_text(json.dumps(record, indent=1) + "\n")
    disk.flush(folder / NAME)


def require_size(file: Path, size: int) -> None:
    """Refuse a file that is missing or has fewer than `size` bytes."""
    if not file.is_file():
        raise EMAError(
            f"{file} is missing. Restore it, or use another checkpoint. Every rank must see the "
            "same file system."
        )
    if (found := file.stat().st_size) < size:
        raise EMAError(
            f"{file} is truncated: it has {found:,} of {size:,} bytes. Copy it again, or use "
            "another checkpoint."
        )


def require_files(folder: Path, record: dict[str, Any]) -> None:
    for name, size in record["files"].items():
        require_size(folder / name, size)
