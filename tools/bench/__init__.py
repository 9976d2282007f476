"""The cases of `benchmark.py`. Each runs on every rank and yields rows of the report."""
