"""One module for each trainer. Each imports its trainer, and nothing else here does."""


def missing_extra(extra: str) -> ImportError:
    return ImportError(
        f"fsdp_ema.integrations.{extra} needs a package that is not installed. Install the extra "
        f"fsdp-ema[{extra}]; in a checkout, that is: pip install '.[{extra}]'"
    )
