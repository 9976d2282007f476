"""peft's adapters, where they are merged into the base weights."""

from collections.abc import Callable, Iterable, Sequence, Set
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

from torch import nn


def _is_tuner(module: nn.Module) -> bool:
    """Tell whether `module` holds a model with adapters, as peft's `LoraModel` does."""
    return "peft_config" in vars(module)


def merged_layers(modules: Iterable[nn.Module]) -> list[Any]:
    """Return peft's layers whose adapter is added into the base weight."""
    return [module for module in modules if vars(module).get("merged_adapters")]


def merged_layers_around(modules: Iterable[nn.Module], owner_ids: Set[int]) -> list[Any]:
    """Return the merged layers that contain any of the modules with these `id`s."""
    layers = merged_layers(modules)
    return [layer for layer in layers if not owner_ids.isdisjoint(map(id, layer.modules()))]


def modules_merged_for_good(
    before: Sequence[nn.Module], now: Sequence[nn.Module]
) -> set[nn.Module]:
    """Return the modules of each model that `merge_and_unload()` has made since `before`.

    Both arguments list all modules of a model. An unloaded layer is no longer among them.
    """
    present = set(now)
    unloaded = [layer for layer in merged_layers(before) if layer not in present]
    base_layers = {layer.get_base_layer() for layer in unloaded}
    merged = set(base_layers)
    for module in now if base_layers else ():
        if _is_tuner(module) and not base_layers.isdisjoint(module.modules()):
            merged.update(module.modules())
    return merged


# For each of peft's tuners inside a swap: what to call before its `merge_adapter()`.
_listeners: WeakKeyDictionary[nn.Module, list[WeakMethod]] = WeakKeyDictionary()


def merge_adapter(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a tuner's method of this name. A copy of the tuner has no listeners."""
    for reference in _listeners.get(tuner, ()):
        if listener := reference():
            listener(tuner)
    return type(tuner).merge_adapter(tuner, *args, **kwargs)


def announce_merges(
    modules: Iterable[nn.Module], listener: Callable[[nn.Module], None]
) -> Callable[[], None]:
    """Call `listener` with the tuner before each `merge_adapter()`. Return the call that ends this.

    A merge writes the frozen base in place, and unmerging rounds it once more. In 16 bits that adds
    up over a run's evaluations. A backup is exact, but too large to take unless it is needed.
    """
    tuners = [each for each in modules if _is_tuner(each) and hasattr(type(each), "merge_adapter")]
    for tuner in tuners:
        _listeners.setdefault(tuner, []).append(WeakMethod(listener))
        vars(tuner)["merge_adapter"] = MethodType(merge_adapter, tuner)

    def stop() -> None:
        for tuner in tuners:
            _listeners[tuner].remove(WeakMethod(listener))
            if not _listeners[tuner]:
                del _listeners[tuner], vars(tuner)["merge_adapter"]

    return stop


def base_modules(tuner: nn.Module) -> set[nn.Module]:
    """Return the modules that a merge of this tuner's adapters would write for the first time."""
    unmerged: list[Any] = [m for m in tuner.modules() if vars(m).get("merged_adapters") == []]
    return {layer.get_base_layer() for layer in unmerged}
