"""A nested state, walked as DCP walks it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.optim import Optimizer

from .. import sharding
from ..errors import EMAError
from .model import ModelState

Key = tuple[str | int, ...]


def flat(key: Key) -> str:
    return ".".join(map(str, key))


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, Mapping | Tensor) or _holds_tensors(item) for item in value
    )


def leaves(holder: Any, slot: Any, key: Key) -> Iterator[tuple[Key, Any, Any]]:
    """Each value that DCP stores of `holder[slot]`, as its key, its container and its slot.

    An empty mapping is listed too, though DCP stores nothing of it.
    """
    value = holder[slot]
    if isinstance(value, Mapping) and value:
        for inner in value:
            yield from leaves(value, inner, (*key, str(inner)))
    elif _holds_tensors(value):
        for index in range(len(value)):
            yield from leaves(value, index, (*key, index))
    else:
        yield key, holder, slot


def host_copy(value: Any, copies: dict[int, Tensor]) -> Any:
    """A copy that later training cannot change. `copies` keeps a tied tensor to one."""
    if isinstance(value, Tensor):
        if id(value) not in copies:
            copies[id(value)] = sharding.clone(value, device="cpu")
        return copies[id(value)]
    if isinstance(value, Mapping):
        return {key: host_copy(item, copies) for key, item in value.items()}
    if _holds_tensors(value):
        return [host_copy(item, copies) for item in value]
    return copy.deepcopy(value)


def top_level(state: Any) -> dict[str, Any]:
    """The values of a state that `save` or `load` was given, checked."""
    if not isinstance(state, Mapping) or not state or not all(isinstance(k, str) for k in state):
        raise ValueError(
            'state must be a dict with text keys, such as {"model": ModelState(model), '
            f'"ema": ema}}, not this {type(state).__name__}.'
        )
    for key, value in state.items():
        if isinstance(value, Optimizer):
            raise ValueError(
                f"state[{key!r}] is a bare optimizer, whose state DCP would drop on loading. "
                "Pass checkpoint.OptimizerState(model, optimizer)."
            )
        for inner, holder, slot in leaves(state, key, (key,)):
            items = holder[slot] if isinstance(holder[slot], list | tuple) else [holder[slot]]
            for item in items:
                if item is not value and isinstance(item, Stateful):
                    raise EMAError(
                        f"The {type(item).__name__} at {flat(inner)} is nested in the state, where "
                        "DCP would pickle one rank's part of it. Make it a top-level value, as "
                        'in {"ema": ema}.'
                    )
    return {key: ModelState(v) if isinstance(v, nn.Module) else v for key, v in state.items()}
