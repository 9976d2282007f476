"""The log lines and progress bars that the operator of a job sees."""

import logging
import time
from typing import Any

from tqdm import tqdm

from .._base.locations import Location

log = logging.getLogger("fsdp_ema")
DELAY = 1  # seconds before a bar shows


def done(verb: str, path: Location, step: int | None, size: int, began: float) -> None:
    """One line on a save, load or export that `began` at that `time.perf_counter()`."""
    at_step = "" if step is None else f"step {step}, "
    log.info(f"{verb} {path}: {at_step}{size:,} bytes, {time.perf_counter() - began:.2f} s")


def progress(total: int, doing: str, is_wanted: bool = True) -> "tqdm[Any]":
    """A bar over `total` bytes. Short work never shows it, nor does a log file."""
    options: dict[str, Any] = {
        "delay": DELAY,
        "leave": False,
        "disable": None if is_wanted else True,
    }
    return tqdm(total=total, desc=doing, unit="B", unit_scale=True, **options)
