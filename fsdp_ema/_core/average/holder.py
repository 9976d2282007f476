"""The base class of `EMA`, by which the layers below `ema.py` recognize an EMA."""

from ..._base.not_picklable import NotPicklable
from .average import Average


class HasAverage(NotPicklable):
    """The base class of `EMA`. Code that may not import `EMA` tests for this class in its place."""

    _average: Average


def average_of(ema: HasAverage) -> Average:
    """Return the `Average` behind an `EMA`. Code outside `EMA` has no other way to reach it."""
    return ema._average  # noqa: SLF001
