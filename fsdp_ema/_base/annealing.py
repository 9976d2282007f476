"""The learning-rate curves that a `Window` imitates, and each step's share under them."""

import math
from collections.abc import Callable

from .messages import nearest

Curve = Callable[[float], float]

CURVES: dict[str, Curve] = {
    "linear": lambda progress: 1 - progress,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
_ROUNDING = 1e-9


def check_curve(anneal: str | Curve, steps: int) -> None:
    """Refuse a curve that would give a negative share, or shares that do not add up to 1."""
    if not callable(anneal):
        if not isinstance(anneal, str) or anneal not in CURVES:
            raise ValueError(f"anneal cannot be {anneal!r}. {nearest(anneal, CURVES)}")
        return
    values = [float(anneal(step / steps)) for step in range(steps + 1)]
    if not (abs(values[0] - 1) <= _ROUNDING and abs(values[-1]) <= _ROUNDING):
        raise ValueError(
            f"anneal must go from f(0) = 1 to f(1) = 0, but goes from {values[0]:g} to "
            f"{values[-1]:g}. Scale it so, or its shares will not add up to 1."
        )
    for step in range(1, steps + 1):
        if not values[step] <= values[step - 1] + _ROUNDING:
            raise ValueError(
                f"anneal must not rise, but f({step / steps:g}) = {values[step]:g} comes after "
                f"{values[step - 1]:g}. That step would get a negative share."
            )


def share_until(anneal: str | Curve, step: int, steps: int) -> float:
    """The shares of the first `step` steps of a window of `steps`, taken together."""
    if step <= 0:
        return 0.0
    if step >= steps:
        return 1.0
    curve = anneal if callable(anneal) else CURVES[anneal]
    return max(1 - float(curve(step / steps)), 0.0)
