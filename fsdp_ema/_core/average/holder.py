"""The base class of `EMA`, by which the layers below it recognize one and reach its average."""

from ..._base.not_picklable import NotPicklable
from .average import Average


class HasAverage(NotPicklable):
    """The base of `EMA`, by which the layers below it know one."""

    _average: Average


def average_of(ema: HasAverage) -> Average:
    """The one way from the class that users see to what does the work."""
    return ema._average  # noqa: SLF001
