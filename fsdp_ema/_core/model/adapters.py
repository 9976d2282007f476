"""Finding peft's adapters that are merged into the base weights, and noticing new merges.

In peft's words, a *tuner* is a module such as `LoraModel`, which holds a model with adapters. Each
adapted layer wraps a *base layer*. A *merge* adds the adapter into the weight of the base layer.
"""

from collections.abc import Callable, Iterable, Sequence, Set
from types import MethodType
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary, WeakMethod

from torch import nn

# For each tuner that is inside a swap: the methods to call before its `merge_adapter()`.
_listeners: WeakKeyDictionary[nn.Module, list[WeakMethod]] = WeakKeyDictionary()


class AdaptedLayer(Protocol):
    """The methods that we call on a layer that peft has given an adapter."""

    def modules(self) -> Iterable[nn.Module]: ...

    def get_base_layer(self) -> nn.Module: ...

    def unmerge(self) -> None: ...


def _is_tuner(module: nn.Module) -> bool:
    """Return whether `module` holds a model with adapters, as peft's `LoraModel` does."""
    return "peft_config" in vars(module)


def merged_layers(modules: Iterable[nn.Module]) -> list[AdaptedLayer]:
    """Return peft's layers whose adapter is added into the base weight."""
    return [cast(AdaptedLayer, module) for module in modules if vars(module).get("merged_adapters")]


def merged_layers_around(modules: Iterable[nn.Module], owner_ids: Set[int]) -> list[AdaptedLayer]:
    """Return the merged layers that contain a module whose `id` is in `owner_ids`."""
    found = []
    for layer in merged_layers(modules):
        if any(id(module) in owner_ids for module in layer.modules()):
            found.append(layer)
    return found


def unmerged_base_layers(tuner: nn.Module) -> set[nn.Module]:
    """Return the base layers that a merge of this tuner would write for the first time."""
    # Only an adapted layer has `merged_adapters`. The list is empty while nothing is merged.
    unmerged = [module for module in tuner.modules() if vars(module).get("merged_adapters") == []]
    return {cast(AdaptedLayer, layer).get_base_layer() for layer in unmerged}


def permanently_merged_modules(
    modules_before: Sequence[nn.Module], modules_now: Sequence[nn.Module]
) -> set[nn.Module]:
    """Return the modules of each model that `merge_and_unload()` has made between two scans.

    Both arguments list all modules of a model. `merge_and_unload()` replaces each adapted layer by
    its base layer, so it shows as a merged layer that is missing from `modules_now`.
    """
    still_in_model = set(modules_now)
    unloaded = [layer for layer in merged_layers(modules_before) if layer not in still_in_model]
    base_layers = {layer.get_base_layer() for layer in unloaded}
    if not base_layers:
        return set()

    merged_modules = set(base_layers)
    for module in modules_now:
        if _is_tuner(module) and not base_layers.isdisjoint(module.modules()):
            merged_modules.update(module.modules())
    return merged_modules


def merge_adapter(tuner: Any, *args: object, **kwargs: object) -> object:
    """Call the tuner's listeners, and then peft's own `merge_adapter()`.

    `listen_for_merges` sets this function on a tuner, where it hides peft's method. A copy of the
    tuner keeps the function, but has no listeners.
    """
    for weak_listener in _listeners.get(tuner, ()):
        listener = weak_listener()
        if listener is not None:
            listener(tuner)
    return type(tuner).merge_adapter(tuner, *args, **kwargs)


def listen_for_merges(
    modules: Iterable[nn.Module], listener: Callable[[nn.Module], None]
) -> Callable[[], None]:
    """Call `listener(tuner)` before each `merge_adapter()` of a tuner among `modules`.

    A merge writes the frozen base weights in place, and unmerging rounds them once more. In 16 bits
    these errors add up over a run's evaluations. A backup of the base weights is exact, but too
    large to take in every swap. So a swap listens, and takes the backup only before a merge.

    `listener` must be a bound method, and is held weakly.

    Returns:
        The function that stops the listening.
    """
    tuners = [
        module for module in modules if _is_tuner(module) and hasattr(type(module), "merge_adapter")
    ]
    for tuner in tuners:
        _listeners.setdefault(tuner, []).append(WeakMethod(listener))
        vars(tuner)["merge_adapter"] = MethodType(merge_adapter, tuner)

    def stop_listening() -> None:
        for tuner in tuners:
            _listeners[tuner].remove(WeakMethod(listener))
            if not _listeners[tuner]:
                del _listeners[tuner]
                del vars(tuner)["merge_adapter"]

    return stop_listening
