"""The `fsdp-ema` command. Except for `check`, it runs in one process with no GPU or model code."""

from .command import main

__all__ = ["main"]
