"""The private state of `nn.Module`: its tensors, its children, and the wrappers around it."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .private_api import caller_frames, needed_for

# The child names under which torch.compile and activation checkpointing keep the module that they
# wrap. DDP's "module" is left out, because people also give that name to their own children.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def _is_deepspeed_engine(module: nn.Module | None) -> bool:
    # Do not import DeepSpeed: if nobody has imported it, no engine exists.
    engine_module = sys.modules.get("deepspeed.runtime.engine")
    return isinstance(module, getattr(engine_module, "DeepSpeedEngine", ()))


def wrapped_child(module: nn.Module | None) -> str | None:
    """Return the name under which a wrapper holds its module, or None if `module` is no wrapper."""
    if module is None:
        return None
    if isinstance(module, DistributedDataParallel | DataParallel) or _is_deepspeed_engine(module):
        return "module"
    for name in WRAPPER_NAMES:
        if name in module._modules:
            return name
    return None


def without_wrappers(key: object) -> str:
    """Return a dotted key as text, without the parts that are in `WRAPPER_NAMES`."""
    parts = str(key).split(".")
    return ".".join(part for part in parts if part not in WRAPPER_NAMES)


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's own dictionary of children, and not a copy."""
    return module._modules


def parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the module's own dictionary of parameters, and not a copy."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own dictionary of buffers, and not a copy."""
    return module._buffers


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Replace each tensor and gradient as `Module.to` does, so that FSDP2 and RNNs follow."""
    module._apply(convert)


def modules_with_parallel_state() -> list[nn.Module]:
    """Return every living module of the process that went through `fully_shard` or its like."""
    composable_state = import_module("torch.distributed._composable_state")
    return list(composable_state._module_state_mapping)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Return False if the buffer of this name was registered with `persistent=False`."""
    return buffer not in module._non_persistent_buffers_set


def is_spectral_vector(module: nn.Module, buffer: str) -> bool:
    """Return whether a buffer is a `u` or `v` vector of either of torch's two spectral norms."""
    # `parametrizations.spectral_norm` keeps the vectors in a module of its own.
    if type(module).__name__ == "_SpectralNorm":
        return True
    # The older `nn.utils.spectral_norm` adds a hook, and names the vectors after the weight.
    hook: Any
    for hook in module._forward_pre_hooks.values():
        if type(hook).__name__ == "SpectralNorm" and buffer in (f"{hook.name}_u", f"{hook.name}_v"):
            return True
    return False


def has_own_loading(module: nn.Module) -> bool:
    """Return whether the module's class overrides the way that `load_state_dict` loads it."""
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict


def is_module_state(mapping: object) -> bool:
    """Return whether `mapping` came from a module's `state_dict()`, and so shares its memory."""
    return isinstance(mapping, OrderedDict) and hasattr(mapping, "_metadata")


def is_being_called(modules: Sequence[nn.Module]) -> bool:
    """Return whether this thread is inside the `forward` or the hooks of one of `modules`."""
    with needed_for("Telling whether a forward pass is running"):
        call_code = nn.Module._call_impl.__code__
    call_frames = (frame for frame in caller_frames() if frame.f_code is call_code)
    running_ids = {id(frame.f_locals.get("self")) for frame in call_frames}
    return not running_ids.isdisjoint(map(id, modules))
