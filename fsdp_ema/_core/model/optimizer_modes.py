"""Holding back a schedule-free optimizer's `eval()` and `train()` until a swap has ended.

The `eval()` of such an optimizer moves the weights, and its `train()` moves them back. A trainer
may call `eval()` inside a swap and `train()` after the swap. `eval()` would then move the average,
which the end of the swap throws away, and `train()` would damage the live weights. So during a swap
these calls are only recorded, and they are made once the live weights are back.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

_MODE_METHODS = ("eval", "train")


def has_modes(optimizer: object) -> bool:
    """Return whether the optimizer's class has `eval()` and `train()`, as schedule-free ones do."""
    return all(hasattr(type(optimizer), name) for name in _MODE_METHODS)


class _Override(NamedTuple):
    """An instance attribute that we have set on an optimizer, to hide a method of its class."""

    optimizer: object
    method_name: str
    previous: object  # the attribute that was there before, such as an outer swap's, or None


class HeldModeSwitches:
    """Records the optimizers' calls of `eval()` and `train()`, in place of making them.

    Attributes:
        optimizers: The given optimizers that have these two methods.
    """

    def __init__(self, optimizers: Sequence[object]) -> None:
        self._held_calls: list[tuple[object, str]] = []  # each optimizer and method name, in order
        self._overrides: list[_Override] = []
        self.optimizers: list[Any] = list(filter(has_modes, optimizers))
        for optimizer in self.optimizers:
            for name in _MODE_METHODS:
                self._overrides.append(_Override(optimizer, name, vars(optimizer).get(name)))
                vars(optimizer)[name] = partial(self._held_calls.append, (optimizer, name))

    def discard(self) -> None:
        """Give the optimizers their methods back, and drop the recorded calls."""
        self._held_calls.clear()
        while self._overrides:
            optimizer, name, previous = self._overrides.pop()
            del vars(optimizer)[name]
            if previous is not None:
                vars(optimizer)[name] = previous

    def release(self) -> None:
        """Give the optimizers their methods back, and make the recorded calls."""
        calls = list(self._held_calls)
        self.discard()
        for optimizer, name in calls:
            getattr(optimizer, name)()
