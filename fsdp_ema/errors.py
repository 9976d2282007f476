"""The exceptions that the package raises, and its warnings."""

import inspect
import warnings
from types import FrameType

# A warning points at the innermost caller that is in none of these packages.
_LIBRARY_PACKAGES = ("fsdp_ema", "torch", "contextlib")


class EMAError(RuntimeError):
    """The error for a call that cannot be done right. The message gives the cause and the fix."""


class Damaged(EMAError):
    """Stored data differs from what was written. `resume` goes on to an earlier checkpoint."""


class NotFinite(EMAError):
    """Stored weights hold NaN or infinity. `resume` goes on to an earlier checkpoint."""


class NewerFormat(EMAError):
    """Stored data is in the format of a later release. `resume` stops, and tries no other."""


class EMAWarning(UserWarning):
    """The warning for a call that was done, with a result that may not be what was meant."""


def warn(message: str) -> None:
    """Give an `EMAWarning` that points at the user's own line."""
    frame = inspect.currentframe()
    stacklevel = 1
    while frame and _package_of(frame) in _LIBRARY_PACKAGES:
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, EMAWarning, stacklevel=stacklevel)


def _package_of(frame: FrameType) -> str:
    """Return the top-level package of the code that `frame` runs."""
    module_name = frame.f_globals.get("__name__", "")
    return module_name.partition(".")[0]
