"""Deciding when an average steps: hooks on optimizers, and the end of a trainer's batch."""
