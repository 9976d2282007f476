"""Hooks that report each `load_state_dict` into some modules, or into a module above them.

The hooks do not keep their listener alive, and a copy or a pickle of the model does not need it.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..torch import module_internals, version_counters
from .scan import SlotId


class _WeakHook:
    """A module hook that calls a bound method, without keeping the method's object alive."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._weak_method = weakref.WeakMethod(method)

    def __call__(self, *arguments: object) -> None:
        method = self._weak_method()
        if method is not None:
            method(*arguments)

    def __reduce__(self) -> tuple[object, ...]:
        # In a copy or a pickle of the model, the hook becomes `partial(().__init__)`. That callable
        # takes any arguments, does nothing, and needs only Python itself to be unpickled.
        return partial, (().__init__,)  # type: ignore[misc]


class LoadHooks:
    """Reports which tensors of `modules` a `load_state_dict` has loaded, until `remove()`.

    A load can also fill the tensors of a `state_dict()` in place, as `dcp.load` does. That calls no
    load hook, so these hooks make such a fill show in the version counters of the parameters.

    Args:
        modules: The modules to watch. A module may be listed more than once.
        on_load: A bound method, which is held weakly. It is called after the load of each module,
            with the module and the slots of the module's own tensors that the state dict named.

    Attributes:
        remove: The function that removes the hooks. It also runs when this object is collected.
    """

    def __init__(
        self, modules: Iterable[nn.Module], on_load: Callable[[nn.Module, list[SlotId]], None]
    ) -> None:
        self._weak_on_load = weakref.WeakMethod(on_load)
        # For each module that is being loaded, by its `id`: the slots that the state dict names.
        self._loading_slots: dict[int, list[SlotId]] = {}
        handles: list[RemovableHandle] = []
        for module in dict.fromkeys(modules):
            handles.append(module.register_load_state_dict_pre_hook(_WeakHook(self._before_load)))
            handles.append(module.register_load_state_dict_post_hook(_WeakHook(self._after_load)))
            handles.append(module.register_state_dict_post_hook(_WeakHook(self._after_state_dict)))
        self.remove = weakref.finalize(self, _remove_all, handles)

    def _before_load(
        self, module: nn.Module, state: Mapping[str, object], prefix: str, *_: object
    ) -> None:
        """Note which of the module's own tensors the state dict has a value for."""
        # The list may be empty: with strict=False, torch calls the hooks of every module.
        slot_ids = []
        for table in (module_internals.parameters(module), module_internals.buffers(module)):
            for key in table:
                if prefix + key in state:
                    slot_ids.append((id(table), key))
        self._loading_slots[id(module)] = slot_ids

    def _after_load(self, module: nn.Module, incompatible_keys: object) -> None:
        """Report the slots that `_before_load` has noted, if there are any."""
        slot_ids = self._loading_slots.pop(id(module), None)
        on_load = self._weak_on_load()
        if slot_ids and on_load is not None:
            on_load(module, slot_ids)

    def _after_state_dict(
        self, module: nn.Module, state: Mapping[str, object], prefix: str, *_: object
    ) -> None:
        """Make each of the module's values in `state` share its parameter's version counter."""
        for key, parameter in module_internals.parameters(module).items():
            version_counters.share_version(state.get(prefix + key), parameter)


def _remove_all(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
