"""Leaving the run's random generators as they were, around work that draws from them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def same_random_state(device: torch.device) -> Iterator[None]:
    """Afterwards, the generators of Python, NumPy, the CPU and `device` are where they were."""
    in_python, in_numpy = random.getstate(), np.random.get_state()
    devices, kind = ([], "cuda") if device.type in ("cpu", "meta") else ([device], device.type)
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(in_python)
        np.random.set_state(in_numpy)
