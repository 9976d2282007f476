"""Hearing of `load_state_dict` on a model or any part of it, without holding on to the listener."""

import weakref
from collections.abc import Callable
from functools import partial
from operator import setitem
from typing import Any

from torch import nn

from .scan import Entry


class _Hook:
    def __init__(self, listener: "weakref.WeakMethod[Any]", entries: list[Entry]) -> None:
        self._listener, self._entries = listener, entries

    def __call__(self, module: nn.Module, incompatible_keys: object) -> None:
        if listener := self._listener():
            listener(module, self._entries)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle of the model gets a hook with no effect, which needs no fsdp_ema.
        return partial, (setitem, {})


class LoadHooks:
    """Calls the method `listener` with each module that was loaded and its `entries`."""

    def __init__(
        self, entries: list[Entry], listener: Callable[[nn.Module, list[Entry]], None]
    ) -> None:
        by_owner: dict[nn.Module, list[Entry]] = {}
        for entry in entries:
            for owner in entry.owners:
                by_owner.setdefault(owner, []).append(entry)
        weak = weakref.WeakMethod(listener)
        self._handles = [
            owner.register_load_state_dict_post_hook(_Hook(weak, own))
            for owner, own in by_owner.items()
        ]
        self.remove = weakref.finalize(self, _remove_all, self._handles)


def _remove_all(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()
