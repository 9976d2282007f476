"""Plain data, and objects with a `state_dict()`, as items of a checkpoint."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch.distributed.checkpoint.stateful import Stateful

from ...errors import EMAError
from .._format import tree
from .capture import Capture
from .item import Item
from .per_rank import WORLD_SIZE_KEY, advice_on_missing
from .plan import LoadPlan
from .restorer import Restorer
from .roles import Role


def _refuse_nested_items(value: object, key: str) -> None:
    """Raise if an item or a `Stateful` lies inside the plain value `state[key]`."""
    for path, leaf in tree.stored_values(value, (key,)):
        # A leaf may be a list or a tuple that is stored in one piece.
        members = leaf if isinstance(leaf, list | tuple) else [leaf]
        for member in members:
            if isinstance(member, Stateful | Item):
                raise EMAError(
                    f"The {type(member).__name__} at {tree.flat(path)} is nested in the state, "
                    "where DCP would pickle one rank's part of it. Make it a top-level value, "
                    'as in {"ema": ema}.'
                )


class ValueItem(Item):
    """Saves and loads `state[key]`, for a value that is no average, model or item itself.

    A `Stateful` goes through its `state_dict()` and `load_state_dict()`. Any other value is plain
    data, which a load refills in place, or else replaces in `state`.
    """

    def __init__(self, state: Mapping[str, Any], key: str) -> None:
        self._state = state
        self._value = state[key]
        self._is_stateful = isinstance(self._value, Stateful)
        if not self._is_stateful:
            _refuse_nested_items(self._value, key)

    def _data(self) -> object:
        """Return what is stored of the value: its state dict, or else the value itself."""
        return self._value.state_dict() if self._is_stateful else self._value

    def capture(self, key: str, capture: Capture) -> None:
        capture.add_nested((key,), self._data(), Role.PLAIN)

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Check that the value was saved and can be put back, and plan its load."""
        if f"{key}.{WORLD_SIZE_KEY}" in plan.reader:
            raise EMAError(
                f"{key!r} was saved for each rank in {plan.reader.path}. Wrap it in "
                "checkpoint.PerRank(...) here too."
            )
        if not self._is_stateful and not isinstance(self._state, MutableMapping):
            raise ValueError(
                f"A load cannot put {key!r} back into this {type(self._state).__name__}. Pass the "
                "state as a dict."
            )
        data = self._data()
        if not plan.reader.has(key):
            # Plain DCP stores nothing of an empty mapping, so such a value may be absent.
            is_empty_mapping = isinstance(data, Mapping) and not data
            if not is_empty_mapping:
                raise plan.missing_error(repr(key), advice_on_missing(key))
        plan.reader.prefetch(key)
        plan.report_unused_keys(key)
        # A `Stateful` gets new containers. Its `state_dict()` may have returned the object's own
        # containers, which the object is about to read from in `load_state_dict()`.
        build = Restorer(plan, key, in_place=not self._is_stateful).restore(data)

        def load() -> None:
            if self._is_stateful:
                self._value.load_state_dict(build())
                return
            loaded = build()
            if loaded is not self._value:
                assert isinstance(self._state, MutableMapping)
                self._state[key] = loaded

        plan.steps.append(load)
