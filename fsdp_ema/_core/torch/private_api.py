"""Helpers for code that uses torch's private names.

No private name is looked up at import, so a missing name fails only the feature that needs it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from ...errors import EMAError


@contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """Turn a missing private name into an `EMAError` that gives the name and the `feature`.

    Use this as a `with` block or as a decorator. `feature` is the subject of the error's sentence.
    """
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise EMAError(
            f"{feature} needs a private part of torch that torch {torch.__version__} lacks "
            f"({error}). Use a version of torch that the README lists, or upgrade fsdp_ema."
        ) from error


def caller_frames() -> Iterator[FrameType]:
    """Yield the frames of this thread's stack, from the caller outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
