"""What every kernel of the update is given, and what it must do."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Update(NamedTuple):
    """One update of a whole shadow."""

    decay: float
    step: int  # it seeds the rounding of a 16-bit shadow
    number: int  # it rises by 1 with each update, and seeds the dither
    overlap: bool  # whether an offloaded update may go on reading the weights after it returns


class Move(NamedTuple):
    """One update: `shadow.lerp_(live * gain, weight)`."""

    weight: float
    gain: float  # 1, but for a float32 shadow at a slow decay
    seed: str  # for rounding a 16-bit shadow


class Kernel(Protocol):
    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        """Move the shadows that it was made for towards `lives`."""
