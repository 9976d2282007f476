"""The log lines and progress bars that the operator of a job sees."""

import logging
import time
from typing import NoReturn

from tqdm import tqdm

from .._base.locations import Location

log = logging.getLogger("fsdp_ema")
DELAY = 1  # seconds before a bar shows


def log_done(verb: str, path: Location, step: int | None, size: int, began: float) -> None:
    """Log one line for a finished save, load or export.

    `size` is in bytes, and `began` is the `time.perf_counter()` of the start.
    """
    at_step = "" if step is None else f"step {step}, "
    seconds = time.perf_counter() - began
    log.info(f"{verb} {path}: {at_step}{size:,} bytes, {seconds:.2f} s")


def progress(total: int, doing: str, is_wanted: bool = True) -> "tqdm[NoReturn]":
    """Return a progress bar over `total` bytes, labelled with `doing`.

    The bar shows only if it `is_wanted`, the work outlasts `DELAY`, and the output is a terminal.
    """
    # With `disable=None`, tqdm hides the bar unless it writes to a terminal.
    disable = None if is_wanted else True
    return tqdm(
        total=total,
        desc=doing,
        unit="B",
        unit_scale=True,
        delay=DELAY,
        leave=False,
        disable=disable,
    )
