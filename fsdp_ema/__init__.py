"""The exponential moving average of model weights, for FSDP2 and DTensor training."""

from . import checkpoint, posthoc, schedules
from .attachment import Handle
from .ema import EMA
from .errors import EMAError
from .schedules import Schedule
from .tracking import Filter

__all__ = ["EMA", "EMAError", "Filter", "Handle", "Schedule", "checkpoint", "posthoc", "schedules"]
