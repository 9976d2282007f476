"""The items of the dict that `save` and `load` are given: choosing them, and capturing them."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..._comm.ranks import Ranks
from ..._core.average.holder import HasAverage, average_of
from .._format import configs
from .average_item import AverageItem
from .capture import Capture
from .item import Item
from .model_state import ModelState
from .value_item import ValueItem


def _item(state: Mapping[str, Any], key: str) -> Item:
    value = state[key]
    if isinstance(value, Optimizer):
        raise ValueError(
            f"state[{key!r}] is a bare optimizer, whose state DCP would drop on loading. "
            "Pass checkpoint.OptimizerState(model, optimizer)."
        )
    if isinstance(value, HasAverage):
        return AverageItem(average_of(value))
    if isinstance(value, nn.Module):
        return ModelState(value)
    return value if isinstance(value, Item) else ValueItem(state, key)


def items_of(state: object) -> dict[str, Item]:
    """In an order that is the same on every rank, since a `state_dict()` may be collective.

    Other values come last, so that their DTensors can be placed as those of a model are.
    """
    if not isinstance(state, Mapping) or not state or not all(isinstance(k, str) for k in state):
        raise ValueError(
            'state must be a dict with text keys, such as {"model": ModelState(model), '
            f'"ema": ema}}, not this {type(state).__name__}.'
        )
    items: dict[str, Item] = {}
    for key in sorted(state):
        group = configs.as_plain_data(state[key]) if isinstance(state[key], Mapping) else {}
        if group and all(isinstance(each, HasAverage | Item) for each in group.values()):
            # A dict of averages: each is an item of its own, under the key that DCP would give it.
            members = {f"{key}.{name}": each for name, each in group.items()}
            items |= {name: _item(members, name) for name in sorted(members)}
        else:
            items[key] = _item(state, key)
    return dict(sorted(items.items(), key=lambda item: isinstance(item[1], ValueItem)))


def capture_items(ranks: Ranks, items: Mapping[str, Item]) -> Capture:
    """Collective. Take the values of `items`, and check that they can be stored together."""
    capture = Capture(ranks)

    def take() -> None:
        for key, item in items.items():
            item.capture(key, capture)

    ranks.together(take, "take the state to save")
    capture.settle()
    return capture
