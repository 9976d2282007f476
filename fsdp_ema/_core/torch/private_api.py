"""Helpers for code that uses torch's private names.

No private name is looked up at import, so a missing one fails only the feature that needs it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from ...errors import EMAError


@contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """Around the use of private names, as a block or a decorator: say which one is missing."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise EMAError(
            f"{feature} needs a private part of torch that torch {torch.__version__} lacks "
            f"({error}). Use a version of torch that the README lists, or upgrade fsdp_ema."
        ) from error


def caller_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
