"""The private state of optimizers that a trial step has to leave alone."""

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


def blank_twin(optimizer: Optimizer, group: dict[str, Any]) -> Optimizer:
    """An optimizer like this one for `group` alone, with no state, hooks or patched `step`.

    Its step changes nothing of the real one, nor of any optimizer that the real one wraps.
    """
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer):
            value = blank_twin(value, group)
        elif isinstance(value, dict | list | set):
            value = copy.copy(value)
        elif isinstance(value, Tensor) and value.numel() == 1:  # such as a count of steps
            value = value.detach().clone()
        elif isinstance(value, torch.Generator):
            value = value.clone_state()
        vars(twin)[name] = value
    vars(twin).update(param_groups=[group], state=defaultdict(dict))
    vars(twin).pop("step", None)
    twin._optimizer_step_pre_hooks = OrderedDict()
    twin._optimizer_step_post_hooks = OrderedDict()
    return twin


@contextmanager
def no_process_wide_step_hooks() -> Iterator[None]:
    theirs = import_module("torch.optim.optimizer")
    with (
        patch.dict(theirs._global_optimizer_pre_hooks, clear=True),
        patch.dict(theirs._global_optimizer_post_hooks, clear=True),
    ):
        yield
