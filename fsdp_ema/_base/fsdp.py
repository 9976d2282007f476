"""All that knows FSDP2's modules and their private state."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from ..errors import EMAError
from . import internals

# The prefixes of the subclasses that data parallel makes at run time.
_WRAPPING = re.compile("FSDP|DDP|Replicate|SimpleFSDP")
_RESHARDING = "Reaching the shards of an FSDP2 module"


def refuse_other_sharding(modules: Iterable[nn.Module]) -> None:
    """FSDP1 and ZeRO-3 hide their shards behind tensors that look plain."""
    for module in modules:
        own = [p for p in internals.parameters(module).values() if p is not None]
        if isinstance(module, FullyShardedDataParallel) or any(
            getattr(p, "_is_flat_param", False) or getattr(p, "_fsdp_flattened", False) for p in own
        ):
            kind = "FSDP1 (FullyShardedDataParallel)"
        elif any(hasattr(p, "ds_id") for p in own):
            kind = "DeepSpeed ZeRO-3"
        else:
            continue
        raise EMAError(
            f"{type(module).__name__} is sharded by {kind}, whose parameters do not hold their "
            "own values. Shard the model with torch.distributed.fsdp.fully_shard (FSDP2)."
        )


def _own_class(kind: type) -> type:
    """The class of which `fully_shard` or its like made this subclass, or else `kind` itself."""
    for base in kind.__bases__:
        if re.fullmatch(rf"({_WRAPPING.pattern}){re.escape(base.__name__)}(_\d+)?", kind.__name__):
            return _own_class(base)
    return kind


@contextmanager
def own_classes(model: nn.Module) -> Iterator[None]:
    """Inside, each module has its own class, for code that goes by class names. Not for forward."""
    made = [(m, type(m)) for m in model.modules() if _WRAPPING.match(type(m).__name__)]
    try:
        for module, kind in made:
            module.__class__ = _own_class(kind)
        yield
    finally:
        for module, kind in made:
            module.__class__ = kind


def sharded_modules(modules: Iterable[nn.Module]) -> list[Any]:
    return [module for module in modules if isinstance(module, FSDPModule)]


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11 has one


def _set_idle(state: Any) -> None:
    for holder in (state, *_groups(state)):
        holder._training_state = type(holder._training_state).IDLE
    state._modules_to_run_forward.clear()
    if state._state_ctx.iter_forward_root is state:
        state._state_ctx.iter_forward_root = None


@internals.needed_for(_RESHARDING)
def reshard(modules: Sequence[Any]) -> None:
    """Make the shards what the model holds, and what its next forward gathers. Local."""
    for module in modules:
        state = module._get_fsdp_state()
        # Modules that were sharded as one list stay "in forward" until each has been called.
        if state._modules_to_run_forward and not internals.is_being_called(modules):
            _set_idle(state)
        if any(group._training_state.name == "FORWARD" for group in _groups(state)):
            raise EMAError(
                f"{type(module).__name__} is in the middle of a forward pass, so its shards are "
                "out of reach. Make this call outside forward; if an exception ended the last "
                "one, call reset_iter_state() on the root module first."
            )
        for group in _groups(state):
            # A pending prefetch would survive reshard() and bring back the old weights.
            group.wait_for_unshard()
        # The root stays unsharded after a forward with no backward, and would ignore the shards.
        module.reshard()


@internals.needed_for(_RESHARDING)
def forget_interrupted_pass(modules: Sequence[Any]) -> None:
    """If an exception cut a forward or backward pass short, let FSDP2 forget that pass."""
    states = [module._get_fsdp_state() for module in modules]
    if all(s._training_state.name == "IDLE" or s._modules_to_run_forward for s in states):
        return
    for module, state in zip(modules, states, strict=True):
        if state._is_root and hasattr(module, "reset_iter_state"):
            module.reset_iter_state()
        # For torch 2.11, and for a model whose root lies outside it.
        _set_idle(state)
