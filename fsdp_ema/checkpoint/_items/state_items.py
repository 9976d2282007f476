"""The items of the dict that `save` and `load` are given: choosing them, and capturing them."""

from collections.abc import Mapping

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


def _item_for(state: Mapping[str, object], key: str) -> Item:
    """Return the item that saves and loads `state[key]`."""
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
    if isinstance(value, Item):
        return value
    return ValueItem(state, key)


def _members_of_item_group(key: str, value: object) -> dict[str, object]:
    """Return the members of a mapping that holds only averages or items, and else an empty dict.

    Each member is under the flat key that DCP would give it, such as "emas.fast".
    """
    if not isinstance(value, Mapping):
        return {}
    group = configs.as_plain_data(value)
    if not group or not all(isinstance(member, HasAverage | Item) for member in group.values()):
        return {}
    return {f"{key}.{name}": member for name, member in group.items()}


def items_of(state: object) -> dict[str, Item]:
    """Return the items of the user's `state`, by key.

    Their order is the same on every rank, since an object's `state_dict()` may be collective. Each
    `ValueItem` comes after the other items, so that a load can shard its DTensors as it shards the
    model's.
    """
    if not isinstance(state, Mapping) or not state or not all(isinstance(k, str) for k in state):
        raise ValueError(
            'state must be a dict with text keys, such as {"model": ModelState(model), '
            f'"ema": ema}}, not this {type(state).__name__}.'
        )
    items: dict[str, Item] = {}
    for key in sorted(state):
        members = _members_of_item_group(key, state[key])
        if members:  # such as a dict of averages, each of which is an item of its own
            for member_key in sorted(members):
                items[member_key] = _item_for(members, member_key)
        else:
            items[key] = _item_for(state, key)
    keys_in_order = sorted(items, key=lambda key: isinstance(items[key], ValueItem))
    return {key: items[key] for key in keys_in_order}


def capture_items(ranks: Ranks, items: Mapping[str, Item]) -> Capture:
    """Collective. Take the values of `items`, and check that they can be stored together."""
    capture = Capture(ranks)

    def add_items() -> None:
        for key, item in items.items():
            item.capture(key, capture)

    ranks.together(add_items, "take the state to save")
    capture.settle()
    return capture
