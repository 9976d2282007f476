"""The private state of `nn.Module`: its tensors, its children, and the wrappers around it."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .private_api import caller_frames, needed_for

# Where torch.compile and activation checkpointing keep the module that they wrap. DDP's "module"
# is not among them: it is also a name that people give to their own children.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def _is_deepspeed_engine(module: nn.Module | None) -> bool:
    engines = sys.modules.get("deepspeed.runtime.engine")  # if it is not imported, there is none
    return isinstance(module, getattr(engines, "DeepSpeedEngine", ()))


def wrapped_child(module: nn.Module | None) -> str | None:
    """The name under which a wrapper holds its module, or None if `module` is no wrapper."""
    if isinstance(module, DistributedDataParallel | DataParallel) or _is_deepspeed_engine(module):
        return "module"
    inside = () if module is None else module._modules
    return next((name for name in WRAPPER_NAMES if name in inside), None)


def without_wrappers(key: object) -> str:
    return ".".join(word for word in str(key).split(".") if word not in WRAPPER_NAMES)


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Replace each tensor and gradient as `Module.to` does, so that FSDP2 and RNNs follow."""
    module._apply(convert)


def modules_with_parallel_state() -> list[nn.Module]:
    """Every living module of the process that went through `fully_shard` or its like."""
    return list(import_module("torch.distributed._composable_state")._module_state_mapping)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def is_spectral_vector(module: nn.Module, buffer: str) -> bool:
    """Whether a buffer is a vector of either of torch's two spectral norms."""
    if type(module).__name__ == "_SpectralNorm":
        return True
    hooks: list[Any] = [
        h for h in module._forward_pre_hooks.values() if type(h).__name__ == "SpectralNorm"
    ]
    return any(buffer in (f"{hook.name}_u", f"{hook.name}_v") for hook in hooks)


def has_own_loading(module: nn.Module) -> bool:
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict


def is_module_state(mapping: object) -> bool:
    """Whether a mapping came from a module's `state_dict()`, and so holds its very memory."""
    return isinstance(mapping, OrderedDict) and hasattr(mapping, "_metadata")


def is_being_called(modules: Sequence[nn.Module]) -> bool:
    """Whether this thread is inside a forward pass of one of `modules`, or its hooks."""
    with needed_for("Telling whether a forward pass is running"):
        call = nn.Module._call_impl.__code__
    running = {id(frame.f_locals.get("self")) for frame in caller_frames() if frame.f_code is call}
    return not running.isdisjoint(map(id, modules))
