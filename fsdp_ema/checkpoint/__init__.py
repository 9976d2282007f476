"""Checkpoints that appear whole or not at all, and open at any world size.

They are ordinary folders of `torch.distributed.checkpoint` (DCP), on a disk or in an object store.
"""

from ._items.model_state import ModelState
from ._items.optimizer_state import OptimizerState
from ._items.per_rank import PerRank
from .finding import latest
from .loading import load, resume
from .saving import async_save, save
from .stop_signal import StopSignal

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
