"""What an item of a state can do, and the items for plain values and for values of each rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from .._average.engine import TopLevelOnly
from .._base import internals, sharding, tensors
from ..errors import EMAError, listing
from . import tree
from .capture import Capture, Role
from .plan import Plan
from .reader import StoredSpec

# What a top-level value of a checkpoint has to be able to do.


class Item(TopLevelOnly, ABC):
    """Averages, models, optimizers and other values each know how they are stored.

    These methods are for `save` and `load` to call, and are no part of the released interface.
    """

    @abstractmethod
    def capture(self, key: str, capture: Capture) -> None:
        """Add this rank's part of the value under `key`."""

    @abstractmethod
    def plan_load(self, key: str, plan: Plan) -> None:
        """Check what is stored under `key`, and add the steps that load it. Change nothing."""

    def plan_absence(self, plan: Plan) -> None:
        """Called in place of `plan_load` if the key is optional, and the checkpoint lacks it."""


# Plain data, and objects with a `state_dict()`: they come back as they were saved.


# Called once the tensors are read, it gives the loaded value.
Later = Callable[[], Any]
PER_RANK = "__ranks__"  # the slot in which a PerRank has the world size

_SAME_STATE = "Load a checkpoint of the same model and state."


def advice_on_missing(key: str) -> str:
    return (
        f"If it is new since that save, pass optional=[{key!r}]. In place of a key for each rank, "
        "use one with checkpoint.PerRank."
    )


def refill(container: Any, values: Any) -> Any:
    """`container`, with exactly the `values` of a list or a dict."""
    container.clear()
    if isinstance(container, list):
        container.extend(values)
    else:
        for key, value in values.items():  # Counter.update would add
            container[key] = value
    return container


class Restorer:
    """Plans to turn the present value into the saved one, filling the tensors that fit.

    A load changes nothing until every rank has checked everything. So each method only tells the
    plan what to read, and returns a `Later` that builds the value afterwards. With `in_place`, the
    present lists and mappings are refilled, since the caller may hold references to them.
    """

    def __init__(self, plan: Plan, in_place: bool) -> None:
        self._plan, self._reader, self._in_place = plan, plan.reader, in_place

    def restore(self, prefix: str, current: object) -> Later:
        if outline := self._reader.outline(prefix):
            return self._node(outline, current)
        # Where {"a.b": ...} met {"a": {"b": ...}} in a stored state, the first got a tilde.
        paths = self._reader.keys
        is_taken_by_nested = paths.get(prefix, (prefix,)) != (prefix,)
        if is_taken_by_nested and paths.get(f"{prefix}~") == (f"{prefix}~",):
            prefix += "~"
        if prefix in self._reader:
            return self._leaf(prefix, None, current, False)
        return self._by_present_keys(prefix, current)

    def _node(self, node: tree.Node, current: object, is_weight: bool = False) -> Later:
        kind, *fields = node
        if kind == tree.LEAF:
            key, placed = fields
            return self._leaf(key, placed, current, is_weight)
        if kind == tree.MAP:
            twin, slots = fields
            return self._mapping(twin, dict(slots), current)
        return self._list(fields[0], current)

    def _list(self, saved: list[tree.Node], current: Any) -> Later:
        is_list = isinstance(current, list)
        present = dict(enumerate(current)) if is_list else {}
        items = [self._node(node, present.get(index)) for index, node in enumerate(saved)]
        container = current if is_list and self._may_refill(current) else []
        return lambda: refill(container, [item() for item in items])

    def _mapping(self, twin: Any, saved: dict[Any, tree.Node], current: Any) -> Later:
        """`twin` is an empty mapping of the saved type, or None if that could not be stored."""
        present = dict(current) if isinstance(current, Mapping) else {}
        of_module = internals.is_module_state(current)
        if present and tree.holds_weights(current):
            saved = self._for_this_stage(saved, present, of_module)
        items = {key: self._node(node, present.get(key), of_module) for key, node in saved.items()}

        container = twin
        if isinstance(current, MutableMapping) and (twin is None or type(twin) is type(current)):
            if self._may_refill(current):
                container = current
            elif twin is None:
                container = tree.empty_twin(current)
        if container is None:
            container = {}
        return lambda: refill(container, {key: item() for key, item in items.items()})

    def _may_refill(self, container: object) -> bool:
        return self._in_place and self._plan.take(container)

    def _for_this_stage(
        self, saved: dict[Any, tree.Node], present: dict[Any, Any], of_module: bool
    ) -> dict[Any, tree.Node]:
        """A mapping of weights needs all that it has, and none of the other pipeline stages'."""
        needed = [key for key, value in present.items() if isinstance(value, Tensor)]
        missing = [key for key in needed if key not in saved]
        if missing:
            raise self._plan.lacks(listing(missing), _SAME_STATE)
        kept = {}
        for key, node in saved.items():
            is_weight = of_module or tree.was_dtensor(node)
            if key in present or not is_weight:
                kept[key] = node
        return kept

    def _leaf(self, key: str, placed: str | None, current: Any, is_weight: bool) -> Later:
        plan, spec = self._plan, self._reader.spec(key)
        is_tensor = isinstance(current, Tensor) and current.layout == torch.strided
        if is_tensor:
            sharding.require_known_sharding(key, current)
        same_shape = is_tensor and spec and not current.is_meta and current.shape == spec.shape
        if spec and same_shape and plan.is_filled(current) and not sharding.is_encoded(current):
            return self._tied(key, spec, current)
        if is_tensor and (is_weight or tree.is_weight(current)):
            plan.read_later(key, current, is_buffer=True)  # it must fit: a model holds this memory
            return lambda: current
        if spec is None:
            value = tree.placed_like(plan.read(key), current)
            return lambda: value

        # An expanded tensor has a stride of 0, and so no room for each of its values.
        is_fillable = same_shape and 0 not in current.stride() and plan.take(current)
        if is_fillable and current.dtype == spec.dtype:
            plan.read_later(key, current)
            return lambda: current
        fresh = self._new_tensor(key, spec, placed, current if is_tensor else None)
        plan.read_later(key, fresh)
        if is_fillable and current.is_floating_point() and fresh.is_floating_point():
            # Something else may hold its memory, as a model does that of a detached weight.
            plan.steps.append(partial(tensors.overwrite, current, fresh))
        return lambda: fresh

    def _tied(self, key: str, spec: StoredSpec, current: Tensor) -> Later:
        """For a tensor whose memory another key fills. It stays tied only if the values agree."""
        own = sharding.empty_like(current, spec.dtype)
        self._plan.read_later(key, own)

        def choose() -> Tensor:
            agree = tensors.has_values(sharding.local(current), sharding.local(own))
            return current if agree else own

        return choose

    def _new_tensor(
        self, key: str, spec: StoredSpec, placed: str | None, current: Tensor | None
    ) -> Tensor:
        shape, dtype = spec
        if placed and current is None:
            # An optimizer's own state_dict() is empty at first, and its state goes as the weights.
            for known in self._plan.into.values():
                if (known.shape, sharding.placed(known)) == (shape, placed):
                    return sharding.empty_like(known, dtype)
            self._plan.differences.append(
                f"{key} was saved as a DTensor, and comes back whole. To get it sharded, put a "
                "DTensor in its place before loading."
            )
        device = "cpu" if current is None or current.is_meta else current.device
        return torch.empty(shape, dtype=dtype, device=device)

    def _by_present_keys(self, prefix: str, current: object) -> Later:
        """With no outline, as in format 1 or another tool's checkpoint, go by what is here."""
        reader, holder, missing = self._reader, {prefix: current}, []
        steps: list[tuple[Any, Any, Later]] = []
        for path, container, slot in tree.leaves(holder, prefix, (prefix,)):
            key, value = tree.flat(path), container[slot]
            if key in reader or reader.under(key):
                # Empty now, it may have grown into a mapping or a list by the time it was saved.
                of_module = internals.is_module_state(container)
                later = self._node(reader.guessed_outline(key), value, of_module)
                steps.append((container, slot, later))
            elif not isinstance(value, Mapping):
                missing.append(key)
        if missing:
            raise self._plan.lacks(listing(missing), _SAME_STATE)

        def assign() -> Any:
            for container, slot, later in steps:
                if (value := later()) is not container[slot]:
                    container[slot] = value
            return holder[prefix]

        return assign


def _refuse_nested_items(state: object, key: str) -> None:
    for path, holder, slot in tree.leaves(state, key, (key,)):
        value = holder[slot]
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
            _refuse_nested_items(state, key)

    def _data(self) -> Any:
        return self._value.state_dict() if self._is_stateful else self._value

    def capture(self, key: str, capture: Capture) -> None:
        capture.add_nested((key,), self._data(), Role.PLAIN)

    def plan_load(self, key: str, plan: Plan) -> None:
        if f"{key}.{PER_RANK}" in plan.reader:
            raise EMAError(
                f"{key!r} was saved for each rank in {plan.reader.path}. Wrap it in "
                "checkpoint.PerRank(...) here too."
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


# A value of which each rank has its own, such as a data loader or a random state.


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

    def plan_load(self, key: str, plan: Plan) -> None:
        """Read this rank's state, or else every rank's. For `load` to call."""
        reader, ranks = plan.reader, plan.ranks
        if not reader.has(key):
            raise plan.lacks(repr(key), advice_on_missing(key))
        if f"{key}.{PER_RANK}" not in reader:
            saved, how = [reader.subtree(key)], "once for all ranks"
        elif (size := reader.value(f"{key}.{PER_RANK}")) == ranks.size:
            (own,) = reader.value(f"{key}.rank{ranks.rank}")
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

    def plan_absence(self, plan: Plan) -> None:
        """Note that nothing was restored. For `load` to call."""
        plan.steps.append(lambda: self._go_without(None))

    def _go_without(self, saved: list[Any] | None) -> None:
        self.restored, self.saved = False, saved

    def _take(self, state: Any, plan: Plan) -> None:
        value = self.value
        if isinstance(value, torch.Generator):
            value.set_state(state)
        elif isinstance(value, Stateful):
            value.load_state_dict(state)
        else:
            self.value = _in_place(value, state, plan)
        self.restored, self.saved = True, None


def _in_place(current: Any, saved: Any, plan: Plan) -> Any:
    """`saved`, in the containers and tensors of `current` wherever those fit and are free."""
    is_mutable = isinstance(saved, Tensor | dict | list)
    if type(current) is not type(saved) or not is_mutable or not plan.take(current):
        return tree.placed_like(saved, current)
    if isinstance(saved, Tensor):
        if (current.shape, current.dtype) != (saved.shape, saved.dtype):
            return saved.to(current.device)
        tensors.overwrite(current, saved)
        return current
    if isinstance(saved, dict):
        return refill(current, {k: _in_place(current.get(k), v, plan) for k, v in saved.items()})
    present = dict(enumerate(current))
    return refill(current, [_in_place(present.get(n), v, plan) for n, v in enumerate(saved)])
