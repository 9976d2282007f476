"""A model's weights as a value of a checkpoint."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from ..._base import sharding, tensors
from ..._model import swap
from ..._model.scan import Entry, Model, Scan, is_extra_state, parts_of, require_values
from ...errors import EMAError, listing
from .._read.plan import Plan
from .._write.capture import Capture, Role
from .item import Item
from .values import Restorer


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
                    if sharding.is_sharded(like):
                        own[key] = sharding.wrap(sharding.shard_of(bare[key], own[key], like), like)
            scan.prepare_to_overwrite(entry.tensor for entry in scan.entries)
            for part, own, _ in found:
                part.load_state_dict(own)
        for name, values in expanded.items():
            tensors.overwrite(scan.by_name[name].tensor, values)

    def capture(self, key: str, capture: Capture) -> None:
        """Store this rank's shards. For `save` to call."""
        scan = self._scan()
        trainable = frozenset(name for name, e in scan.by_name.items() if e.requires_grad)
        state = capture.describe_model(key, scan, trainable)
        for name, origin in scan.origins(state).items():
            role = Role.WEIGHT if origin and not origin.is_buffer else Role.BUFFER
            capture.add_nested(
                (key, name), state[name], Role.UNCHECKED if is_extra_state(name) else role
            )

    def plan_load(self, key: str, plan: Plan) -> None:
        """Check the stored names, shapes and ties. For `load` to call."""
        scan, reader = self._scan(), plan.reader
        state = scan.state_dict()
        origins, restorer, others = scan.origins(state), Restorer(plan, in_place=False), {}
        weights = [n for n, v in state.items() if isinstance(v, Tensor) and not is_extra_state(n)]
        if missing := [f"{key}.{name}" for name in weights if f"{key}.{name}" not in reader]:
            raise plan.lacks(listing(missing), "Load a checkpoint of the same model and state.")
        reader.prefetch(key)
        for name in weights:
            if state[name].layout == torch.strided:
                origin = origins[name]
                plan.read_later(f"{key}.{name}", state[name], not origin or origin.is_buffer)
        for name, value in state.items():
            if f"{key}.{name}" not in plan.into:
                others[name] = restorer.restore(f"{key}.{name}", value)
        _check_ties(key, {name: state[name] for name in weights}, origins, plan)
        plan.watch(key, _refuse_extra)
        plan.steps.append(
            lambda: self.load_state_dict(state | {name: later() for name, later in others.items()})
        )


def _is_expanded(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and 0 in tensor.stride() and tensor.numel() > 1


def _check_ties(
    key: str, state: Mapping[str, Tensor], ties: Mapping[str, Entry | None], plan: Plan
) -> None:
    reader = plan.reader
    saved = reader.models.sources.get(key, {})
    now: dict[object, list[str]] = {}
    then: dict[str, list[str]] = {}
    for name, tensor in state.items():
        now.setdefault(ties[name] or id(tensor), []).append(name)
        then.setdefault(saved.get(name) or name, []).append(name)
    for names in now.values():
        if len({saved.get(name) or name for name in names}) == 1:
            continue
        first, *others = (sharding.local(reader.value(f"{key}.{n}", state[n])) for n in names)
        if any(tensors.fingerprint(first) != tensors.fingerprint(other) for other in others):
            raise EMAError(
                f"{listing(names)} are one tensor in the model, but have different values in "
                f"{reader.path}, so some would be lost. Untie them, as in the saved run."
            )
        if saved:
            warnings.warn(
                f"{listing(names)} were separate, with equal values, and are now one tensor.",
                stacklevel=2,
            )
    for names in then.values():
        if len({ties[name] or id(state[name]) for name in names}) > 1:
            warnings.warn(
                f"{listing(names)} were one tensor when they were saved, and will now train apart. "
                "If they should be tied, tie them again after to_empty() or assign=True.",
                stacklevel=2,
            )


def _refuse_extra(keys: list[str]) -> None:
    raise EMAError(
        f"The checkpoint has {listing(keys)}, which the model lacks. Load a checkpoint of the "
        "same model."
    )


def _detached(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with its tensors out of autograd's sight, and its ties kept."""
    views = {
        id(value): sharding.wrap(sharding.local(value).detach(), value)
        for value in state.values()
        if isinstance(value, Tensor)
    }
    return {key: views.get(id(value), value) for key, value in state.items()}
