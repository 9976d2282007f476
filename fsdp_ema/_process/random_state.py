"""Leaving the run's random generators as they were, around work that draws from them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def same_random_state(device: torch.device) -> Iterator[None]:
    """Restore the random generators of Python, NumPy, the CPU and `device` after the block."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    if device.type in ("cpu", "meta"):
        # With no devices, `fork_rng` restores only the CPU's generator, and any accelerator's type
        # will do. With "meta", it would restore nothing.
        accelerators = []
        device_type = "cuda"
    else:
        accelerators = [device]
        device_type = device.type
    try:
        with torch.random.fork_rng(accelerators, device_type=device_type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
