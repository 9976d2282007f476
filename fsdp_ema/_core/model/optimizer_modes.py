"""Holding back a schedule-free optimizer's `eval()` and `train()` until a swap has ended.

Their `eval()` moves the weights, and their `train()` moves them back. A trainer may call the
first inside a swap and the second after it. The first move would then be made on the average and
be thrown away, and the second would damage the live weights. So during a swap these calls are
only noted, and they are made once the live weights are back.
"""

from collections.abc import Callable, Sequence
from functools import partial

_SWITCHES = ("eval", "train")


def put_off_mode_switches(optimizers: Sequence[object]) -> Callable[[], None]:
    """Hold back the optimizers' mode switches. Returns the call that makes them."""
    held_back: list[tuple[object, str]] = []
    replaced: list[tuple[object, str, object]] = []

    def hold_back(optimizer: object, name: str) -> None:
        held_back.append((optimizer, name))

    for optimizer in optimizers:
        if all(hasattr(type(optimizer), name) for name in _SWITCHES):
            for name in _SWITCHES:
                replaced.append((optimizer, name, vars(optimizer).get(name)))
                vars(optimizer)[name] = partial(hold_back, optimizer, name)

    def release() -> None:
        for optimizer, name, earlier in reversed(replaced):
            del vars(optimizer)[name]
            if earlier is not None:  # that of an outer swap
                vars(optimizer)[name] = earlier
        for optimizer, name in held_back:
            getattr(optimizer, name)()

    return release
