"""The integrations with trainers, one module for each trainer.

Importing this package imports no trainer. Only a trainer's own integration does.
"""

from importlib import import_module

# Import the code for exports now, so that the export at the end of a long run cannot fail on an
# import.
from .. import _outer_calls  # noqa: F401


def missing_extra(extra: str) -> ImportError:
    """Return the error for an integration whose trainer is not installed."""
    return ImportError(
        f"fsdp_ema.integrations.{extra} needs a package that is not installed. Install the extra "
        f"fsdp-ema[{extra}]; in a checkout, that is: pip install '.[{extra}]'"
    )


def require_version(package: str, oldest: str) -> None:
    """Raise `ImportError` if a trainer's package is older than its integration needs.

    An integration relies on private parts of its trainer, and on how the trainer saves and loads.
    With an older release it could go wrong without an error.
    """
    from packaging.version import Version  # which comes with each trainer

    installed = import_module(package).__version__
    if Version(installed) < Version(oldest):
        raise ImportError(
            f"This integration of fsdp_ema needs {package} {oldest} or later, and {installed} is "
            f"installed. Upgrade with: pip install --upgrade {package}. Or keep {installed}, and "
            "use fsdp_ema.EMA in a training loop of your own; its exports work there too."
        )
