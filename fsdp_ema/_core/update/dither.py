"""The noise that keeps a float32 average moving at decays above 0.9999.

[Note: slow decays]
An update moves the average by `weight = 1 - decay` of its distance from the live value. In float32,
a move of under half a unit in the last place is rounded away, so with a tiny weight the average
stops short of the live value. Dither cures that. Scaling the live value by
`gain = 1 + g * eps / weight` adds about `g` units in the last place to the sum before it is
rounded, and a small move then tips the rounding with just the right chance. `g` is one normal draw
for the whole update, and the next update takes `-g`, so the noise does not pile up. It depends only
on the count of updates: it needs no memory, and gives the same bits for any sharding and resume.
"""

import random

import torch

# Decays above 0.9999 are dithered. The margin keeps out a 0.9999 that is a product of decays.
_DITHERED_BELOW = 0.999999e-4
_DITHER_DEVIATION = 0.6 * torch.finfo(torch.float32).eps


def dither_gain(weight: float, count: int) -> float:
    """The gain of a float32 shadow's `count`-th update. See [Note: slow decays]."""
    if weight >= _DITHERED_BELOW:
        return 1.0
    pair, is_second = divmod(count, 2)
    noise = random.Random(pair).gauss(0, _DITHER_DEVIATION)
    return 1 + (-noise if is_second else noise) / weight
