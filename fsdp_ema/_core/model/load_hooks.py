"""Hooks that report each `load_state_dict` into some modules, or into a module above them.

The hooks do not keep their listener alive, and a copy or a pickle of the model does not need it.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..torch import module_internals, version_counters
from .scan import SlotId


class _Hook:
    def __init__(self, method: Callable[..., None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, *arguments: object) -> None:
        if method := self._method():
            method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model gets a call that takes anything, does nothing, and is Python's own.
        return partial, (().__init__,)  # type: ignore[misc]


class LoadHooks:
    """Until `remove()`, tells `on_load` of the tensors that a `load_state_dict` has named.

    It also makes a fill in place of the modules' `state_dict()`, as `dcp.load` does it, show in the
    version counters of their tensors.
    """

    def __init__(
        self, modules: Iterable[nn.Module], on_load: Callable[[nn.Module, list[SlotId]], None]
    ) -> None:
        self._on_load = weakref.WeakMethod(on_load)
        self._named: dict[int, list[SlotId]] = {}
        handles: list[RemovableHandle] = []
        for module in dict.fromkeys(modules):
            handles.append(module.register_load_state_dict_pre_hook(_Hook(self._before_load)))
            handles.append(module.register_load_state_dict_post_hook(_Hook(self._after_load)))
            handles.append(module.register_state_dict_post_hook(_Hook(self._after_state_dict)))
        self.remove = weakref.finalize(self, _remove_all, handles)

    def _before_load(
        self, module: nn.Module, state: Mapping[str, object], prefix: str, *_: object
    ) -> None:
        # With strict=False, torch also calls the hooks of modules that get nothing.
        tables = module_internals.parameters(module), module_internals.buffers(module)
        named = [(id(table), key) for table in tables for key in table if prefix + key in state]
        self._named[id(module)] = named

    def _after_load(self, module: nn.Module, incompatible_keys: object) -> None:
        named, listener = self._named.pop(id(module), None), self._on_load()
        if named and listener:
            listener(module, named)

    def _after_state_dict(
        self, module: nn.Module, state: Mapping[str, object], prefix: str, *_: object
    ) -> None:
        for key, parameter in module_internals.parameters(module).items():
            version_counters.share_version(state.get(prefix + key), parameter)


def _remove_all(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
