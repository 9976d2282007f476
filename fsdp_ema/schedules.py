"""Decay as a pure function of `n = 1, 2, ...`, the count of steps since the average began.

Each class is such a function: call it with `n`, and it returns the decay.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ._base.annealing import check_curve, share_until
from ._base.arguments import fraction, integer, positive

Schedule = Callable[[int], float]
"""Any function from `n` to a decay between 0 and 1."""

__all__ = [
    "Constant",
    "Cosine",
    "Debiased",
    "HalfLife",
    "LinearRamp",
    "Power",
    "Rational",
    "Schedule",
    "Shifted",
    "Uniform",
    "Warmup",
    "Window",
]


@dataclass(frozen=True)
class Constant:
    """The same decay at every step.

    Args:
        decay: Between 0 and 1.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> Constant(0.999)(7)
        0.999
    """

    decay: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "decay", fraction("decay", self.decay))

    def __call__(self, n: int) -> float:
        return self.decay


@dataclass(frozen=True)
class Warmup:
    """A decay that is 0 at the first step, and then `1 - (1 + (n-1)/inv_gamma)^-power`, clamped.

    Args:
        max_decay: The upper clamp.
        inv_gamma: Stretches the warm-up. With 10, it takes ten times as many steps.
        power: How fast the decay nears 1.
        min_decay: The lower clamp, from the second step on.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> [round(Warmup()(n), 3) for n in (1, 2, 3)]
        [0.0, 0.37, 0.519]
    """

    max_decay: float = 0.9999
    inv_gamma: float = 1
    power: float = 2 / 3
    min_decay: float = 0

    def __post_init__(self) -> None:
        positive("inv_gamma", self.inv_gamma)
        positive("power", self.power)
        if fraction("min_decay", self.min_decay) > fraction("max_decay", self.max_decay):
            raise ValueError(
                f"min_decay ({self.min_decay}) must not be above max_decay ({self.max_decay})."
            )

    def __call__(self, n: int) -> float:
        if n == 1:
            return 0.0
        decay = 1 - (1 + (n - 1) / self.inv_gamma) ** -self.power
        return min(max(decay, self.min_decay), self.max_decay)


@dataclass(frozen=True)
class Rational:
    """A decay that warms up as `min(max_decay, (1+n) / (10+n))`. It is the default schedule.

    Args:
        max_decay: The upper clamp.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> Rational()(2)
        0.25
    """

    max_decay: float = 0.9999

    def __post_init__(self) -> None:
        fraction("max_decay", self.max_decay)

    def __call__(self, n: int) -> float:
        return min(self.max_decay, (1 + n) / (10 + n))


def _relative_width(gamma: float) -> float:
    """Return the `sigma_rel` of a `Power` average. It falls as `gamma` rises."""
    return math.sqrt((gamma + 1) / (gamma + 3)) / (gamma + 2)


def _gamma_for(sigma_rel: float) -> float:
    """Invert `_relative_width`."""
    # Bisection gives the same bits on every machine, which a polynomial solver would not.
    low = 0.0
    high = 1 / sigma_rel
    for _ in range(100):
        middle = (low + high) / 2
        if _relative_width(middle) > sigma_rel:
            low = middle
        else:
            high = middle
    return low


@dataclass(frozen=True)
class Power:
    """The decay `(1 - 1/n)^(gamma+1)`, whose average has a width in proportion to the run so far.

    The width is the standard deviation of the step number, with each step weighted by its share of
    the average. Give the width as `sigma_rel`, or give `gamma`. The other is filled in, by
    `sigma_rel^2 = (gamma+1) / ((gamma+2)^2 (gamma+3))` (Karras et al. 2024).

    Args:
        sigma_rel: The width as a share of the run, up to 0.2886.
        gamma: Step `t` has a share of the average that is proportional to `t^gamma`. 0 or more.

    Raises:
        ValueError: An argument is out of range, or both or neither are given.

    Examples:
        >>> round(Power(sigma_rel=0.1).gamma, 3)
        6.937
    """

    sigma_rel: float | None = None
    gamma: float | None = None

    def __post_init__(self) -> None:
        if (self.sigma_rel is None) == (self.gamma is None):
            raise ValueError("Power takes one of sigma_rel and gamma, as in Power(sigma_rel=0.1).")
        if self.gamma is not None:
            gamma = positive("gamma", self.gamma, or_zero=True)
            object.__setattr__(self, "sigma_rel", _relative_width(gamma))
            return
        sigma_rel = positive("sigma_rel", self.sigma_rel)
        if sigma_rel > _relative_width(0):
            raise ValueError(
                f"sigma_rel must be at most 0.2886, the width of a plain mean, not {sigma_rel}."
            )
        object.__setattr__(self, "gamma", _gamma_for(sigma_rel))

    @property
    def exponent(self) -> float:
        """The exponent in the decay's formula, `gamma + 1`."""
        assert self.gamma is not None
        return self.gamma + 1

    def __call__(self, n: int) -> float:
        return (1 - 1 / n) ** self.exponent

    def __repr__(self) -> str:
        return f"Power(sigma_rel={self.sigma_rel:.10g})"


@dataclass(frozen=True)
class HalfLife:
    """The decay `0.5^(1 / min(steps, n * rampup))`: a step's share halves every `steps` steps.

    Args:
        steps: The half-life.
        rampup: Limits the half-life to this share of the steps so far.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> HalfLife(steps=1)(5)
        0.5
    """

    steps: float
    rampup: float | None = None

    def __post_init__(self) -> None:
        positive("steps", self.steps)
        if self.rampup is not None:
            positive("rampup", self.rampup)

    @classmethod
    def from_samples(
        cls, samples: float, batch_size: float, rampup: float | None = None
    ) -> "HalfLife":
        """Make a schedule whose half-life is counted in training samples.

        Args:
            samples: The half-life.
            batch_size: The samples in one step, over all ranks.
            rampup: Limits the half-life to this share of the samples so far.

        Returns:
            The schedule.

        Raises:
            ValueError: An argument is not above 0.
        """
        return cls(positive("samples", samples) / positive("batch_size", batch_size), rampup)

    def __call__(self, n: int) -> float:
        half_life = self.steps
        if self.rampup:
            half_life = min(half_life, n * self.rampup)
        return 0.5 ** (1 / half_life)


@dataclass(frozen=True)
class LinearRamp:
    """A decay that rises in a straight line: `min(max(n - flat, 0) * rate, max_decay)`.

    Args:
        rate: The rise in each step.
        max_decay: The upper clamp.
        flat: Steps at 0 before the rise.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> LinearRamp(rate=0.25, max_decay=0.9, flat=1)(3)
        0.5
    """

    rate: float
    max_decay: float
    flat: int = 0

    def __post_init__(self) -> None:
        positive("rate", self.rate, or_zero=True)
        fraction("max_decay", self.max_decay)
        integer("flat", self.flat)

    def __call__(self, n: int) -> float:
        return min(max(n - self.flat, 0) * self.rate, self.max_decay)


@dataclass(frozen=True)
class Cosine:
    """Half a cosine wave from `start` at the first step to `end`, `steps` steps later.

    Args:
        start: The first decay.
        end: The last decay, which then stays.
        steps: The length of the wave.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> [round(Cosine(0.5, 1.0, steps=2)(n), 3) for n in (1, 2, 3, 4)]
        [0.5, 0.75, 1.0, 1.0]
    """

    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        fraction("start", self.start)
        fraction("end", self.end)
        integer("steps", self.steps, 1)

    def __call__(self, n: int) -> float:
        elapsed = min(n - 1, self.steps)
        remaining = (1 + math.cos(math.pi * elapsed / self.steps)) / 2  # falls from 1 to 0
        return self.end - (self.end - self.start) * remaining


@dataclass(frozen=True)
class Debiased:
    """A constant decay `b`, corrected so that the starting weights keep no share.

    The formula is `b (1 - b^(n-1)) / (1 - b^n)`.

    Args:
        decay: `b`, below 1.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> round(Debiased(0.999)(2), 5)
        0.49975
    """

    decay: float

    def __post_init__(self) -> None:
        if fraction("decay", self.decay) == 1:
            raise ValueError("Debiased needs a decay below 1. Its limit at 1 is Uniform().")

    def __call__(self, n: int) -> float:
        return self.decay * (1 - self.decay ** (n - 1)) / (1 - self.decay**n)


@dataclass(frozen=True)
class Uniform:
    """The decay `1 - 1/n`: the plain mean of all steps, as in stochastic weight averaging.

    Examples:
        >>> Uniform()(4)
        0.75
    """

    def __call__(self, n: int) -> float:
        return 1 - 1 / n


@dataclass(frozen=True)
class Window:
    """A schedule that merges the weights of a window of steps, in place of annealing.

    A window is `steps` steps long, and one ends at each multiple of `every`.

    `anneal` is the learning-rate curve `f` to imitate. The weights after step `j` of a window of
    `K` steps get the share `f((j-1)/K) - f(j/K)`, so "linear" gives their plain mean (Tian et al.
    2025, "WSM"). With `C(j) = 1 - f(j/K)` the decay is `C(j-1) / C(j)`. Between windows it is 1.

    Args:
        steps: The length of a window.
        every: The distance between the ends of two windows. None is `steps`.
        anneal: "linear", "1-sqrt", "cosine", or a function falling from `f(0) = 1` to `f(1) = 0`.

    Raises:
        ValueError: An argument is bad: `steps` is below 1 or above `every`, or the curve is
            unknown, rises or has other ends.

    Examples:
        >>> [round(Window(3, every=4)(n), 3) for n in (1, 2, 3, 4, 5)]
        [1.0, 0.0, 0.5, 0.667, 1.0]
    """

    steps: int
    every: int | None = None
    anneal: Literal["linear", "1-sqrt", "cosine"] | Callable[[float], float] = "linear"

    def __post_init__(self) -> None:
        steps = integer("steps", self.steps, 1)
        every = steps if self.every is None else integer("every", self.every, 1)
        if steps > every:
            raise ValueError(
                f"A window of {steps} steps cannot end every {every} steps, since an average "
                "holds one window. For windows that overlap, use EMAs with different start_steps."
            )
        object.__setattr__(self, "steps", steps)
        object.__setattr__(self, "every", every)
        check_curve(self.anneal, steps)

    @property
    def gap(self) -> int:
        """The number of steps between the end of one window and the start of the next."""
        return (self.every or self.steps) - self.steps

    def decay_over(self, after: int, until: int, since: int = 0) -> float:
        """Return the product of the decays of the steps `after + 1` to `until`.

        Args:
            after: The `n` just before the first of those steps.
            until: The `n` of the last of those steps.
            since: The average has missed the steps up to this `n`. Their share of the window is
                spread over the later steps.

        Returns:
            The decay that gives the weights at `until` the shares of all those steps.
        """
        period = self.gap + self.steps
        # Find the last window that has begun by `until`. `start` is the `n` before its first step.
        window_index = (until - self.gap - 1) // period
        start = window_index * period + self.gap
        if start < 0:  # the first window has not begun
            return 1.0
        # These are values of `C`, as the class's docstring defines it.
        missed = share_until(self.anneal, since - start, self.steps)
        before = share_until(self.anneal, after - start, self.steps)
        now = share_until(self.anneal, until - start, self.steps)
        if now > missed:
            return min((before - missed) / (now - missed), 1.0)
        return 1.0  # no step so far has a share

    def __call__(self, n: int) -> float:
        return self.decay_over(n - 1, n)


@dataclass(frozen=True)
class Shifted:
    """Another schedule, moved in time: `schedule(n + steps)`.

    With `steps=start_step`, the schedule counts from the start of training.

    Args:
        schedule: Any schedule.
        steps: How far to shift it. A negative shift holds the first decay until `n + steps` is 1.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> Shifted(Uniform(), steps=3)(1)
        0.75
    """

    schedule: Schedule
    steps: int

    def __post_init__(self) -> None:
        if not callable(self.schedule) or isinstance(self.schedule, type):
            raise ValueError(f"Shifted needs a schedule such as Uniform(), not {self.schedule!r}.")
        if isinstance(self.schedule, Window):
            raise ValueError("A Window cannot be shifted. To move its windows, use start_step.")
        integer("steps", self.steps, least=None)

    def __call__(self, n: int) -> float:
        return self.schedule(max(n + self.steps, 1))
