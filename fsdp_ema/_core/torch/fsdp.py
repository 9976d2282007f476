"""FSDP2's modules and their private state: resharding them, and ordering their streams."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from ...errors import EMAError
from . import module_internals, private_api

_RESHARDING = "Reaching the shards of an FSDP2 module"


def refuse_other_sharding(modules: Iterable[nn.Module]) -> None:
    """FSDP1 and ZeRO-3 hide their shards behind tensors that look plain."""
    for module in modules:
        own = [p for p in module_internals.parameters(module).values() if p is not None]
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


def _groups(state: Any) -> list[Any]:
    """The parameter groups of one FSDP state."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11 has one


def _owns_a_parameter_of(sharded: Any, module_ids: set[int]) -> bool:
    for group in _groups(sharded._get_fsdp_state()):
        for parameter in group.fsdp_params:
            info = parameter._module_info
            if id(info.module) in module_ids:
                return True
            if not module_ids.isdisjoint(map(id, info.shared_modules)):
                return True
    return False


def _set_idle(state: Any) -> None:
    for holder in (state, *_groups(state)):
        holder._training_state = type(holder._training_state).IDLE
    state._modules_to_run_forward.clear()
    if state._state_ctx.iter_forward_root is state:
        state._state_ctx.iter_forward_root = None


class FSDPOwners:
    """The FSDP modules that own the parameters of some modules. Nothing here communicates.

    An owner may stand above all of those modules: `fully_shard(root)` takes every parameter that
    no inner call took, also those of `root.student`. A module does not know its parent, so such
    owners are looked up among all the FSDP modules of the process.
    """

    @private_api.needed_for(_RESHARDING)
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        module_ids = set(map(id, modules))
        self._modules: list[Any] = [each for each in modules if isinstance(each, FSDPModule)]
        for other in module_internals.modules_with_parallel_state():
            is_outside = isinstance(other, FSDPModule) and id(other) not in module_ids
            if is_outside and _owns_a_parameter_of(other, module_ids):
                self._modules.append(other)
        self._states = [module._get_fsdp_state() for module in self._modules]

    @private_api.needed_for(_RESHARDING)
    def reshard(self) -> None:
        """Make the shards what the modules hold, and what their next forward pass gathers."""
        for module, state in zip(self._modules, self._states, strict=True):
            # Modules that were sharded as one list stay "in forward" until each has been called.
            if state._modules_to_run_forward and not module_internals.is_being_called(
                self._modules
            ):
                _set_idle(state)
            for group in _groups(state):
                if group._training_state.name == "FORWARD":
                    raise EMAError(
                        f"{type(module).__name__} is in the middle of a forward pass, so its "
                        "shards are out of reach. Make this call outside forward; if an exception "
                        "ended the last one, call reset_iter_state() on the root module first."
                    )
                # A pending prefetch would survive reshard() and bring back the old weights.
                if group._all_gather_result is not None:
                    group.wait_for_unshard()
                # After a forward pass with no backward pass, the root is still unsharded.
                if not group.is_sharded:
                    group.reshard()

    @private_api.needed_for(_RESHARDING)
    def after_write(self) -> None:
        """Have the next all-gather wait for the writes to the shards that are queued by now.

        FSDP2's streams wait for the current one only before a forward pass of the root, and after
        `set_post_optim_event` not even there. A backward pass would gather what was there before.
        """
        for state in self._states:
            state._state_ctx.post_optim_event = None
        for context in {state._comm_ctx for state in self._states}:
            if hasattr(context, "all_gather_stream"):  # from the first forward pass on
                current = context.device_handle.current_stream()
                for stream in (context.all_gather_copy_in_stream, context.all_gather_stream):
                    stream.wait_stream(current)

    @private_api.needed_for(_RESHARDING)
    def forget_interrupted_pass(self) -> None:
        """If an exception cut a forward or backward pass short, let FSDP2 forget that pass."""
        if not any(map(_is_in_a_pass, self._states)):
            return
        for module, state in zip(self._modules, self._states, strict=True):
            if state._is_root and hasattr(module, "reset_iter_state"):
                # From torch 2.16 this also drops the gradients of earlier, finished passes.
                gradients = [(each, each.grad) for each in _shards_under(state)]
                module.reset_iter_state()
                for shard, gradient in gradients:
                    shard.grad = gradient
            # For torch 2.11, and for a model whose root owns none of its parameters.
            _set_idle(state)


def _is_in_a_pass(state: Any) -> bool:
    return state._training_state.name != "IDLE" and not state._modules_to_run_forward


def _shards_under(root_state: Any) -> Iterator[nn.Parameter]:
    for state in root_state._state_ctx.all_states:
        for group in _groups(state):
            yield from (each.sharded_param for each in group.fsdp_params)
