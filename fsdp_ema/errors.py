"""The exceptions that the package raises, and its warnings."""

import inspect
import warnings

# A warning points at the first caller that is none of these.
_NOT_THE_USER = ("fsdp_ema", "torch", "contextlib")


class EMAError(RuntimeError):
    """A call that cannot be done right. The message gives the cause and the fix."""


class Damaged(EMAError):
    """What is stored is not what was written. `resume` goes on to an earlier checkpoint."""


class NotFinite(EMAError):
    """A stored model or average holds NaN or infinity. `resume` goes on to an earlier one."""


class NewerFormat(EMAError):
    """Stored by a later release. Unlike damage, this is never passed over."""


class EMAWarning(UserWarning):
    """A call that was done, with a result that may not be what was meant."""


def warn(message: str) -> None:
    """Give an `EMAWarning` that points at the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, EMAWarning, stacklevel=level)
