"""Choosing the length of the average after training (post-hoc EMA, Karras et al. 2024)."""

from .posthoc_ema import PostHocEMA
from .search import Search

__all__ = ["PostHocEMA", "Search"]
