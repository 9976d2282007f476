"""Holding back a schedule-free optimizer's `eval()` and `train()` until a swap has ended.

Their `eval()` moves the weights, and their `train()` moves them back. A trainer may call the
first inside a swap and the second after it. The first move would then be made on the average and
be thrown away, and the second would damage the live weights. So during a swap these calls are
only noted, and they are made once the live weights are back.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

_SWITCHES = ("eval", "train")


def has_modes(optimizer: object) -> bool:
    return all(hasattr(type(optimizer), name) for name in _SWITCHES)


class HeldModeSwitches:
    """Notes the optimizers' calls of `eval()` and `train()`, in place of making them.

    Attributes:
        optimizers: Those of the given optimizers that have such modes.
    """

    def __init__(self, optimizers: Sequence[object]) -> None:
        self._calls: list[tuple[object, str]] = []
        self._replaced: list[tuple[object, str, object]] = []
        self.optimizers: list[Any] = list(filter(has_modes, optimizers))
        for optimizer in self.optimizers:
            for name in _SWITCHES:
                self._replaced.append((optimizer, name, vars(optimizer).get(name)))
                vars(optimizer)[name] = partial(self._calls.append, (optimizer, name))

    def discard(self) -> None:
        """Give the optimizers their methods back, and leave the noted calls unmade."""
        self._calls.clear()
        while self._replaced:
            optimizer, name, earlier = self._replaced.pop()
            del vars(optimizer)[name]
            if earlier is not None:  # that of an outer swap
                vars(optimizer)[name] = earlier

    def release(self) -> None:
        """Give the optimizers their methods back, and make the noted calls."""
        calls = list(self._calls)
        self.discard()
        for optimizer, name in calls:
            getattr(optimizer, name)()
