"""The noise that keeps a float32 average moving at decays above 0.9999.

[Note: slow decays]
The *weight* of an update is `1 - decay`. A *ulp* (unit in the last place) is the distance between
two neighbouring float32 values. *Dither* is noise that is added to a value before it is rounded.

An update moves the average by `weight` times its distance from the live value. In float32, a move
of under half a ulp is rounded away, so with a tiny weight the average stops short of the live
value. Dither cures that. Scaling the live value by `gain = 1 + g * eps / weight` adds about `g`
ulps to the sum before it is rounded. A small move then tips the rounding with just the right
chance.

`g` is one normal draw for the whole update. The next update takes `-g`, so the noise does not pile
up. `g` depends only on the count of updates, so dither needs no memory, and gives the same bits for
any sharding and after a resume.
"""

import random

import torch

# Weights below this one, which are decays above 0.9999, are dithered. The limit is slightly under
# 1e-4, so that a decay of 0.9999 is not dithered when it is a rounded product of decays.
_DITHERED_BELOW_WEIGHT = 0.999999e-4
# The standard deviation of `g * eps`.
_DITHER_DEVIATION = 0.6 * torch.finfo(torch.float32).eps


def dither_gain(weight: float, count: int) -> float:
    """Return the gain of a float32 shadow's `count`-th update. See [Note: slow decays]."""
    if weight >= _DITHERED_BELOW_WEIGHT:
        return 1.0
    # Updates come in pairs that share one draw, with opposite signs.
    pair_index, is_second_of_pair = divmod(count, 2)
    noise = random.Random(pair_index).gauss(0, _DITHER_DEVIATION)
    if is_second_of_pair:
        noise = -noise
    return 1 + noise / weight
