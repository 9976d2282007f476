"""The private parts of `nn.Module`, `Optimizer` and the compiler that the package relies on.

Those of FSDP2 and DTensor are in `sharding`. No other file uses a private name of torch.
"""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.fx.experimental import _config as shape_config
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim import Optimizer

_WRAPPERS = (
    (OptimizedModule, "_orig_mod"),
    (ActivationWrapper, "_checkpoint_wrapped_module"),
    ((DistributedDataParallel, DataParallel), "module"),
)
# "module" is left out: it is also a name that people give to their own children.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")

_HOOKED_STEP = Optimizer.profile_hook_step(lambda: None).__code__


def wrapped_child(module: nn.Module) -> str | None:
    """The name under which a wrapper holds its module, or None if `module` is no wrapper."""
    return next((child for kind, child in _WRAPPERS if isinstance(module, kind)), None)


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def has_spectral_norm(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    return isinstance(module, _SpectralNorm) or any(isinstance(h, SpectralNorm) for h in hooks)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_real_step(optimizer: Optimizer) -> bool:
    """From a step hook: false in torch's dummy step, and in a subclass's `super().step()`.

    Only the call stack tells. A warm-up's first step has an empty state and lr=0 too.
    """
    depth = 0
    for frame in _callers():
        if frame.f_code.co_name == "_init_optim_state":
            return False
        depth += frame.f_code is _HOOKED_STEP and frame.f_locals.get("self") is optimizer
    return depth <= 1


def blank_twin(optimizer: Optimizer, group: dict[str, Any]) -> Optimizer:
    """An optimizer like this one for `group` alone, with no state, hooks or patched `step`."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=[group], state=defaultdict(dict))
    vars(twin).pop("step", None)
    twin._optimizer_step_pre_hooks = OrderedDict()
    twin._optimizer_step_post_hooks = OrderedDict()
    return twin


def independent_sizes() -> AbstractContextManager[None]:
    """Inside, `torch.compile` does not take sizes that happen to be equal to be equal always."""
    return shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
