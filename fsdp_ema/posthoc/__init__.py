"""Choosing the length of the average after training (post-hoc EMA, Karras et al. 2024)."""

from .averages import PostHocEMA, Search

__all__ = ["PostHocEMA", "Search"]
