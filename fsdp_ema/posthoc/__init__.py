"""Choosing the length of the average after training (post-hoc EMA, Karras et al. 2024).

[Note: post-hoc averages]

    profile    The share that each training step has in an average. In a `Power` average, step `t`
               has a share proportional to `t ** gamma`.
    width      A profile's standard deviation as a share of the run: `sigma_rel`.
    label      The name under which one of the kept averages is stored, such as "sigma_rel_0.05".
    snapshot   A checkpoint of the kept averages at one step.
    point      The kept averages at one step: a snapshot, or the present ones in memory.
    mixture    The share of each point's averages in a wanted average.

An average is linear in the weights. So if a weighted sum of stored profiles is close to a wanted
profile, the same sum of the stored averages is close to the wanted average. During training,
`PostHocEMA` keeps a few `Power` averages, and `history.py` stores snapshots of them. Afterwards,
`fitting.py` finds the mixture for any width by least squares, and `mixing.py` sums the tensors.
"""

from .posthoc_ema import PostHocEMA
from .search import Search

__all__ = ["PostHocEMA", "Search"]
