"""Several averages that are one value of a checkpoint."""

from abc import ABC, abstractmethod
from typing import Any

from ..ema import EMA, TopLevelOnly

RECORD = "record"


class Bundle(TopLevelOnly, ABC):
    """Stored as `{label: an EMA's state, ..., "record": text}`. `PostHocEMA` is one."""

    _members: dict[str, EMA]

    @abstractmethod
    def _record(self) -> str:
        """What there is to store besides the averages."""

    @abstractmethod
    def _parse_record(self, text: str) -> Any:
        """Check a stored record, and change nothing."""

    @abstractmethod
    def _take_record(self, parsed: Any) -> None:
        """Continue from a parsed record, or from None if the checkpoint had none."""
