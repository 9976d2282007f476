"""Hearing of `state_dict()` and `load_state_dict()` on some modules, or on any module above them.

The hooks do not keep their listener alive, and a copy or a pickle of the model does not need it.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from .._base import internals, memory
from .scan import Place


class Load(NamedTuple):
    """What `load_state_dict` has just written into one module's own tensors."""

    module: nn.Module
    places: list[Place]
    # The state dict held the module's own memory, so something had filled that beforehand. This is
    # how `dcp.load` works, and it fills the rest of the state at the same time.
    was_in_place: bool


class _Hook:
    def __init__(self, method: Callable[..., None], stand_in: Callable[..., object]) -> None:
        self._method = weakref.WeakMethod(method)
        self._stand_in = stand_in

    def __call__(self, *arguments: object) -> None:
        if method := self._method():
            method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._stand_in,)


# What a copy of the model gets for a hook: calls that have no effect, and that pickle knows.
_TAKES_ANYTHING = "".format
_TAKES_TWO_AND_RETURNS_NONE = partial(setitem, {})


class LoadHooks:
    """Calls the methods `on_load` and `on_state_dict` for each of `modules`, until `remove()`."""

    def __init__(
        self,
        modules: Iterable[nn.Module],
        on_load: Callable[[Load], None],
        on_state_dict: Callable[[bool], None] | None = None,
    ) -> None:
        self._on_load = weakref.WeakMethod(on_load)
        self._on_state_dict = on_state_dict and weakref.WeakMethod(on_state_dict)
        self._coming: dict[int, Load] = {}
        handles: list[RemovableHandle] = []
        for module in dict.fromkeys(modules):
            before = _Hook(self._before_load, _TAKES_ANYTHING)
            after = _Hook(self._after_load, _TAKES_TWO_AND_RETURNS_NONE)
            handles.append(module.register_load_state_dict_pre_hook(before))
            handles.append(module.register_load_state_dict_post_hook(after))
            if on_state_dict:
                reading = _Hook(self._before_state_dict, _TAKES_ANYTHING)
                handles.append(module.register_state_dict_pre_hook(reading))
        self.remove = weakref.finalize(self, _remove_all, handles)

    def _before_load(
        self, module: nn.Module, state: Mapping[str, object], prefix: str, *_: object
    ) -> None:
        # With strict=False, torch also calls the hooks of modules that get nothing.
        places, was_in_place = [], False
        for table in (internals.parameters(module), internals.buffers(module)):
            for key, tensor in table.items():
                if prefix + key in state:
                    places.append((id(table), key))
                    was_in_place |= memory.is_same(tensor, state[prefix + key])
        self._coming[id(module)] = Load(module, places, was_in_place)

    def _after_load(self, module: nn.Module, incompatible_keys: object) -> None:
        load, listener = self._coming.pop(id(module), None), self._on_load()
        if load and load.places and listener:
            listener(load)

    def _before_state_dict(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if listener := self._on_state_dict and self._on_state_dict():
            listener(keep_vars)


def _remove_all(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
