"""Refreshing what modules cache or merge in eval mode, when their weights are overwritten.

[Note: derived weights]
LeViT caches its attention biases in eval mode, and loralib merges its adapters there. Each drops
or undoes that in `train()`. So weights are written with such a module in train mode, and it
derives again when it goes back. We know these modules by a `train` or `eval` of their own.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

# These two classes only note the mode, and every model of transformers has the second.
_PLAIN = (nn.Module.__module__, "transformers.modeling_utils")


def _has_own_switch(kind: Any) -> bool:
    return any(
        getattr(switch, "__module__", None) not in _PLAIN for switch in (kind.train, kind.eval)
    )


class ModuleModes:
    """The train or eval modes of a model. It costs nothing if no module derives anything."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        """In `modules`, a parent comes before its children."""
        self._deriving = {id(each): each for each in modules if _has_own_switch(type(each))}
        self._all = modules if self._deriving else ()

    def may_rewrite(self, modules: Iterable[nn.Module]) -> bool:
        """Whether a change of mode may write the tensors that these modules hold."""
        return not self._deriving.keys().isdisjoint(map(id, modules))

    def get(self) -> dict[nn.Module, bool]:
        return {module: module.training for module in self._all}

    def any_derived(self) -> bool:
        return not all(module.training for module in self._deriving.values())

    def drop_derived(self) -> None:
        for module in self._deriving.values():
            if not module.training:
                module.train()

    def set(self, modes: dict[nn.Module, bool]) -> None:
        for module in self._deriving.values():
            if module.training != modes[module]:
                module.train() if modes[module] else module.eval()
        for module, mode in modes.items():
            module.training = mode
