"""Whole weights for shipping: gathered from the ranks, and then written or streamed."""
