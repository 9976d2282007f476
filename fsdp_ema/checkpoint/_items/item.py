"""What every top-level value of a checkpoint has to be able to do."""

from abc import ABC, abstractmethod

from ..._base.not_picklable import NotPicklable
from .capture import Capture
from .plan import LoadPlan


class Item(NotPicklable, ABC):
    """Averages, models, optimizers and other values each know how they are stored.

    These methods are for `save` and `load` to call, and are no part of the released interface.
    """

    @abstractmethod
    def capture(self, key: str, capture: Capture) -> None:
        """Add this rank's part of the value under `key`."""

    @abstractmethod
    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Check what is stored under `key`, and add the steps that load it. Change nothing."""

    def plan_absence(self, plan: LoadPlan) -> None:
        """Called in place of `plan_load` if the key is optional, and the checkpoint lacks it."""
