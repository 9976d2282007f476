"""The base class of `EMA`, by which the layers below it recognize one and reach its average."""

from typing import NoReturn

from ...errors import EMAError
from .average import Average


class NotPicklable:
    """Refuses pickling, which is what DCP does to a `Stateful` that is not at the top level."""

    def __reduce__(self) -> NoReturn:
        raise EMAError(
            f"{type(self).__name__} cannot be pickled or copied: only one rank's shards would be "
            'kept. Make it a top-level value of the state, as in {"ema": ema}, or save its '
            "state_dict()."
        )


class HasAverage(NotPicklable):
    """The base of `EMA`, by which the layers below it know one."""

    _average: Average


def average_of(ema: HasAverage) -> Average:
    """The one way from the class that users see to what does the work."""
    return ema._average  # noqa: SLF001
