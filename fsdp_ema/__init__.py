"""The exponential moving average of model weights, for FSDP2 and DTensor training."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import schedules
from ._base.locations import Url
from ._core.hooks.attach import Handle
from ._core.model.filters import Filter
from ._version import __version__
from .ema import EMA
from .errors import EMAError, EMAWarning
from .schedules import Schedule

__all__ = [
    "EMA",
    "EMAError",
    "EMAWarning",
    "Filter",
    "Handle",
    "Schedule",
    "TensorSpec",
    "Url",
    "WeightStream",
    "__version__",
    "checkpoint",
    "posthoc",
    "schedules",
]

# These names are outside the core, so they are imported when they are first used.
if TYPE_CHECKING:
    from . import checkpoint, posthoc
    from ._export.stream import TensorSpec, WeightStream
else:
    # This is hidden from type checkers, which would otherwise accept every misspelt name.
    def __getattr__(name: str) -> object:
        """Import and return a public name that is outside the core."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Load the export code with any of these names. The top of `_outer_calls.py` says why.
        outer_calls = import_module("._outer_calls", __name__)
        if name in ("checkpoint", "posthoc"):
            return import_module(f".{name}", __name__)
        return getattr(outer_calls, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
