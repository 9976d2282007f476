"""Plain data, and objects with a `state_dict()`: they come back as they were saved."""

import warnings
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from ..._base import internals, sharding, tensors
from ...errors import EMAError, listing
from .._format import tree
from .._read.plan import Plan
from .._write.capture import Capture, Role
from .item import Item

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
    """Plans to turn the present value into the saved one, filling the tensors that fit."""

    def __init__(self, plan: Plan, in_place: bool) -> None:
        self._plan, self._reader, self._in_place = plan, plan.reader, in_place

    def restore(self, prefix: str, current: Any) -> Later:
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

    def _node(self, node: tree.Node, current: Any, is_weight: bool = False) -> Later:
        if node[0] == tree.LEAF:
            return self._leaf(node[1], node[2], current, is_weight)
        if node[0] == tree.MAP:
            return self._mapping(node[1], dict(node[2]), current)
        present = dict(enumerate(current)) if isinstance(current, list) else {}
        items = [self._node(child, present.get(index)) for index, child in enumerate(node[1])]
        reuse = self._in_place and isinstance(current, list) and self._plan.take(current)
        return lambda: refill(current if reuse else [], [item() for item in items])

    def _mapping(self, twin: Any, saved: dict[Any, tree.Node], current: Any) -> Later:
        present = dict(current) if isinstance(current, Mapping) else {}
        of_module = internals.is_module_state(current)
        if present and tree.holds_weights(current):
            if missing := [
                k for k, v in present.items() if isinstance(v, Tensor) and k not in saved
            ]:
                raise self._plan.lacks(listing(missing), _SAME_STATE)
            # The other pipeline stages' weights have no place here.
            saved = {
                key: node
                for key, node in saved.items()
                if key in present or not (of_module or (node[0] == tree.LEAF and node[2]))
            }
        items = {key: self._node(node, present.get(key), of_module) for key, node in saved.items()}
        alike = isinstance(current, MutableMapping) and type(twin) in (type(current), type(None))
        if alike and self._in_place and self._plan.take(current):
            twin = current
        elif twin is None:
            twin = tree.empty_twin(current) if alike else None
        return lambda: refill(
            {} if twin is None else twin, {k: item() for k, item in items.items()}
        )

    def _leaf(self, key: str, placed: str | None, current: Any, is_weight: bool) -> Later:
        plan, spec = self._plan, self._reader.spec(key)
        is_tensor = isinstance(current, Tensor) and current.layout == torch.strided
        if is_tensor:
            sharding.require_known_sharding(key, current)
        is_weight = is_tensor and (is_weight or tree.is_weight(current))
        same_shape = is_tensor and spec and not current.is_meta and current.shape == spec.shape
        if same_shape and plan.is_filled(current) and not sharding.is_encoded(current):
            return self._tied(key, current)
        if is_weight:
            plan.read_later(key, current, is_buffer=True)
            return lambda: current
        if spec is None:
            value = tree.placed_like(plan.read(key), current)
            return lambda: value
        same_shape = same_shape and 0 not in current.stride() and plan.take(current)
        if same_shape and current.dtype == spec.dtype:
            plan.read_later(key, current)
            return lambda: current
        fresh = self._new_tensor(key, placed, current if is_tensor else None)
        plan.read_later(key, fresh)
        if same_shape and current.is_floating_point() and fresh.is_floating_point():
            # Something else may hold its memory, as a model does that of a detached weight.
            plan.steps.append(partial(tensors.overwrite, current, fresh))
        return lambda: fresh

    def _tied(self, key: str, current: Tensor) -> Later:
        """For a tensor whose memory another key fills. It stays tied only if the values agree."""
        own = sharding.empty_like(current, (self._reader.spec(key) or ((), None))[1])
        self._plan.read_later(key, own)

        def choose() -> Tensor:
            agree = tensors.has_values(sharding.local(current), sharding.local(own))
            return current if agree else own

        return choose

    def _new_tensor(self, key: str, placed: str | None, current: Tensor | None) -> Tensor:
        shape, dtype = self._reader.spec(key) or ((), None)
        if placed and current is None:
            # An optimizer's own state_dict() is empty at first, and its state goes as the weights.
            for known in self._plan.into.values():
                if (known.shape, sharding.placed(known)) == (shape, placed):
                    return sharding.empty_like(known, dtype)
            warnings.warn(
                f"{key} was saved as a DTensor, and comes back whole. To get it sharded, put a "
                "DTensor in its place before loading.",
                stacklevel=2,
            )
        device = "cpu" if current is None or current.is_meta else current.device
        return torch.empty(shape, dtype=dtype, device=device)

    def _by_present_keys(self, prefix: str, current: Any) -> Later:
        """With no outline, as in format 1 or another tool's checkpoint, go by what is here."""
        reader, holder, missing = self._reader, {prefix: current}, []
        steps: list[tuple[Any, Any, Later]] = []
        for path, container, slot in tree.leaves(holder, prefix, (prefix,)):
            key, value = tree.flat(path), container[slot]
            if key in reader or reader.under(key):
                # Empty now, it may have grown into a mapping or a list by the time it was saved.
                of_module = internals.is_module_state(container)
                steps.append(
                    (container, slot, self._node(reader.guessed_outline(key), value, of_module))
                )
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


class ValueItem(Item):
    """`state[key]`, for any value that is no item itself."""

    def __init__(self, state: Any, key: str) -> None:
        self._state, self._value = state, state[key]
        self._is_stateful = isinstance(self._value, Stateful)
        for path, holder, slot in () if self._is_stateful else tree.leaves(state, key, (key,)):
            items = holder[slot] if isinstance(holder[slot], list | tuple) else [holder[slot]]
            for item in items:
                if isinstance(item, Stateful | Item):
                    raise EMAError(
                        f"The {type(item).__name__} at {tree.flat(path)} is nested in the state, "
                        "where DCP would pickle one rank's part of it. Make it a top-level value, "
                        'as in {"ema": ema}.'
                    )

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
