"""Communication between ranks on a gloo group of our own, and the reads of an average that use it.

Begin with [Note: a collective call], in `collective.py`.
"""
