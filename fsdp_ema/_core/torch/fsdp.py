"""Resharding FSDP2's modules and ordering their streams, through FSDP2's private state.

Each `fully_shard` call makes one *state* (torch's `FSDPState`), for one module or for a list of
modules. A state has *parameter groups* (`FSDPParamGroup`), which gather and reshard the parameters.
Both classes are private, so the code here types them as `Any`.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from ...errors import EMAError
from . import module_internals, private_api

_RESHARDING = "Reaching the shards of an FSDP2 module"
_FSDP_MOVES_SHORT_SHARDS = torch.__version__ < "2.10"  # see `_keep_short_shards_in_place`


def refuse_other_sharding(modules: Iterable[nn.Module]) -> None:
    """Raise if FSDP1 or ZeRO-3 shards a module. Both hide shards behind tensors that look plain."""
    for module in modules:
        sharder = _other_sharder_of(module)
        if sharder is not None:
            raise EMAError(
                f"{type(module).__name__} is sharded by {sharder}, whose parameters do not hold "
                "their own values. Shard the model with torch.distributed.fsdp.fully_shard (FSDP2)."
            )


def _other_sharder_of(module: nn.Module) -> str | None:
    """Return the name of FSDP1 or ZeRO-3, if one of them shards the parameters of `module`."""
    parameters = [each for each in module_internals.parameters(module).values() if each is not None]
    if isinstance(module, FullyShardedDataParallel) or any(map(_is_flattened, parameters)):
        return "FSDP1 (FullyShardedDataParallel)"
    if any(hasattr(parameter, "ds_id") for parameter in parameters):
        return "DeepSpeed ZeRO-3"
    return None


def _is_flattened(parameter: nn.Parameter) -> bool:
    """Return whether `parameter` is a flat parameter of FSDP1, or was flattened into one."""
    if getattr(parameter, "_is_flat_param", False):
        return True
    return getattr(parameter, "_fsdp_flattened", False)


def _parameter_groups(state: Any) -> list[Any]:
    """Return the parameter groups of one FSDP state."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    # Up to torch 2.11, a state has at most one group.
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _owns_a_parameter_of(fsdp_module: FSDPModule, module_ids: set[int]) -> bool:
    """Return whether `fsdp_module` shards a parameter of any module whose id is in `module_ids`."""
    for parameter in _fsdp_parameters(fsdp_module._get_fsdp_state()):
        info = parameter._module_info
        if id(info.module) in module_ids:
            return True
        # The other modules that hold a tied parameter.
        if not module_ids.isdisjoint(map(id, info.shared_modules)):
            return True
    return False


def _is_in_a_pass(state: Any) -> bool:
    """Return whether `state` has begun a forward or backward pass, and not ended it.

    A list of modules of which only some were called does not count. `reshard` deals with that.
    """
    return state._training_state.name != "IDLE" and not state._modules_to_run_forward


def _set_idle(state: Any) -> None:
    """Mark `state` and its parameter groups as being in no forward or backward pass."""
    for state_or_group in (state, *_parameter_groups(state)):
        training_states = type(state_or_group._training_state)  # torch's private enum
        state_or_group._training_state = training_states.IDLE
    state._modules_to_run_forward.clear()
    if state._state_ctx.iter_forward_root is state:
        state._state_ctx.iter_forward_root = None


def _fsdp_parameters(state: Any) -> Iterator[Any]:
    """Yield torch's `FSDPParam` for each parameter of one FSDP state."""
    for group in _parameter_groups(state):
        yield from group.fsdp_params


def _has_unreduced_gradients(state: Any) -> bool:
    """Return whether `state` holds gradients that are not in the shards' `grad` yet.

    Those are out of the reach of `zero_grad()`. Under `set_requires_gradient_sync(False)` they are
    on the gathered parameters, or with mixed precision in a field of their own. Under HSDP's
    `set_requires_all_reduce(False)` they are on the parameter group.
    """
    if any(group._partial_reduce_output is not None for group in _parameter_groups(state)):
        return True
    for parameter in _fsdp_parameters(state):
        gathered = getattr(parameter, "_unsharded_param", None)
        if gathered is not None and gathered.grad is not None:
            return True
        if parameter.unsharded_accumulated_grad is not None:
            return True
    return False


def _drop_unreduced_gradients(state: Any) -> None:
    """Drop the gradients that `_has_unreduced_gradients` looks for."""
    for group in _parameter_groups(state):
        group._partial_reduce_output = None
    for parameter in _fsdp_parameters(state):
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None
        # From torch 2.16, this field only shows the gradient above, and cannot be set.
        if parameter.unsharded_accumulated_grad is not None:
            parameter.unsharded_accumulated_grad = None


def _keep_short_shards_in_place(state: Any) -> None:
    """Make FSDP2 leave a shard in its memory if nobody has replaced it, as torch 2.10 does.

    FSDP2 pads the short shards of a tensor that does not divide evenly. Before torch 2.10, it pads
    them again, into new memory, at the first forward pass and after each `load_state_dict`.

    We treat a tensor in new memory as replaced. So the ranks with short shards would see a
    replacement that the others do not, and might overwrite just their part of a frozen weight.
    """
    for parameter in _fsdp_parameters(state):
        is_short = parameter.sharded_size != parameter.padded_sharded_param_size
        if is_short:
            parameter.reset_sharded_param = partial(_reset_if_replaced, parameter)


def _reset_if_replaced(parameter: Any) -> None:
    """Stand in for `FSDPParam.reset_sharded_param`. See `_keep_short_shards_in_place`."""
    info = parameter._module_info
    is_same_parameter = getattr(info.module, info.param_name) is parameter.sharded_param
    shard = parameter.sharded_param._local_tensor
    if is_same_parameter and _shares_memory(shard, parameter._sharded_param_data):
        parameter._sharding_spec = parameter.sharded_param._spec
    else:
        type(parameter).reset_sharded_param(parameter)


def _shares_memory(shard: Tensor, padded: Tensor) -> bool:
    """Return whether `shard` is a part of `padded`. A meta tensor has no memory to share."""
    if type(shard) is not Tensor or type(padded) is not Tensor or shard.is_meta:
        return False
    return shard.untyped_storage().data_ptr() == padded.untyped_storage().data_ptr()


def _reshard_group(module: nn.Module, group: Any) -> None:
    """Drop the gathered parameters of one parameter group of `module`, if it has any."""
    if group._training_state.name == "FORWARD":
        cure = "call reset_iter_state() on the root module first"
        if not hasattr(module, "reset_iter_state"):
            cure = "run one whole forward pass of the root module first, on every rank"
        raise EMAError(
            f"{type(module).__name__} is in the middle of a forward pass, so its shards are out "
            f"of reach. Make this call outside forward; if an exception ended the last one, {cure}."
        )
    # Finish a pending prefetch first. It would survive reshard() and bring back the old weights.
    if group._all_gather_result is not None:
        group.wait_for_unshard()
    # After a forward pass with no backward pass, the root module is still unsharded.
    if not group.is_sharded:
        group.reshard()


def _shards_under(root_state: Any) -> Iterator[nn.Parameter]:
    """Yield the sharded parameters of a root module and of all the FSDP modules inside it."""
    for state in root_state._state_ctx.all_states:
        for parameter in _fsdp_parameters(state):
            yield parameter.sharded_param


def _reset_iter_state(root: Any, root_state: Any) -> None:
    """Call torch's `reset_iter_state()`, but keep the shards' gradients, which 2.16 would drop."""
    gradients = [(shard, shard.grad) for shard in _shards_under(root_state)]
    root.reset_iter_state()
    for shard, gradient in gradients:
        shard.grad = gradient


class FSDPOwners:
    """The FSDP modules that own the parameters of some modules. No method runs a collective.

    An owner may stand above all of those modules: `fully_shard(root)` takes every parameter that
    no inner call took, also those of `root.student`. A module does not know its parent, so such
    owners are looked up among all the FSDP modules of the process.
    """

    @private_api.needed_for(_RESHARDING)
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        module_ids = set(map(id, modules))
        self._modules: list[Any] = [each for each in modules if isinstance(each, FSDPModule)]
        for other in module_internals.modules_with_parallel_state():
            if not isinstance(other, FSDPModule) or id(other) in module_ids:
                continue
            if _owns_a_parameter_of(other, module_ids):
                self._modules.append(other)
        self._states = [module._get_fsdp_state() for module in self._modules]
        if _FSDP_MOVES_SHORT_SHARDS:
            for state in self._states:
                _keep_short_shards_in_place(state)

    @private_api.needed_for(_RESHARDING)
    def reshard(self) -> None:
        """Make the modules hold their shards, and gather them anew in the next forward pass."""
        for module, state in zip(self._modules, self._states, strict=True):
            # Modules that were sharded as one list stay "in forward" until each has been called.
            # End that pass, unless a forward pass really is running.
            has_uncalled_modules = bool(state._modules_to_run_forward)
            if has_uncalled_modules and not module_internals.is_being_called(self._modules):
                _set_idle(state)
            for group in _parameter_groups(state):
                _reshard_group(module, group)

    @private_api.needed_for(_RESHARDING)
    def after_write(self) -> None:
        """Make the next all-gather wait for the writes to the shards that are queued by now.

        FSDP2's all-gather streams wait for the current stream only before a forward pass of the
        root module. After `set_post_optim_event`, they wait only for that event even there. So
        without this call, a backward pass would gather the weights from before the write.
        """
        for state in self._states:
            state._state_ctx.post_optim_event = None
        contexts = {state._comm_ctx for state in self._states}
        for context in contexts:
            if not hasattr(context, "all_gather_stream"):
                continue  # FSDP2 makes its streams in the first forward pass
            current_stream = context.device_handle.current_stream()
            for stream in (context.all_gather_copy_in_stream, context.all_gather_stream):
                stream.wait_stream(current_stream)

    @private_api.needed_for(_RESHARDING)
    def has_unreduced_gradients(self) -> bool:
        """Return whether FSDP2 holds back the gradients of earlier microbatches."""
        return any(map(_has_unreduced_gradients, self._states))

    @private_api.needed_for(_RESHARDING)
    def is_in_backward(self) -> bool:
        """Return whether a backward pass has begun and not ended."""
        return any(state._training_state.name == "PRE_BACKWARD" for state in self._states)

    @private_api.needed_for(_RESHARDING)
    def forget_interrupted_pass(self, keep_unreduced_gradients: bool) -> None:
        """Make FSDP2 forget a forward or backward pass that an exception cut short, if any.

        A backward pass that was cut short leaves unreduced gradients, which FSDP2 would add to the
        next step's. They are dropped, unless the caller knows that earlier passes have a share.
        """
        if not any(map(_is_in_a_pass, self._states)):
            return
        was_in_backward = self.is_in_backward()
        # torch's own reset is the most thorough, but it may drop unreduced gradients.
        may_use_torchs_reset = was_in_backward or not keep_unreduced_gradients
        states = list(self._states)
        for module, state in zip(self._modules, self._states, strict=True):
            if state._is_root:
                states += state._state_ctx.all_states
                if may_use_torchs_reset and hasattr(module, "reset_iter_state"):
                    _reset_iter_state(module, state)

        # Reset the states ourselves too. That is needed where torch has no reset_iter_state(), and
        # for a model whose root module owns none of its parameters.
        for state in states:
            _set_idle(state)
            if was_in_backward:
                # While this flag is set, FSDP2 does not finish any backward pass.
                state._state_ctx.post_backward_final_callback_queued = False
                if not keep_unreduced_gradients:
                    _drop_unreduced_gradients(state)
