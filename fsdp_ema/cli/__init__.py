"""The `fsdp-ema` command. But for `check`, it works in one process with no GPU or model code."""

from .command import main

__all__ = ["main"]
