"""Whole weights, from any source, into the files that people ship."""
