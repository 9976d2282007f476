"""Writes that outlast a crash: data reaches the disk before the name that publishes it."""

import os
from pathlib import Path


def flush(path: Path) -> None:
    """Wait until a file's data, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(finished: Path, name: Path) -> None:
    """Give a finished file, or a folder of flushed files, its name in one atomic step."""
    flush(finished)
    os.replace(finished, name)
    flush(name.parent)


def make_folder(path: Path) -> None:
    """`mkdir -p`, flushed: a checkpoint is only as safe as the folders above it."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        flush(folder.parent)
