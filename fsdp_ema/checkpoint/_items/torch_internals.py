"""The private state of optimizers that a trial step has to leave alone. See [Note: trial steps]."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import Optimizer


def stateless_copy(optimizer: Optimizer, group: dict[str, Any]) -> Optimizer:
    """Return a copy of `optimizer` for `group` alone, with no state, step hooks or patched `step`.

    A step of the copy changes nothing in `optimizer`, nor in any optimizer that `optimizer` wraps.
    """
    duplicate = object.__new__(type(optimizer))
    # Copy each attribute that a step could change in place. The others are shared.
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer):
            value = stateless_copy(value, group)
        elif isinstance(value, dict | list | set):
            value = copy.copy(value)
        elif isinstance(value, Tensor) and value.numel() == 1:  # such as a count of steps
            value = value.detach().clone()
        elif isinstance(value, torch.Generator):
            value = value.clone_state()
        vars(duplicate)[name] = value
    vars(duplicate).update(param_groups=[group], state=defaultdict(dict))
    # An LR scheduler puts a `step` on the instance, which would step the original optimizer.
    vars(duplicate).pop("step", None)
    duplicate._optimizer_step_pre_hooks = OrderedDict()
    duplicate._optimizer_step_post_hooks = OrderedDict()
    return duplicate


@contextmanager
def no_process_wide_step_hooks() -> Iterator[None]:
    """Temporarily remove the hooks that torch calls around the step of every optimizer."""
    optimizer_module = import_module("torch.optim.optimizer")
    with (
        patch.dict(optimizer_module._global_optimizer_pre_hooks, clear=True),
        patch.dict(optimizer_module._global_optimizer_post_hooks, clear=True),
    ):
        yield
