"""`PerRank`: an item of which each rank has its own, such as a data loader or a random state.

Under the item's key, a checkpoint has each rank's state as `rank<n>`, and the world size.
"""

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

# The key, inside a PerRank's own, that has the world size. It also marks the item as a PerRank.
WORLD_SIZE_KEY = "__ranks__"


def advice_on_missing(key: str) -> str:
    """Return the advice for a top-level key that the checkpoint lacks."""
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
        value: The given value. A load changes it in place, or replaces it if it is immutable.
        restored: Whether the last load gave this rank its saved state back.
        saved: After a load at another world size, every rank's saved state. Otherwise None.
    """

    def __init__(self, value: object) -> None:
        self.value = value
        self.restored = False
        self.saved: list[Any] | None = None

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"

    def capture(self, key: str, capture: Capture) -> None:
        """Add this rank's state to `capture`. For `save` to call."""
        state = self.value
        if isinstance(state, torch.Generator):
            state = state.get_state()
        elif isinstance(state, Stateful):
            state = state.state_dict()
        # Inside a tuple, the state is stored in one piece, whatever it holds.
        capture.add((key, f"rank{capture.ranks.rank}"), (state,), Role.UNCHECKED)
        capture.add((key, WORLD_SIZE_KEY), capture.ranks.size, Role.UNCHECKED)

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Read this rank's state, or at another world size every rank's. For `load` to call."""
        reader = plan.reader
        if not reader.has(key):
            raise plan.missing_error(repr(key), advice_on_missing(key))
        if f"{key}.{WORLD_SIZE_KEY}" not in reader:  # the value was not saved as a PerRank
            self._plan_to_keep_value(key, [reader.subtree(key)], "once for all ranks", plan)
            return
        saved_size = reader.value(f"{key}.{WORLD_SIZE_KEY}")
        if saved_size == plan.ranks.size:
            (state,) = reader.value(f"{key}.rank{plan.ranks.rank}")
            if isinstance(self.value, torch.Generator):
                _require_generator_state(self.value, state, key)
            plan.steps.append(lambda: self._restore(state, plan))
        else:
            reader.prefetch(key)
            saved = [reader.value(f"{key}.rank{rank}")[0] for rank in range(saved_size)]
            self._plan_to_keep_value(key, saved, f"by {saved_size} ranks", plan)

    def _plan_to_keep_value(
        self, key: str, saved: list[object], how_saved: str, plan: LoadPlan
    ) -> None:
        """Plan to leave `value` alone, to hand the `saved` states to the user, and to warn."""
        plan.differences.append(
            f"{key!r} was saved {how_saved}, and there are {plan.ranks.size} now, so it keeps its "
            "present value. The saved states are in the PerRank's `saved`."
        )
        plan.steps.append(lambda: self._mark_not_restored(saved))

    def plan_absence(self, plan: LoadPlan) -> None:
        """Plan to note that nothing was restored. For `load` to call."""
        plan.steps.append(lambda: self._mark_not_restored(None))

    def _mark_not_restored(self, saved: list[object] | None) -> None:
        self.restored = False
        self.saved = saved

    def _restore(self, state: Any, plan: LoadPlan) -> None:
        """Load this rank's saved `state` into `value`."""
        value = self.value
        if isinstance(value, torch.Generator):
            value.set_state(state)
        elif isinstance(value, Stateful):
            value.load_state_dict(state)
        else:
            self.value = _restore_in_place(value, state, plan)
        self.restored = True
        self.saved = None


def _require_generator_state(generator: torch.Generator, state: Any, key: str) -> None:
    """Raise if `generator` would refuse `state`. The state is tried on a new generator."""
    try:
        torch.Generator(generator.device).set_state(state)
    except (RuntimeError, TypeError) as error:
        raise EMAError(
            f"The saved {key!r} is not the state of a generator for {generator.device.type} "
            f"({cause(error)}). Resume on the saved run's kind of device, or leave it out."
        ) from error


def _restore_in_place(current: Any, saved: object, plan: LoadPlan) -> object:
    """Return a value equal to `saved`, which reuses the containers and tensors of `current`.

    A container or tensor is reused if it has the saved type, and the load does not already fill it
    for another value. A tensor also needs the saved shape and dtype.
    """
    can_reuse = type(current) is type(saved) and isinstance(saved, Tensor | dict | list)
    if not can_reuse or not plan.reserve(current):
        return tree.to_devices_of(saved, current)

    if isinstance(saved, Tensor):
        if (current.shape, current.dtype) != (saved.shape, saved.dtype):
            return saved.to(current.device)
        overwriting.overwrite(current, saved)
        return current

    if isinstance(saved, dict):
        values = {}
        for key, value in saved.items():
            values[key] = _restore_in_place(current.get(key), value, plan)
        return containers.filled(current, values)

    assert isinstance(saved, list)
    current_items = dict(enumerate(current))
    items = []
    for index, item in enumerate(saved):
        items.append(_restore_in_place(current_items.get(index), item, plan))
    return containers.filled(current, items)
