"""Turning a present value into the saved one, in its own containers and tensors where they fit."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._base.messages import listing
from ..._core.torch import comparing, dtensor, layouts, module_internals, overwriting
from .._format import configs, containers, tree
from .._format.contents import StoredSpec
from .._format.tree import Node
from .plan import LoadPlan

# Called once the tensors are read, it gives the loaded value.
Deferred = Callable[[], Any]

_SAME_STATE = "Load a checkpoint of the same model and state."


class Restorer:
    """Plans to turn the present value into the saved one, filling the tensors that fit.

    A load changes nothing until every rank has checked everything. So each method only tells the
    plan what to read, and returns a `Deferred` that builds the value afterwards. With `in_place`,
    the present lists and mappings are refilled, since the caller may hold references to them.
    """

    def __init__(self, plan: LoadPlan, in_place: bool) -> None:
        self._plan, self._reader, self._in_place = plan, plan.reader, in_place
        self._prefix = ""  # of the value that is being planned, for messages

    def restore(self, prefix: str, current: object) -> Deferred:
        self._prefix, outline = prefix, self._reader.outline(prefix)
        if outline and self._is_of_this_stage(prefix, outline, current):
            return self._node(outline, current)
        # Where {"a.b": ...} met {"a": {"b": ...}} in a stored state, the first got a tilde.
        paths = self._reader.keys
        is_taken_by_nested = paths.get(prefix, (prefix,)) != (prefix,)
        if is_taken_by_nested and paths.get(f"{prefix}~") == (f"{prefix}~",):
            prefix += "~"
        if prefix in self._reader:
            return self._node((tree.LEAF, prefix, None), current)
        return self._by_present_keys(prefix, current)

    def _is_of_this_stage(self, prefix: str, outline: Node, current: object) -> bool:
        """Each pipeline stage has stored its own outline, and the stages may be others now."""
        if prefix not in self._plan.by_rank.pipeline_values:
            return True
        if not self._plan.has_own_values:
            return False
        saved_keys = set(tree.leaf_keys(outline))
        for path, value in tree.stored_values(current, (prefix,)):
            if isinstance(value, Tensor) and tree.flat(path) not in saved_keys:
                return False
        return True

    def _node(self, node: Node, current: object, is_weight: bool = False) -> Deferred:
        if configs.is_config(current):
            return self._config(node, current)
        kind, *fields = node
        if kind == tree.LEAF:
            key, placements = fields
            return self._leaf(key, placements, current, is_weight)
        if kind == tree.MAP:
            twin, slots = fields
            return self._mapping(twin, dict(slots), current)
        return self._list(fields[0], current)

    def _config(self, node: Node, config: object) -> Deferred:
        plain = self._node(node, configs.as_plain_data(config))
        in_place = self._may_refill(config)

        def build() -> Any:
            values = plain()
            loaded = configs.filled(config, values, in_place)
            if loaded is not None:
                return loaded
            if isinstance(values, dict | list):
                self._note_lost_class()
            return values

        return build

    def _note_lost_class(self) -> None:
        difference = (
            f"A container in {self._prefix} comes back as plain data, since one of its own class "
            "could not be made or filled."
        )
        if difference not in self._plan.differences:
            self._plan.differences.append(difference)

    def _list(self, saved: list[Node], current: Any) -> Deferred:
        is_list = isinstance(current, list)
        present = dict(enumerate(current)) if is_list else {}
        items = [self._node(node, present.get(index)) for index, node in enumerate(saved)]
        container = current if is_list and self._may_refill(current) else []
        return lambda: containers.filled(container, [item() for item in items])

    def _mapping(self, twin: Any, saved: dict[Any, Node], current: Any) -> Deferred:
        """`twin` is an empty mapping of the saved type, or None if that could not be stored."""
        present = dict(current) if isinstance(current, Mapping) else {}
        of_module = module_internals.is_module_state(current)
        if present and tree.holds_weights(current):
            saved = self._for_this_stage(saved, present, of_module)
        items = {key: self._node(node, present.get(key), of_module) for key, node in saved.items()}

        container, kind = twin, None if twin is None else type(twin)
        if isinstance(current, Mapping) and kind in (None, type(current)):
            kind = type(current)
            if self._may_refill(current):
                container = current
            elif twin is None:
                container = tree.empty_twin(current)

        def build() -> Any:
            values = {key: item() for key, item in items.items()}
            mapping = containers.filled(container, values, kind)
            if type(mapping) is not kind:
                self._note_lost_class()
            return mapping

        return build

    def _may_refill(self, container: object) -> bool:
        return self._in_place and self._plan.take(container)

    def _for_this_stage(
        self, saved: dict[Any, Node], present: dict[Any, Any], of_module: bool
    ) -> dict[Any, Node]:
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

    def _leaf(self, key: str, placements: str | None, current: Any, is_weight: bool) -> Deferred:
        plan, spec = self._plan, self._reader.spec(key)
        is_tensor = isinstance(current, Tensor) and current.layout == torch.strided
        if is_tensor:
            layouts.require_known_sharding(key, current)
        same_shape = is_tensor and spec and not current.is_meta and current.shape == spec.shape
        if spec and same_shape and plan.is_filled(current) and not dtensor.is_quantized(current):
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
        fresh = self._new_tensor(key, spec, placements, current if is_tensor else None)
        plan.read_later(key, fresh)
        if is_fillable and current.is_floating_point() and fresh.is_floating_point():
            # Something else may hold its memory, as a model does that of a detached weight.
            plan.steps.append(partial(overwriting.overwrite, current, fresh))
        return lambda: fresh

    def _tied(self, key: str, spec: StoredSpec, current: Tensor) -> Deferred:
        """For a tensor whose memory another key fills. It stays tied only if the values agree."""
        own = dtensor.empty_like(current, spec.dtype)
        self._plan.read_later(key, own)

        def choose() -> Tensor:
            agree = comparing.has_values(dtensor.local(current), dtensor.local(own))
            return current if agree else own

        return choose

    def _new_tensor(
        self, key: str, spec: StoredSpec, placements: str | None, current: Tensor | None
    ) -> Tensor:
        shape, dtype = spec
        if placements and current is None:
            # An optimizer's own state_dict() is empty at first, and its state goes as the weights.
            for known in self._plan.into.values():
                if (known.shape, layouts.placements_text(known)) == (shape, placements):
                    return dtensor.empty_like(known, dtype)
            self._plan.differences.append(
                f"{key} was saved as a DTensor, and comes back whole. To get it sharded, put a "
                "DTensor in its place before loading."
            )
        device = "cpu" if current is None or current.is_meta else current.device
        return torch.empty(shape, dtype=dtype, device=device)

    def _by_present_keys(self, prefix: str, current: object) -> Deferred:
        """With no outline, as in format 1 or another tool's checkpoint, go by what is here."""
        reader, holder, missing = self._reader, {prefix: current}, []
        steps: list[tuple[Any, Any, Deferred]] = []
        for path, container, slot in tree.leaves(holder, prefix, (prefix,)):
            key, value = tree.flat(path), container[slot]
            if key in reader or reader.under(key):
                # Empty now, it may have grown into a mapping or a list by the time it was saved.
                of_module = module_internals.is_module_state(container)
                later = self._node(reader.guessed_outline(key), value, of_module)
                steps.append((container, slot, later))
                if not isinstance(value, Tensor):
                    container[slot] = value  # a frozen container raises now, and not half-way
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
