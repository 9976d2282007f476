"""The learning-rate curves that a `Window` imitates, and each step's share under them.

A *curve* falls from `f(0) = 1` to `f(1) = 0` as a window goes from its start to its end. A step's
*share* of the average is the amount by which the curve falls during that step.
"""

import math
from collections.abc import Callable

from .messages import nearest

Curve = Callable[[float], float]

CURVES: dict[str, Curve] = {
    "linear": lambda progress: 1 - progress,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
# The rounding error that a user's curve may have.
_TOLERANCE = 1e-9


def check_curve(anneal: str | Curve, steps: int) -> None:
    """Raise unless `anneal` is the name of a curve, or a valid curve for a window of `steps`.

    A valid curve gives no step a negative share, and its shares add up to 1.
    """
    if not callable(anneal):
        if not isinstance(anneal, str) or anneal not in CURVES:
            raise ValueError(f"anneal cannot be {anneal!r}. {nearest(anneal, CURVES)}")
        return
    values = [float(anneal(step / steps)) for step in range(steps + 1)]
    # Each test says what is right and is then negated, so that a NaN fails it.
    starts_at_one = abs(values[0] - 1) <= _TOLERANCE
    ends_at_zero = abs(values[-1]) <= _TOLERANCE
    if not (starts_at_one and ends_at_zero):
        raise ValueError(
            f"anneal must go from f(0) = 1 to f(1) = 0, but goes from {values[0]:g} to "
            f"{values[-1]:g}. Scale it so, or its shares will not add up to 1."
        )
    for step in range(1, steps + 1):
        falls_or_stays = values[step] <= values[step - 1] + _TOLERANCE
        if not falls_or_stays:
            raise ValueError(
                f"anneal must not rise, but f({step / steps:g}) = {values[step]:g} comes after "
                f"{values[step - 1]:g}. That step would get a negative share."
            )


def share_until(anneal: str | Curve, step: int, steps: int) -> float:
    """Return the sum of the shares of the first `step` steps, in a window of `steps`."""
    if step <= 0:
        return 0.0
    if step >= steps:
        return 1.0
    curve = anneal if callable(anneal) else CURVES[anneal]
    return max(1 - float(curve(step / steps)), 0.0)
