"""The private parts of torch that the package relies on. Look here after an upgrade of torch.

Those of FSDP2 are in `fsdp`, and those of DTensor and other tensor subclasses in `sharding`.
None is looked up at import, so a missing one fails only the feature that needs it.
"""

import copy
import math
import os
import random
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import IO, Any, cast
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from ..errors import EMAError

# Where torch.compile and activation checkpointing keep the module that they wrap. DDP's "module"
# is not among them: it is also a name that people give to their own children.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
_version_of = attrgetter("_version")


@contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """Around the use of private names, as a block or a decorator: say which one is missing."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise EMAError(
            f"{feature} needs a private part of torch that torch {torch.__version__} lacks "
            f"({error}). Use a version of torch that the README lists, or upgrade fsdp_ema."
        ) from error


# Modules


def wrapped_child(module: nn.Module | None) -> str | None:
    """The name under which a wrapper holds its module, or None if `module` is no wrapper."""
    if isinstance(module, DistributedDataParallel | DataParallel):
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


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_being_called(modules: Sequence[nn.Module]) -> bool:
    """Whether this thread is inside a forward pass of one of `modules`, or its hooks."""
    with needed_for("Telling whether a forward pass is running"):
        call = nn.Module._call_impl.__code__
    running = {id(frame.f_locals.get("self")) for frame in _callers() if frame.f_code is call}
    return not running.isdisjoint(map(id, modules))


# Optimizers and autograd


def is_nested_step(optimizer: Optimizer) -> bool:
    """From a step hook: whether it was fired by a subclass's `super().step()`."""
    own_steps = (vars(kind).get("step") for kind in type(optimizer).__mro__)
    if sum(getattr(step, "hooked", False) for step in own_steps) < 2:
        return False  # as for nearly every optimizer, which thus never pays for the walk
    hooked = Optimizer.profile_hook_step(lambda: None).__code__
    steps = (frame for frame in _callers() if frame.f_code is hooked)
    return sum(frame.f_locals.get("self") is optimizer for frame in steps) > 1


def takes_step_hooks(optimizer: object) -> bool:
    """False for a container of optimizers that never ran `Optimizer.__init__`."""
    return isinstance(optimizer, Optimizer) and "_optimizer_step_post_hooks" in vars(optimizer)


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


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def in_backward() -> bool:
    with needed_for("attach()"):
        return torch._C._current_graph_task_id() != -1


@needed_for("An optimizer step during backward")
def after_backward(call: Callable[[], None]) -> None:
    """From inside a backward pass: run `call` when the outermost one has ended."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def at_the_end() -> None:
        if (node := torch._C._current_autograd_node()) is not None:
            # That was the inner pass of reentrant checkpointing, and `node` is what ran it.
            node.register_hook(lambda *_: after_backward(call))
        else:
            queue(call)  # behind FSDP2's own last callback, which may step more optimizers

    queue(at_the_end)


# Kernels


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """How often each tensor was written in place, as autograd counts it."""
    return list(map(_version_of, tensors))


def foreach_copy(into: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """It does not wait for a copy to or from the host. See `tensors.wait_for_transfers`."""
    if into:
        torch._foreach_copy_(list(into), list(values), non_blocking=True)


def foreach_largest(values: list[Tensor]) -> Sequence[Tensor]:
    """The largest magnitude in each tensor, or NaN."""
    return torch._foreach_norm(values, math.inf)


def foreach_lerp(into: list[Tensor], values: Sequence[Tensor], weight: float) -> None:
    torch._foreach_lerp_(into, cast(list[Tensor], values), weight)


def foreach_mul(values: list[Tensor], factor: float) -> Sequence[Tensor]:
    return torch._foreach_mul(values, factor)


def independent_sizes() -> AbstractContextManager[None]:
    """Inside, `torch.compile` does not take sizes that happen to be equal to be equal always."""
    with needed_for("fused=True"):
        return import_module("torch.fx.experimental._config").patch(use_duck_shape=False)


def watching_operations(note: Callable[..., None]) -> AbstractContextManager[Any]:
    """Inside, `note` gets each tensor operation, its arguments and keywords, and its result."""
    with needed_for("Exporting in the layout of a model's library"):
        base: Any = import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Watching(base):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = op(*args, **(kwargs or {}))
            note(op, args, kwargs or {}, result)
            return result

    return Watching()


# Process groups


@needed_for("A collective call")
def group_facts(group: Any) -> tuple[dist.Store, list[str], timedelta]:
    """A group's store, the types of device whose tensors it can send, and its timeout."""
    kinds = [torch.device(device).type for device in group._device_types]
    timeout = group._get_backend(
        torch.device("cpu" if "cpu" in kinds else kinds[0])
    ).options._timeout
    return dist.distributed_c10d._get_process_group_store(group), kinds, timeout


@needed_for("A gloo group beside the training group")
def lazy_gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Unlike one from `new_group`, it needs only its members, and outlives the default group."""
    kind: Any = dist.ProcessGroup
    with patch.dict(os.environ, TORCH_GLOO_LAZY_INIT="1"):  # it connects a pair at its first use
        backend = dist.ProcessGroupGloo(store, rank, size, timeout)
    group = kind(store, rank, size)
    group._set_default_backend(kind.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), kind.BackendType.GLOO, backend)
    return group


# torch.save


@needed_for("Reading a stored value")
def safe_global(full_name: str) -> object | None:
    """What `torch.load(weights_only=True)` allows under this name, or the user has added."""
    theirs = import_module("torch._weights_only_unpickler")
    return theirs._get_allowed_globals().get(full_name) or theirs._get_user_allowed_globals().get(
        full_name
    )


def load_archive(source: Path | IO[bytes], unpickler: type) -> object:
    """`torch.load` with this unpickler, and without its turn to TorchScript for some archives."""
    with needed_for("Reading a stored value"):
        load, open_archive = torch.serialization._load, torch.serialization._open_zipfile_reader
    mapped = None
    if isinstance(source, Path):
        mapped = torch.UntypedStorage.from_file(str(source), False, source.stat().st_size)
    opened: Any = str(source) if isinstance(source, Path) else source
    with open_archive(opened) as archive, torch.sparse.check_sparse_tensor_invariants():
        return load(archive, "cpu", SimpleNamespace(Unpickler=unpickler), overall_storage=mapped)


# torch.distributed.checkpoint


def dcp_place_class() -> Any:
    """The record in DCP's metadata of where an item's bytes are: (file, offset, length)."""
    with needed_for("Writing a checkpoint"):
        return import_module("torch.distributed.checkpoint.filesystem")._StorageInfo


@needed_for("Reading a compressed checkpoint")
def dcp_decompress(stream: IO[bytes], descriptors: Sequence[str], most_bytes: int) -> bytes:
    registry = import_module("torch.distributed.checkpoint._extension").ExtensionRegistry()
    for extension in registry.from_descriptor_list(descriptors):
        stream = extension.transform_from(stream)
    data = bytearray()
    while len(data) < most_bytes and (piece := stream.read(1 << 20)):
        data += piece
    return bytes(data)


# Work that must leave the run's random streams as they were.


@contextmanager
def same_random_state(device: torch.device) -> Iterator[None]:
    """Afterwards, the generators of Python, NumPy, the CPU and `device` are where they were."""
    in_python, in_numpy = random.getstate(), np.random.get_state()
    devices, kind = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    try:
        with torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        random.setstate(in_python)
        np.random.set_state(in_numpy)
