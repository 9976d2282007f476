"""`Item`: the interface through which `save` and `load` handle each top-level value of a state."""

from abc import ABC, abstractmethod

from ..._base.not_picklable import NotPicklable
from .capture import Capture
from .plan import LoadPlan


class Item(NotPicklable, ABC):
    """A top-level value of a checkpoint's state, which knows how it is saved and loaded.

    Averages, models, optimizers and other values each have a subclass. These methods are for `save`
    and `load` to call, and are no part of the released interface.
    """

    @abstractmethod
    def capture(self, key: str, capture: Capture) -> None:
        """Add this rank's part of the value to `capture`, under `key`."""

    @abstractmethod
    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Check what is stored under `key`, and add the steps that load it to `plan`.

        This must not change the value. See [Note: planning a load].
        """

    def plan_absence(self, plan: LoadPlan) -> None:
        """Plan for an optional key that the checkpoint lacks. Called in place of `plan_load`."""
