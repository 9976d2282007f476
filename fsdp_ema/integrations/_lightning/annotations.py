"""Lightning's classes, for use in annotations only.

A user may have `lightning.pytorch`, `pytorch_lightning` or both, and each package has classes of
its own. A type checker gets those of the first. At run time the names stand for `Any`, so that
neither package is needed to evaluate an annotation.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["LightningModule", "Trainer"]

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
else:
    LightningModule = Trainer = Any
