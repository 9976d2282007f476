"""The code that a training loop needs to keep an average.

Nothing in this package opens a file or runs a collective.
"""
