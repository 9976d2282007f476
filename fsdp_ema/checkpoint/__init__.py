"""Checkpoints that appear whole or not at all, and open at any world size.

They are ordinary folders of `torch.distributed.checkpoint` (DCP).
"""

from .catalog import latest
from .loading import load
from .model import ModelState
from .optimizer import OptimizerState
from .saving import async_save, save

__all__ = ["ModelState", "OptimizerState", "async_save", "latest", "load", "save"]
