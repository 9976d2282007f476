"""The exponential moving average of model weights, for FSDP2 and DTensor training."""

from . import checkpoint, posthoc, schedules
from ._average.optimizer_hooks import Handle
from ._base.report import __version__
from ._base.storage.interface import Url
from ._export.stream import TensorSpec, WeightStream
from ._model.filters import Filter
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
