"""Plain data, and objects with a `state_dict()`, as items of a checkpoint."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch.distributed.checkpoint.stateful import Stateful

from ...errors import EMAError
from .._format import tree
from .capture import Capture
from .item import Item
from .per_rank import PER_RANK, advice_on_missing
from .plan import LoadPlan
from .restorer import Restorer
from .roles import Role


def _refuse_nested_items(top_value: object, key: str) -> None:
    for path, value in tree.stored_values(top_value, (key,)):
        items = value if isinstance(value, list | tuple) else [value]
        for item in items:
            if isinstance(item, Stateful | Item):
                raise EMAError(
                    f"The {type(item).__name__} at {tree.flat(path)} is nested in the state, "
                    "where DCP would pickle one rank's part of it. Make it a top-level value, "
                    'as in {"ema": ema}.'
                )


class ValueItem(Item):
    """`state[key]`, for any value that is no item itself."""

    def __init__(self, state: Any, key: str) -> None:
        self._state, self._value = state, state[key]
        self._is_stateful = isinstance(self._value, Stateful)
        if not self._is_stateful:
            _refuse_nested_items(self._value, key)

    def _data(self) -> Any:
        return self._value.state_dict() if self._is_stateful else self._value

    def capture(self, key: str, capture: Capture) -> None:
        capture.add_nested((key,), self._data(), Role.PLAIN)

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        if f"{key}.{PER_RANK}" in plan.reader:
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
        if not plan.reader.has(key) and not (isinstance(data, Mapping) and not data):
            raise plan.lacks(repr(key), advice_on_missing(key))
        plan.reader.prefetch(key)
        plan.watch(key)
        # A state_dict() may hand out the object's own containers, which it is about to read from.
        later = Restorer(plan, in_place=not self._is_stateful).restore(key, data)

        def put() -> None:
            if self._is_stateful:
                self._value.load_state_dict(later())
            elif (value := later()) is not self._value:
                self._state[key] = value

        plan.steps.append(put)
