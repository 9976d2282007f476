"""The exponential moving average of model weights, for FSDP2 and DTensor training."""

from . import checkpoint, posthoc, schedules
from ._base.locations import Url
from ._core.hooks.attach import Handle
from ._core.model.filters import Filter
from ._export.stream import TensorSpec, WeightStream
from ._version import __version__
from .ema import EMA
from .errors import EMAError
from .schedules import Schedule

__all__ = [
    "EMA",
    "EMAError",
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
