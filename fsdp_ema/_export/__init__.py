"""Exporting and streaming: gathering whole weights from the ranks, for use outside training."""
