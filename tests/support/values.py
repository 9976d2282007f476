"""Holding and comparing the plain values of a checkpoint."""

from collections import deque

import numpy as np
import torch


def spelled_out(value):
    """Return a form of `value` for `==`, in which types, the order of keys and dtypes count too."""
    if isinstance(value, dict):
        return type(value), [(key, spelled_out(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), [spelled_out(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist()
    return type(value), value


class Holder:
    """The smallest object with a `state_dict()`: it holds one value."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]
