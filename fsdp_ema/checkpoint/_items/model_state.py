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
from .._format.contents import StoredSpec
from .._format.reader import Reader
from .capture import Capture
from .item import Item
from .plan import LoadPlan
from .restorer import Deferred, Restorer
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
        """Reshard and scan the model. Raise if an average is applied, or a tensor has no values."""
        swap.refuse_if_applied(self._parts, "save or load the model")
        scan = Scan(self._parts)
        for entry in scan.entries:
            if entry.persistent:
                require_values(entry)
        return scan

    def state_dict(self) -> dict[str, Any]:
        """Reshard the model, and return its state.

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
        # torch cannot load into an expanded buffer. So the module holds a contiguous stand-in
        # during the load, and the stand-in's values are written to the buffer afterwards.
        stand_ins = {}
        for entry in scan.entries:
            if entry.persistent and entry.is_buffer and _is_expanded(entry.tensor):
                stand_ins[entry.name] = entry.tensor.clone(memory_format=torch.contiguous_format)
        with scan.substituted(stand_ins):
            _load_into_parts(scan, state)
        for name, values in stand_ins.items():
            overwriting.overwrite(scan.by_name[name].tensor, values)
        scan.fsdp.after_write()

    def capture(self, key: str, capture: Capture) -> None:
        """Add this rank's shards to `capture`. For `save` to call."""
        scan = self._scan()
        trainable = frozenset(name for name, entry in scan.by_name.items() if entry.requires_grad)
        state = capture.describe_model(key, scan, trainable)
        for name, entry in scan.entries_by_key(state).items():
            value = state[name]
            if is_extra_state(name) or not isinstance(value, Tensor):
                capture.add_nested((key, name), value, Role.PLAIN)
            elif entry is None:  # a state-dict hook has computed this tensor
                capture.add((key, name), value, Role.WEIGHT_OR_BUFFER)
            else:
                capture.add((key, name), value, role_of(entry))

    def plan_load(self, key: str, plan: LoadPlan) -> None:
        """Check the stored names, shapes and ties, and plan the load. For `load` to call."""
        scan = self._scan()
        reader = plan.reader
        state = scan.state_dict()
        entries = scan.entries_by_key(state)
        weights = {}  # parameters, buffers, and tensors that a state-dict hook has computed
        for name, value in state.items():
            if isinstance(value, Tensor) and not is_extra_state(name):
                weights[name] = value
        missing = [f"{key}.{name}" for name in weights if f"{key}.{name}" not in reader]
        if missing:
            raise plan.missing_error(
                listing(missing), "Load a checkpoint of the same model and state."
            )

        reader.prefetch(key)  # the extra state, and any other value that is stored as a pickle

        # Dense weights are filled in place.
        for name, tensor in weights.items():
            entry = entries[name]
            is_resized = _is_resized_by_load(entry, tensor, reader.spec(f"{key}.{name}"))
            if tensor.layout == torch.strided and not is_resized:
                is_buffer = entry is None or entry.is_buffer
                plan.read_later(f"{key}.{name}", tensor, is_buffer=is_buffer)

        # The rest is built anew: sparse weights, resized buffers and extra state.
        rebuilt: dict[str, Deferred] = {}
        for name, value in state.items():
            if f"{key}.{name}" not in plan.destinations:
                restorer = Restorer(plan, f"{key}.{name}", in_place=False)
                rebuilt[name] = restorer.restore(value)

        _check_ties(key, weights, entries, plan)
        plan.report_unused_keys(key, refuse=_refuse_unused)

        def load() -> None:
            # The dense weights in `state` have been filled by now. The modules' own loading code
            # and hooks still get the whole state.
            rebuilt_values = {name: build() for name, build in rebuilt.items()}
            self.load_state_dict(state | rebuilt_values)

        plan.steps.append(load)


def _load_into_parts(scan: Scan, state: Mapping[str, Any]) -> None:
    """Check the names and shapes of `state`, and then call each pipeline part's `load_state_dict`.

    `state` has the bare model's names. A part's own keys may also have the names of wrappers.
    """
    parts = list(scan.state_dicts())
    names: set[str] = set()
    for _, _, bare_names in parts:
        names.update(bare_names.values())
    if names != state.keys():
        raise EMAError(
            f"The state does not fit the model. Missing: {listing(names - state.keys())}. "
            f"Unexpected: {listing(state.keys() - names)}. Load a state of the same model."
        )

    # Replace each value in a part's state dict with the given value, sharded as the model's is.
    for _, part_state, bare_names in parts:
        for key, present in part_state.items():
            value = state[bare_names[key]]
            if dtensor.is_dtensor(present):
                value = dtensor.wrap(chunking.shard_of(bare_names[key], value, present), present)
            part_state[key] = value

    scan.prepare_to_overwrite(entry.tensor for entry in scan.entries)
    for part, part_state, _ in parts:
        part.load_state_dict(part_state)


def _is_resized_by_load(entry: Entry | None, tensor: Tensor, saved: StoredSpec | None) -> bool:
    """Return whether `tensor` was saved with another shape, which its module may take on.

    A quantization observer gives its buffers the saved shapes when it is loaded. So a buffer may
    change its shape if its module has loading code of its own, unless the buffer is a normalization
    statistic.
    """
    if entry is None or saved is None or saved.shape == tensor.shape:
        return False
    if not entry.is_buffer or entry.statistic_of:
        return False
    return module_internals.has_own_loading(entry.owners[0])


def _is_expanded(tensor: Tensor) -> bool:
    """Return whether the tensor has several values and a stride of 0, as after `expand()`."""
    return tensor.layout == torch.strided and 0 in tensor.stride() and tensor.numel() > 1


def _tied_groups(identities: Mapping[str, object]) -> list[list[str]]:
    """Group the names that have the same identity. An untied name is a group of one."""
    groups: dict[object, list[str]] = {}
    for name, identity in identities.items():
        groups.setdefault(identity, []).append(name)
    return list(groups.values())


def _check_ties(
    key: str, weights: Mapping[str, Tensor], entries: Mapping[str, Entry | None], plan: LoadPlan
) -> None:
    """Compare the model's tied names with those of the saved model.

    Raises if names that are tied now have different saved values. Any other change is noted in
    `plan.differences`.
    """
    reader = plan.reader
    saved_sources = reader.models.sources.get(key, {})  # empty if the manifest has no record
    # Tied names have the same identity: now their entry, and in the manifest their source's name. A
    # tensor that a hook computes has neither.
    identity_now: dict[str, object] = {}
    identity_saved: dict[str, object] = {}
    for name, tensor in weights.items():
        identity_now[name] = entries[name] or id(tensor)
        identity_saved[name] = saved_sources.get(name) or name

    for names in _tied_groups(identity_now):
        was_one_tensor = len({identity_saved[name] for name in names}) == 1
        if was_one_tensor:
            continue
        if not _saved_values_are_equal(reader, key, names, weights):
            raise EMAError(
                f"{listing(names)} are one tensor in the model, but have different values in "
                f"{reader.path}, so some would be lost. Untie them, as in the saved run."
            )
        if saved_sources:  # without a record, the names may have been tied all along
            plan.differences.append(f"{listing(names)} were equal, and are now one tensor.")

    for names in _tied_groups(identity_saved):
        is_untied_now = len({identity_now[name] for name in names}) > 1
        if is_untied_now:
            plan.differences.append(
                f"{listing(names)} were one tensor when they were saved, and will now train apart. "
                "If they should be tied, tie them again after to_empty() or assign=True."
            )


def _saved_values_are_equal(
    reader: Reader, key: str, names: list[str], weights: Mapping[str, Tensor]
) -> bool:
    """Return whether this rank's shard of the saved weight is the same under all `names`."""
    shards = [dtensor.local(reader.value(f"{key}.{name}", weights[name])) for name in names]
    first_fingerprint = comparing.fingerprint(shards[0])
    return all(comparing.fingerprint(shard) == first_fingerprint for shard in shards[1:])


def _refuse_unused(keys: list[str]) -> None:
    """Raise for stored flat keys that the model has no place for."""
    raise EMAError(
        f"The checkpoint has {listing(keys)}, which the model lacks. Load a checkpoint of the "
        "same model."
    )


def _detached(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state` with its tensors detached. Tied names still share one tensor object."""
    detached_by_id = {}
    for value in state.values():
        if isinstance(value, Tensor):
            detached_by_id[id(value)] = dtensor.wrap(dtensor.local(value).detach(), value)
    return {key: detached_by_id.get(id(value), value) for key, value in state.items()}
