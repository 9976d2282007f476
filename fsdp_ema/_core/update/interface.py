"""The description of one update, and the interface that every update kernel has.

In this folder, `shadows` are this rank's shards of shadow tensors, and `lives` are the matching
shards of the live weights.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Update(NamedTuple):
    """One update of a whole shadow, as the average asks for it.

    Attributes:
        decay: The share of the old average that is kept.
        step: The step of the update, which seeds the rounding of a 16-bit shadow.
        number: A counter that rises by 1 with each update, and seeds the dither.
        overlap: Whether an offloaded update may go on reading the weights after it has returned.
    """

    decay: float
    step: int
    number: int
    overlap: bool


class Move(NamedTuple):
    """The numbers with which a kernel computes `shadow.lerp_(live * gain, weight)`.

    Attributes:
        weight: `1 - decay`.
        gain: 1, except for a float32 shadow at a decay near 1. See [Note: slow decays].
        seed: The seed for rounding a 16-bit shadow. See [Note: stochastic rounding].
    """

    weight: float
    gain: float
    seed: str


class Kernel(Protocol):
    """The arithmetic of an update, for the list of shadows that the kernel was made with."""

    def __call__(self, lives: Sequence[Tensor], move: Move) -> None:
        """Move each shadow towards the tensor at the same position in `lives`."""
