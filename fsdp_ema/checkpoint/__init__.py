"""Checkpoints that appear whole or not at all, and open at any world size.

They are ordinary folders of `torch.distributed.checkpoint` (DCP), on a disk or in an object store.
"""

from .items import ModelState
from .loading import load, resume
from .optimizer import OptimizerState
from .roots import latest
from .saving import StopSignal, async_save, save
from .values import PerRank

__all__ = [
    "ModelState",
    "OptimizerState",
    "PerRank",
    "StopSignal",
    "async_save",
    "latest",
    "load",
    "resume",
    "save",
]
