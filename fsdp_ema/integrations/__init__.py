"""The integrations with trainers, one module for each trainer.

Importing this package imports no trainer. Only a trainer's own integration does.
"""

# Import the code for exports now, so that the export at the end of a long run cannot fail on an
# import.
from .. import _outer_calls  # noqa: F401


def missing_extra(extra: str) -> ImportError:
    """Return the error for an integration whose trainer is not installed."""
    return ImportError(
        f"fsdp_ema.integrations.{extra} needs a package that is not installed. Install the extra "
        f"fsdp-ema[{extra}]; in a checkout, that is: pip install '.[{extra}]'"
    )
