"""`ModelState`: a model's weights as an item of a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from ..._base.messages import listing
from ..._core.model import swap
from ..._core.model.scan import Entry, Model, Scan, is_extra_state, parts_of, require_values
from ..._core.torch import chunking, comparing, dtensor, module_internals, overwriting
from ...errors import EMAError
from .capture import Capture
from .item import Item
from .plan import LoadPlan
from .restorer import Restorer
from .roles import Role, role_of


class ModelState(Item, Stateful):
    """Every parameter and persistent buffer of a model, under the bare model's names.

    It refuses to save or load while an average is applied to the model.

    Args:
        model: The model, or a list of this rank's pipeline parts.

    Raises:
        ValueError: `model` is neither.
    """

    def __init__(self, model: Model) -> None:
        self._parts = parts_of(model)

    def _scan(self) -> Scan:
        swap.refuse_if_applied(self._parts, "save or load the model")
        scan = Scan(self._parts)
        for entry in scan.entries:
            if entry.persistent:
                require_values(entry)
        return scan

    def state_dict(self) -> dict[str, Any]:
        """Reshard the model, and give its state.

        Returns:
            The model's own tensors, sharded as they are.

        Raises:
            EMAError: An average is applied, or the model has no values yet.
        """
        return _detached(self._scan().state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state into the model.

        Args:
            state: Whole tensors, or tensors that are sharded as the model is.

        Raises:
            EMAError: The names or shapes do not fit, or an average is applied.
        """
        scan = self._scan()
        # torch cannot load into an expanded buffer, so a stand-in takes the values.
        expanded = {
            entry.name: entry.tensor.clone(memory_format=torch.contiguous_format)
            for entry in scan.entries
            if entry.persistent and entry.is_buffer and _is_expanded(entry.tensor)
        }
        with scan.substituted(expanded):
            found = list(scan.state_dicts())
            names = {name for _, _, bare in found for name in bare.values()}
            if names != state.keys():
                raise EMAError(
                    f"The state does not fit the model. Missing: {listing(names - state.keys())}. "
                    f"Unexpected: {listing(state.keys() - names)}. Load a state of the same model."
                )
            for _, own, bare in found:
                for key, like in own.items():
                    own[key] = state[bare[key]]
                    if dtensor.is_sharded(like):
                        own[key] = dtensor.wrap(chunking.shard_of(bare[key], own[key], like), like)
            scan.prepare_to_overwrite(entry.tensor for entry in scan.entries)
            for part, own, _ in found:
                part.load_state_dict(own)
        for name, values in expanded.items():
            overwriting.overwrite(scan.by_name[name].tensor, values)
        scan.fsdp.after_write()

    def capture(self, key: str, capture: Capture) -> None:
        """Store this rank's shards. For `save` to call."""
        scan = self._scan()
        trainable = frozenset(name for name, e in scan.by_name.items() if e.requires_grad)
        state = capture.describe_model(key, scan, trainable)
        for name, entry in scan.entries_by_key(state).items():
            value = state[name]
            if is_extra_state(name) or not isinstance(value, Tensor):
                capture.add_nested((key, name), value, Role.PLAIN)
            else:  # with no entry, a hook has computed it
                capture.add((key, name), value, role_of(entry) if entry else Role.WEIGHT_OR_BUFFER)

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Check the stored names, shapes and ties. For `load` to call."""
        scan, reader = self._scan(), plan.reader
        state = scan.state_dict()
        entries = scan.entries_by_key(state)
        weights = {}
        for name, value in state.items():
            if isinstance(value, Tensor) and not is_extra_state(name):
                weights[name] = value
        missing = [f"{key}.{name}" for name in weights if f"{key}.{name}" not in reader]
        if missing:
            raise plan.lacks(listing(missing), "Load a checkpoint of the same model and state.")

        # Dense weights are filled in place. Sparse ones and extra state are built anew.
        reader.prefetch(key)
        for name, tensor in weights.items():
            entry, spec = entries[name], reader.spec(f"{key}.{name}")
            is_resized = entry and spec and spec.shape != tensor.shape and _may_resize(entry)
            if tensor.layout == torch.strided and not is_resized:
                plan.read_later(f"{key}.{name}", tensor, is_buffer=not entry or entry.is_buffer)
        restorer, built_anew = Restorer(plan, in_place=False), {}
        for name, value in state.items():
            if f"{key}.{name}" not in plan.into:
                built_anew[name] = restorer.restore(f"{key}.{name}", value)
        _check_ties(key, weights, entries, plan)
        plan.watch(key, _refuse_extra)

        def load() -> None:
            self.load_state_dict(state | {name: later() for name, later in built_anew.items()})

        plan.steps.append(load)


def _may_resize(entry: Entry) -> bool:
    """A quantization observer gives its buffers the saved shapes when it is loaded."""
    is_own_buffer = entry.is_buffer and not entry.statistic_of
    return is_own_buffer and module_internals.has_own_loading(entry.owners[0])


def _is_expanded(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and 0 in tensor.stride() and tensor.numel() > 1


def _names_by_tensor(tensor_of: Mapping[str, object]) -> list[list[str]]:
    groups: dict[object, list[str]] = {}
    for name, tensor in tensor_of.items():
        groups.setdefault(tensor, []).append(name)
    return list(groups.values())


def _check_ties(
    key: str, state: Mapping[str, Tensor], ties: Mapping[str, Entry | None], plan: LoadPlan
) -> None:
    """Compare which names share a tensor in the model with which did when it was saved."""
    reader = plan.reader
    saved = reader.models.sources.get(key, {})
    tensor_now = {name: ties[name] or id(tensor) for name, tensor in state.items()}
    tensor_then = {name: saved.get(name) or name for name in state}
    for names in _names_by_tensor(tensor_now):
        if len({tensor_then[name] for name in names}) == 1:
            continue
        first, *others = (dtensor.local(reader.value(f"{key}.{n}", state[n])) for n in names)
        if any(comparing.fingerprint(first) != comparing.fingerprint(other) for other in others):
            raise EMAError(
                f"{listing(names)} are one tensor in the model, but have different values in "
                f"{reader.path}, so some would be lost. Untie them, as in the saved run."
            )
        if saved:
            plan.differences.append(f"{listing(names)} were equal, and are now one tensor.")
    for names in _names_by_tensor(tensor_then):
        if len({tensor_now[name] for name in names}) > 1:
            plan.differences.append(
                f"{listing(names)} were one tensor when they were saved, and will now train apart. "
                "If they should be tied, tie them again after to_empty() or assign=True."
            )


def _refuse_extra(keys: list[str]) -> None:
    raise EMAError(
        f"The checkpoint has {listing(keys)}, which the model lacks. Load a checkpoint of the "
        "same model."
    )


def _detached(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with its tensors out of autograd's sight, and its ties kept."""
    views = {
        id(value): dtensor.wrap(dtensor.local(value).detach(), value)
        for value in state.values()
        if isinstance(value, Tensor)
    }
    return {key: views.get(id(value), value) for key, value in state.items()}
