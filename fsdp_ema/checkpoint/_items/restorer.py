"""Loading a saved value into the containers and tensors of the present value, where they fit."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._base.messages import listing
from ..._core.torch import comparing, dtensor, layouts, module_internals, overwriting
from .._format import configs, containers, tree
from .._format.contents import StoredSpec
from .._format.tree import LeafSlot, Node
from .plan import LoadPlan

# A function that returns a loaded value. Call it only after the plan's tensors are filled.
Deferred = Callable[[], object]

_SAME_STATE_ADVICE = "Load a checkpoint of the same model and state."


class Restorer:
    """Plans the load of a nested value, by walking its saved outline along with its present form.

    A load changes nothing until every rank has checked everything. So each `_plan_*` method only
    tells the plan what to read, and returns a `Deferred` that builds the value afterwards. In these
    methods, `current` is what the present value has at the place of a saved node, or None if it has
    nothing there. See [Note: planning a load] and [Note: outlines].

    Args:
        plan: The plan to add the reads to.
        prefix: Where the value was saved.
        in_place: Whether to refill the present lists and mappings, to which the user may hold
            references. Otherwise new containers are made. Tensors that fit are filled either way.
    """

    def __init__(self, plan: LoadPlan, prefix: str, in_place: bool) -> None:
        self._plan = plan
        self._reader = plan.reader
        self._in_place = in_place
        self._prefix = prefix

    def restore(self, current: object) -> Deferred:
        """Plan to load the saved value, whose present value is `current`."""
        prefix = self._prefix
        outline = self._reader.outline(prefix)
        if outline and self._outline_fits_this_stage(prefix, outline, current):
            return self._plan_node(outline, current)
        prefix = self._stored_prefix(prefix)
        if prefix in self._reader:
            return self._plan_node((tree.LEAF, prefix, None), current)
        return self._plan_by_present_keys(prefix, current)

    def _stored_prefix(self, prefix: str) -> str:
        """Return `prefix`, with a "~" at its end if the value was stored so.

        `save` refuses a state with both `{"a.b": ...}` and `{"a": {"b": ...}}`, but an earlier
        version stored it: the nested value under the flat key "a.b", and the other under "a.b~".
        """
        paths = self._reader.keys
        belongs_to_nested_value = prefix in paths and paths[prefix] != (prefix,)
        with_tilde = f"{prefix}~"
        if belongs_to_nested_value and paths.get(with_tilde) == (with_tilde,):
            return with_tilde
        return prefix

    def _outline_fits_this_stage(self, prefix: str, outline: Node, current: object) -> bool:
        """Return whether `outline` describes this rank's part of the value.

        If pipeline stages had different weights in the value, each stage stored its own outline.
        The model may be cut into other stages now. So such an outline is used only at the world
        size of the save, and only if it lists every tensor that this rank has.
        """
        if prefix not in self._plan.by_rank.pipeline_values:
            return True
        if not self._plan.is_saved_world_size:
            return False
        saved_keys = set(tree.leaf_keys(outline))
        for path, value in tree.stored_values(current, (prefix,)):
            if isinstance(value, Tensor) and tree.flat(path) not in saved_keys:
                return False
        return True

    def _plan_node(self, node: Node, current: object, in_module_state: bool = False) -> Deferred:
        """Plan the load of one node of an outline, with all that is below it.

        `in_module_state` says that `current` lies directly in a module's `state_dict()`.
        """
        if configs.is_config(current):
            return self._plan_config(node, current)
        kind = node[0]
        if kind == tree.LEAF:
            _, key, placements = node
            return self._plan_leaf(key, placements, current, in_module_state)
        if kind == tree.MAP:
            _, empty_mapping, entries = node
            return self._plan_mapping(empty_mapping, dict(entries), current)
        return self._plan_list(node[1], current)

    # Containers

    def _may_refill(self, container: object) -> bool:
        """Return whether this load may refill `container`. If so, the container is now reserved."""
        return self._in_place and self._plan.reserve(container)

    def _note_lost_class(self) -> None:
        """Have the load warn, once, that a container comes back as a plain dict or list."""
        difference = (
            f"A container in {self._prefix} comes back as plain data, since one of its own class "
            "could not be made or filled."
        )
        if difference not in self._plan.differences:
            self._plan.differences.append(difference)

    def _plan_config(self, node: Node, config: object) -> Deferred:
        """Plan to load a value as plain data, and then to put it into an OmegaConf config."""
        build_plain_data = self._plan_node(node, configs.as_plain_data(config))
        in_place = self._may_refill(config)

        def build() -> object:
            values = build_plain_data()
            loaded_config = configs.filled(config, values, in_place)
            if loaded_config is not None:
                return loaded_config
            if isinstance(values, dict | list):
                self._note_lost_class()
            return values

        return build

    def _plan_list(self, saved: list[Node], current: object) -> Deferred:
        """Plan the load of a list. Each saved item goes with the present item at its index."""
        current_items = dict(enumerate(current)) if isinstance(current, list) else {}
        item_builders = []
        for index, node in enumerate(saved):
            item_builders.append(self._plan_node(node, current_items.get(index)))
        container = []
        if isinstance(current, list) and self._may_refill(current):
            container = current

        def build() -> object:
            items = [build_item() for build_item in item_builders]
            return containers.filled(container, items)

        return build

    def _plan_mapping(
        self, empty_mapping: object | None, saved: dict[object, Node], current: object
    ) -> Deferred:
        """Plan the load of a mapping. Each saved value goes with the present value at its key.

        `empty_mapping` has the saved mapping's type. It is None if that type could not be stored.
        """
        is_module_state = module_internals.is_module_state(current)
        current_values = {}
        if isinstance(current, Mapping):
            current_values = dict(current)
            if current_values and tree.holds_weights(current):
                saved = self._entries_for_this_stage(saved, current_values, is_module_state)
        value_builders = {}
        for key, node in saved.items():
            value_builders[key] = self._plan_node(node, current_values.get(key), is_module_state)

        # The result has the saved type, or the present type if the saved type is not known. The
        # present mapping can be refilled only if it has the result's type.
        container = empty_mapping
        result_type = None if empty_mapping is None else type(empty_mapping)
        can_have_present_type = result_type in (None, type(current))
        if isinstance(current, Mapping) and can_have_present_type:
            result_type = type(current)
            if self._may_refill(current):
                container = current
            elif empty_mapping is None:
                container = tree.empty_copy(current)

        def build() -> object:
            values = {key: build_value() for key, build_value in value_builders.items()}
            mapping = containers.filled(container, values, result_type)
            if type(mapping) is not result_type:
                self._note_lost_class()
            return mapping

        return build

    def _entries_for_this_stage(
        self, saved: dict[object, Node], current: dict[Any, object], is_module_state: bool
    ) -> dict[object, Node]:
        """Return the saved entries to load into `current`, a mapping that holds a model's weights.

        Raises if a tensor of `current` was not saved. Saved weights that `current` lacks are left
        out, since they may belong to other pipeline stages.
        """
        needed = [key for key, value in current.items() if isinstance(value, Tensor)]
        missing = [key for key in needed if key not in saved]
        if missing:
            raise self._plan.missing_error(listing(missing), _SAME_STATE_ADVICE)
        entries = {}
        for key, node in saved.items():
            is_weight = is_module_state or tree.was_dtensor(node)
            if key in current or not is_weight:
                entries[key] = node
        return entries

    # Leaves

    def _plan_leaf(
        self, key: str, placements: str | None, current: object, in_module_state: bool
    ) -> Deferred:
        """Plan the load of the value at one flat key. `placements` is set if it was a DTensor."""
        spec = self._reader.spec(key)  # None if the saved value is no tensor
        current_tensor = None
        if isinstance(current, Tensor) and current.layout == torch.strided:
            current_tensor = current
            layouts.require_known_sharding(key, current)
            if spec and self._is_filled_by_another_key(current, spec):
                return self._plan_tied_tensor(key, spec, current)
            if in_module_state or tree.is_weight(current):
                # A model holds this memory, so the saved tensor has to fit into it. The tensor may
                # be a buffer, so only NaN counts as divergence.
                self._plan.read_later(key, current, is_buffer=True)
                return lambda: current
        if spec is None:
            value = tree.to_devices_of(self._plan.read(key), current)
            return lambda: value
        return self._plan_tensor(key, spec, placements, current_tensor)

    def _is_filled_by_another_key(self, current: Tensor, spec: StoredSpec) -> bool:
        """Return whether `current` could take the saved tensor, but another key fills its memory.

        That happens with tied tensors. A quantized tensor never counts.
        """
        return (
            _has_saved_shape(current, spec)
            and self._plan.is_reserved(current)
            and not dtensor.is_quantized(current)
        )

    def _plan_tied_tensor(self, key: str, spec: StoredSpec, current: Tensor) -> Deferred:
        """Plan the load of a tensor whose memory is filled from another key.

        The saved values are read into a separate tensor. The result is `current`, which keeps the
        tie, if the two turn out to be equal. Otherwise it is the separate tensor.
        """
        separate = dtensor.empty_like(current, spec.dtype)
        self._plan.read_later(key, separate)

        def choose() -> Tensor:
            are_equal = comparing.has_values(dtensor.local(current), dtensor.local(separate))
            return current if are_equal else separate

        return choose

    def _plan_tensor(
        self, key: str, spec: StoredSpec, placements: str | None, current: Tensor | None
    ) -> Deferred:
        """Plan the load of a tensor that is no weight: into `current` if it fits, or a new one."""
        fillable = None
        if current is not None and _has_saved_shape(current, spec):
            # An expanded tensor has a stride of 0, and so no room for each of its values.
            is_expanded = 0 in current.stride()
            if not is_expanded and self._plan.reserve(current):
                fillable = current
        if fillable is not None and fillable.dtype == spec.dtype:
            self._plan.read_later(key, fillable)
            return lambda: fillable

        new_tensor = self._new_tensor(key, spec, placements, current)
        self._plan.read_later(key, new_tensor)
        if fillable is not None and fillable.is_floating_point() and new_tensor.is_floating_point():
            # Only the dtype differs, and the result has the saved dtype. The present tensor gets
            # the values too, since something else may hold its memory, as a model holds the memory
            # of a detached weight.
            self._plan.steps.append(partial(overwriting.overwrite, fillable, new_tensor))
        return lambda: new_tensor

    def _new_tensor(
        self, key: str, spec: StoredSpec, placements: str | None, current: Tensor | None
    ) -> Tensor:
        """Return an empty tensor of the saved shape and dtype, to load the value at `key` into."""
        shape, dtype = spec
        if placements and current is None:
            # A DTensor was saved, and no present tensor shows how to shard it. That happens with an
            # optimizer's own `state_dict()`, which is empty at first. Its state is sharded as the
            # weights are, so copy the layout of a planned tensor with this shape and placements.
            for planned in self._plan.destinations.values():
                if (planned.shape, layouts.placements_text(planned)) == (shape, placements):
                    return dtensor.empty_like(planned, dtype)
            self._plan.differences.append(
                f"{key} was saved as a DTensor, and comes back whole. To get it sharded, put a "
                "DTensor in its place before loading."
            )
        device = "cpu" if current is None or current.is_meta else current.device
        return torch.empty(shape, dtype=dtype, device=device)

    # Values with no outline to go by

    def _plan_by_present_keys(self, prefix: str, current: object) -> Deferred:
        """Plan to load each leaf that `current` has now, and to assign it in its container.

        This is for format 1 and other tools' checkpoints, which have no outlines, and for an
        outline that is of another pipeline stage.
        """
        reader = self._reader
        # The holder gives `current` a container too, in case `current` is itself a leaf.
        holder = {prefix: current}
        assignments: list[tuple[LeafSlot, Deferred]] = []
        missing = []
        for slot in tree.leaf_slots(holder, prefix, (prefix,)):
            flat_key = tree.flat(slot.path)
            value = slot.container[slot.key]
            # A container that is empty now counts as a leaf. But it may have had contents when it
            # was saved, and those are stored under its flat key.
            if flat_key in reader or reader.under(flat_key):
                in_module_state = module_internals.is_module_state(slot.container)
                outline = reader.guessed_outline(flat_key)
                assignments.append((slot, self._plan_node(outline, value, in_module_state)))
                if not isinstance(value, Tensor):
                    # Try the assignment, so that a frozen container raises now and not half-way.
                    slot.container[slot.key] = value
            elif not isinstance(value, Mapping):  # DCP stores nothing of an empty mapping
                missing.append(flat_key)
        if missing:
            raise self._plan.missing_error(listing(missing), _SAME_STATE_ADVICE)

        def assign() -> object:
            for slot, build in assignments:
                loaded = build()
                if loaded is not slot.container[slot.key]:
                    slot.container[slot.key] = loaded
            return holder[prefix]

        return assign


def _has_saved_shape(tensor: Tensor, spec: StoredSpec) -> bool:
    """Return whether `tensor` has the saved shape, and has memory: it is not on the meta device."""
    return not tensor.is_meta and tensor.shape == spec.shape
