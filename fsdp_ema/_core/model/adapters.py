"""peft's adapters, where they are merged into the base weights."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn


def merged_layers(modules: Iterable[nn.Module]) -> list[Any]:
    """Return peft's layers whose adapter is added into the base weight."""
    return [module for module in modules if vars(module).get("merged_adapters")]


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
        is_tuner = "peft_config" in vars(module)
        if is_tuner and not base_layers.isdisjoint(module.modules()):
            merged.update(module.modules())
    return merged
