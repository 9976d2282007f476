"""Refreshing what modules cache or merge in eval mode, when their weights are overwritten.

[Note: derived weights]
A *deriving* module computes something from its weights when it enters or runs in eval mode. LeViT
caches its attention biases, and loralib merges its adapters into the frozen weight. The module
drops the cache, or undoes the merge, in `train()`.

If we wrote the weights in eval mode, the derived values would be stale. So we put each deriving
module in train mode before a write, and back in eval mode afterwards, where it derives its values
again. A module counts as deriving if its class overrides `train` or `eval`.
"""

from collections.abc import Iterable, Sequence

from torch import nn

# The Python modules whose `train` and `eval` only record the mode: those of `nn.Module`, and of the
# base class that every model of transformers has.
_SOURCES_OF_PLAIN_SWITCHES = (nn.Module.__module__, "transformers.modeling_utils")


def _overrides_train_or_eval(module_class: type[nn.Module]) -> bool:
    for method in (module_class.train, module_class.eval):
        if getattr(method, "__module__", None) not in _SOURCES_OF_PLAIN_SWITCHES:
            return True
    return False


class ModuleModes:
    """Reads and switches the train or eval modes of a model. See [Note: derived weights].

    If the model has no deriving module, every method has nothing to do and costs nothing.

    Args:
        modules: All modules of the model, each parent before its children.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._deriving_by_id = {
            id(module): module for module in modules if _overrides_train_or_eval(type(module))
        }
        self._modules = modules if self._deriving_by_id else ()

    def may_rewrite(self, modules: Iterable[nn.Module]) -> bool:
        """Return whether a change of mode may write the tensors that these modules hold."""
        return not self._deriving_by_id.keys().isdisjoint(map(id, modules))

    def current(self) -> dict[nn.Module, bool]:
        """Return each module's `training` flag, or an empty dict if no module is deriving."""
        return {module: module.training for module in self._modules}

    def any_derived(self) -> bool:
        """Return whether any deriving module is in eval mode, and so may hold derived values."""
        return not all(module.training for module in self._deriving_by_id.values())

    def drop_derived(self) -> None:
        """Put each deriving module in train mode, which drops or undoes its derived values."""
        for module in self._deriving_by_id.values():
            if not module.training:
                module.train()

    def switch_to(self, modes: dict[nn.Module, bool]) -> None:
        """Give each module the mode that it has in `modes`, an earlier result of `current()`."""
        for module in self._deriving_by_id.values():
            if module.training == modes[module]:
                continue
            if modes[module]:
                module.train()
            else:
                module.eval()
        # `train()` and `eval()` also switch all children, whose modes may differ from the parent's.
        for module, training in modes.items():
            module.training = training
