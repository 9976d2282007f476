"""`PerRank`: an item of which each rank has its own, such as a data loader or a random state."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from ..._base.messages import cause
from ..._core.torch import overwriting
from ...errors import EMAError
from .._format import containers, tree
from .capture import Capture
from .item import Item
from .plan import LoadPlan
from .roles import Role

PER_RANK = "__ranks__"  # the slot in which a PerRank has the world size


def advice_on_missing(key: str) -> str:
    return (
        f"If it is new since that save, pass optional=[{key!r}]. In place of a key for each rank, "
        "use one with checkpoint.PerRank."
    )


class PerRank(Item):
    """Gives each rank its own value back, at the world size of the save.

    At another world size, a load leaves `value` alone, fills `saved`, and warns.

    Args:
        value: An object with `state_dict()` and `load_state_dict()`, a `torch.Generator`, or plain
            data. It must hold no DTensor.

    Attributes:
        value: What was given. A load changes it in place, or replaces it if it is immutable.
        restored: Whether the last load gave this rank its own.
        saved: After a load at another world size, every rank's saved state. Else None.
    """

    def __init__(self, value: object) -> None:
        self.value = value
        self.restored = False
        self.saved: list[Any] | None = None

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"

    def capture(self, key: str, capture: Capture) -> None:
        """Store this rank's state. For `save` to call."""
        state = self.value
        if isinstance(state, torch.Generator):
            state = state.get_state()
        elif isinstance(state, Stateful):
            state = state.state_dict()
        # In a tuple it is stored in one piece, whatever it holds.
        capture.add((key, f"rank{capture.ranks.rank}"), (state,), Role.UNCHECKED)
        capture.add((key, PER_RANK), capture.ranks.size, Role.UNCHECKED)

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Read this rank's state, or else every rank's. For `load` to call."""
        reader, ranks = plan.reader, plan.ranks
        if not reader.has(key):
            raise plan.lacks(repr(key), advice_on_missing(key))
        if f"{key}.{PER_RANK}" not in reader:
            saved, how = [reader.subtree(key)], "once for all ranks"
        elif (size := reader.value(f"{key}.{PER_RANK}")) == ranks.size:
            (own,) = reader.value(f"{key}.rank{ranks.rank}")
            if isinstance(self.value, torch.Generator):
                _require_state_of(self.value, own, key)
            plan.steps.append(lambda: self._take(own, plan))
            return
        else:
            reader.prefetch(key)
            saved = [reader.value(f"{key}.rank{rank}")[0] for rank in range(size)]
            how = f"by {size} ranks"
        plan.differences.append(
            f"{key!r} was saved {how}, and there are {ranks.size} now, so it keeps its present "
            "value. The saved states are in the PerRank's `saved`."
        )
        plan.steps.append(lambda: self._go_without(saved))

    def plan_absence(self, plan: LoadPlan) -> None:
        """Note that nothing was restored. For `load` to call."""
        plan.steps.append(lambda: self._go_without(None))

    def _go_without(self, saved: list[Any] | None) -> None:
        self.restored, self.saved = False, saved

    def _take(self, state: Any, plan: LoadPlan) -> None:
        value = self.value
        if isinstance(value, torch.Generator):
            value.set_state(state)
        elif isinstance(value, Stateful):
            value.load_state_dict(state)
        else:
            self.value = _in_place(value, state, plan)
        self.restored, self.saved = True, None


def _require_state_of(generator: torch.Generator, state: Any, key: str) -> None:
    try:
        torch.Generator(generator.device).set_state(state)
    except (RuntimeError, TypeError) as error:
        raise EMAError(
            f"The saved {key!r} is not the state of a generator for {generator.device.type} "
            f"({cause(error)}). Resume on the saved run's kind of device, or leave it out."
        ) from error


def _in_place(current: Any, saved: Any, plan: LoadPlan) -> Any:
    """`saved`, in the containers and tensors of `current` wherever those fit and are free."""
    is_mutable = isinstance(saved, Tensor | dict | list)
    if type(current) is not type(saved) or not is_mutable or not plan.take(current):
        return tree.placed_like(saved, current)
    if isinstance(saved, Tensor):
        if (current.shape, current.dtype) != (saved.shape, saved.dtype):
            return saved.to(current.device)
        overwriting.overwrite(current, saved)
        return current
    if isinstance(saved, dict):
        values = {key: _in_place(current.get(key), value, plan) for key, value in saved.items()}
        return containers.filled(current, values)
    present = dict(enumerate(current))
    items = [_in_place(present.get(index), item, plan) for index, item in enumerate(saved)]
    return containers.filled(current, items)
