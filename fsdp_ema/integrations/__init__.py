"""One module for each trainer. Each imports its trainer, and nothing else here does."""

from .. import _outer_calls  # noqa: F401  # now, and not at the export that ends a long run


def missing_extra(extra: str) -> ImportError:
    return ImportError(
        f"fsdp_ema.integrations.{extra} needs a package that is not installed. Install the extra "
        f"fsdp-ema[{extra}]; in a checkout, that is: pip install '.[{extra}]'"
    )
