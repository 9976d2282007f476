"""The `fsdp-ema` command. It works in one process, with no GPU and no model code."""

from .arguments import main

__all__ = ["main"]
