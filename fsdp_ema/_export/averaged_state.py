"""The state dict of a running job's averaged model, and which rank sends each part of it."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import arguments, dtypes
from .._base.arguments import Transform
from .._comm import agreement, mesh_collectives, replicas
from .._comm.ranks import Ranks
from .._comm.replicas import Claims, Held
from .._core.average.average import Average
from .._core.model.scan import Entry, Scan, is_extra_state, require_values
from .._core.torch import chunking, dtensor, finiteness, layouts
from .._core.torch.chunking import Chunk
from ..errors import EMAError
from .huggingface import libraries
from .huggingface.folder import ModelFolder
from .source import Spec, check_values, specs_of


class ExportOptions(NamedTuple):
    """The user's arguments that `EMA.export`, `EMA.async_export` and `EMA.stream` share."""

    dtype: torch.dtype | None  # None keeps the model's dtypes
    tracked_only: bool
    transform: Transform | None

    def checked(self) -> dict[str, object]:
        """Validate the options, and return them in the form that all ranks have to agree on."""
        if self.transform is not None and not callable(self.transform):
            raise ValueError(f"transform must be a function or None, not {self.transform!r}.")
        return {
            "dtype": arguments.float_dtype(self.dtype),
            "tracked_only": arguments.choice("tracked_only", self.tracked_only, False, True),
            "transform": "given" if self.transform else None,
        }


class ModelValues(NamedTuple):
    """A model, and the tensors that an export of it has in place of the model's."""

    scan: Scan
    values: Mapping[str, Tensor]  # by name; a tensor that is not here is exported as it is
    averaged: Collection[str]  # the names that the average tracks


def averaged_values(ranks: Ranks, average: Average, doing: str) -> ModelValues:
    """Collective. Return the model of `average`, with the average in place of its weights."""
    scan = agreement.scan_together(ranks, average, doing)
    return ModelValues(scan, average.model_values(scan), average.tensors.keys())


class Shards(NamedTuple):
    """The values of a state dict, with each chunk assigned to exactly one rank. All go by key."""

    specs: dict[str, Spec]  # for all pipeline stages
    to_send: dict[str, dict[Chunk, Tensor]]  # the chunks that this rank sends, with their values
    # The chunks that each rank sends. Only rank 0 has this list, unless a stream has broadcast it.
    chunks_by_rank: list[dict[str, list[Chunk]]]
    non_tensors: dict[str, object]  # only on rank 0
    # The parameters that this rank has whole, as under DDP, whichever rank sends them.
    unsharded: dict[str, dict[Chunk, Tensor]]


class _Exported(NamedTuple):
    """One value of the state dict to export."""

    value: object
    dtype: torch.dtype | None  # the dtype to write; None if the value is not a tensor
    entry: Entry | None  # the model's tensor; None if a hook or the transform computed the value


class _LocalShards(NamedTuple):
    """The chunks that this rank holds, before the ranks have settled who sends each chunk."""

    chunks: dict[str, dict[Chunk, Tensor]]  # of every tensor, by key
    unsharded: dict[str, dict[Chunk, Tensor]]  # see `Shards.unsharded`
    claims: dict[int, Claims]  # the chunks that this rank offers to send, by the index of their key


class AveragedState:
    """One rank's part of the averaged model's state dict. Its tensors are still sharded.

    A DTensor whose mesh does not include this rank is left out, as `layouts.is_held` decides.

    The constructor and every public method are collective. Call `describe_folder` if the export
    follows a library's layout, then `select`, and then `assign_shards`. `doing` names the
    operation in error messages.
    """

    def __init__(
        self, ranks: Ranks, model: ModelValues, options: ExportOptions, doing: str
    ) -> None:
        self._ranks = ranks
        self._options = options
        self._doing = doing
        self._dtype = arguments.float_dtype(options.dtype)
        self.scan = model.scan
        self._averaged_names = model.averaged
        self._state = ranks.together(lambda: self._read_state_dict(model.values), doing)

    def _read_state_dict(self, values: Mapping[str, Tensor]) -> dict[str, _Exported]:
        """Return the state dict that the model gives while it holds `values`."""
        with self.scan.substituted(values):
            state_dict = self.scan.state_dict()
            entries = self.scan.entries_by_key(state_dict)

        # A tensor is written in the live model's dtype, unless the user asks for another. What a
        # state-dict hook computes has the shadow's dtype, so the hooks run on the live weights too.
        has_computed_values = None in entries.values()
        live_state_dict = self.scan.state_dict() if has_computed_values else {}
        float32_keys = self._keys_kept_in_float32(state_dict)

        state = {}
        for key, value in state_dict.items():
            entry = entries[key]
            dtype = None
            if isinstance(value, Tensor):
                live_tensor = entry.tensor if entry else live_state_dict.get(key, value)
                live_spec = Spec(key, (), live_tensor.dtype)
                dtype = live_spec.cast(self._dtype, key in float32_keys).dtype
            if layouts.is_held(value):
                state[key] = _Exported(value, dtype, entry)
        return state

    def _keys_kept_in_float32(self, keys: Collection[str]) -> set[str]:
        """Return the `keys` that the model's library exempts from a cast to the user's dtype."""
        if self._dtype is None:
            return set()
        kept: set[str] = set()
        for part in self.scan.parts:
            kept_by_dtype = libraries.kept_in_float32(part, keys)
            kept.update(kept_by_dtype.get(dtypes.dtype_name(self._dtype), ()))
        return kept

    def specs(self) -> dict[str, Spec]:
        """Collective. Return the specs of all pipeline stages' keys, with the dtypes to write."""
        specs = specs_of({key: exported.value for key, exported in self._state.items()})
        for key, exported in self._state.items():
            specs[key] = specs[key]._replace(dtype=exported.dtype)
        return _merge_stages(self._ranks.distinct(specs))

    def describe_folder(self) -> ModelFolder:
        """Collective. Return, on rank 0, how the model's library stores the model.

        The other ranks get a blank `ModelFolder`. Call this before `select`, because a library's
        code expects the whole model.
        """
        # A transform's keys are written as they are, so the library then gives only the config.
        specs = None if self._options.transform else self.specs()

        def describe() -> ModelFolder:
            if self._ranks.rank != 0:
                return ModelFolder()
            return libraries.describe(self.scan.parts[0], specs, self._averaged_names)

        return self._ranks.together(describe, "arrange the export for the model's library")

    def select(self, wanted: set[str] | None) -> None:
        """Collective. Apply `tracked_only` and `transform`, and then keep the `wanted` keys.

        If `wanted` is None, all keys are kept.
        """
        if self._options.tracked_only:
            self._keep_only({key for key in self._state if self._is_average(key)})
        if transform := self._options.transform:
            self._ranks.together(lambda: self._apply_transform(transform), "run transform()")
        if wanted:
            self._keep_only(wanted)

    def _keep_only(self, keys: set[str]) -> None:
        self._state = {key: exported for key, exported in self._state.items() if key in keys}

    def _is_average(self, key: str) -> bool:
        """Return whether the value of `key` counts as a part of the average.

        A tensor of the model counts if it is tracked. A value that a hook or the transform computed
        counts unless it is a module's extra state.
        """
        entry = self._state[key].entry
        if entry is None:
            return not is_extra_state(key)
        return entry.name in self._averaged_names

    def _checked_tensors(self) -> dict[str, Tensor]:
        """Return the state's tensors by key. Raise if any of them is unfit to export."""
        tensors = {}
        shards = []  # each local shard, with the dtype to write
        for key, exported in self._state.items():
            if exported.dtype is not None:
                tensors[key] = _exportable_tensor(key, exported)
                shards.append((dtensor.local(tensors[key]), exported.dtype))

        # A quick check finds most shards on a device finite, without a wait for each. The other
        # shards are checked one by one.
        known_finite = finiteness.finite_on_device(shards)
        for key, (shard, dtype), is_finite in zip(tensors, shards, known_finite, strict=True):
            if not is_finite:
                entry = self._state[key].entry
                is_buffer = entry is None or entry.is_buffer
                check_values(key, shard, dtype, self._is_average(key), is_buffer)
        return tensors

    def _copy_state_dict(self) -> dict[str, Any]:
        """Return a state dict with a copy of each tensor in the dtype to write. Ties are kept."""
        tensors = self._checked_tensors()
        copies: dict[int, Tensor] = {}  # by the id of the original
        state_dict: dict[str, object] = {}
        for key, (value, dtype, _) in self._state.items():
            if dtype is None:
                state_dict[key] = value
                continue
            if id(value) not in copies:
                copies[id(value)] = dtensor.clone(tensors[key], dtype)
            state_dict[key] = copies[id(value)]
        return state_dict

    def _apply_transform(self, transform: Transform) -> None:
        """Replace the state with what the user's `transform` makes of it.

        The transform gets copies, so its in-place changes reach neither the model nor the average.
        """
        copies = self._copy_state_dict()
        # A copy that the transform returns, under any name, keeps its entry. A new tensor has none.
        entries_by_id = {id(copies[key]): exported.entry for key, exported in self._state.items()}
        with torch.no_grad():
            result = transform(dict(copies))
        if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
            raise ValueError(
                f"transform must return a dict from name to tensor, not a {type(result).__name__}."
            )

        # A tensor that was kept in float32 stays in float32, also under a new name.
        float32_keys = self._keys_kept_in_float32(copies)
        float32_ids = {id(copies[key]) for key in float32_keys}
        self._state = {}
        for key, spec in specs_of(result).items():
            value = result[key]
            if layouts.is_held(value):
                keeps_float32 = key in float32_keys or id(value) in float32_ids
                dtype = spec.cast(self._dtype, keeps_float32).dtype
                self._state[key] = _Exported(value, dtype, entries_by_id.get(id(value)))

    def assign_shards(self) -> Shards:
        """Collective. Check the values, and settle which rank sends each chunk."""
        specs = self.specs()
        # A key's index stands for the key on the way to rank 0 and back: that is much less to send.
        keys = list(specs)
        local = self._ranks.together(lambda: self._local_shards(keys), self._doing)
        assignment = replicas.assign(self._ranks, local.claims)
        differing = {keys[index]: rank for index, rank in assignment.differing.items()}
        replicas.refuse_differing(differing)

        to_send = {}
        for key, chunks in _chunks_by_key(assignment.own, keys).items():
            to_send[key] = {chunk: local.chunks[key][chunk] for chunk in chunks}
        chunks_by_rank = [_chunks_by_key(assigned, keys) for assigned in assignment.by_rank]

        has_non_tensors = any(spec.dtype is None for spec in specs.values())
        non_tensors = self._gather_non_tensors() if has_non_tensors else {}
        return Shards(specs, to_send, chunks_by_rank, non_tensors, local.unsharded)

    def _local_shards(self, keys: Sequence[str]) -> _LocalShards:
        """Check this rank's tensors, and cut them into chunks. `keys` are those of all stages."""
        key_indices = {key: index for index, key in enumerate(keys)}
        chunks = {}
        unsharded = {}
        offered = {}
        for key, tensor in self._checked_tensors().items():
            chunks[key] = dict(chunking.chunks(key, tensor))
            entry = self._state[key].entry
            is_parameter = entry is not None and not entry.is_buffer
            # Among the replicas in one mesh, only the first offers the shard.
            replica_index, _ = layouts.replica(tensor)
            if replica_index == 0:
                offered[key_indices[key]] = Held(tensor, chunks[key], compare=is_parameter)
            if is_parameter and not dtensor.is_dtensor(tensor):
                unsharded[key] = chunks[key]
        return _LocalShards(chunks, unsharded, replicas.claims(self._ranks, offered))

    def _gather_non_tensors(self) -> dict[str, object]:
        """Collective. Return, on rank 0, copies of all ranks' values that are not tensors."""
        local = {key: value for key, (value, dtype, _) in self._state.items() if dtype is None}
        copies = self._ranks.together(lambda: deepcopy(local), self._doing)
        merged: dict[str, object] = {}
        for rank_values in reversed(self._ranks.gather(copies)):  # the lowest rank's value wins
            merged |= rank_values
        return merged


def _merge_stages(stages: list[tuple[list[int], dict[str, Spec]]]) -> dict[str, Spec]:
    """Return the specs of all pipeline stages together. Raise if two disagree about a key.

    `stages` is the result of `Ranks.distinct`: the ranks of each stage, and the stage's specs.
    """
    merged: dict[str, Spec] = {}
    for ranks, stage_specs in stages:
        for key, spec in stage_specs.items():
            earlier = merged.setdefault(key, spec)
            if (earlier.shape, earlier.dtype) != (spec.shape, spec.dtype):
                raise EMAError(
                    f"{key} is {(spec.shape, spec.dtype)} on rank {ranks[0]} but "
                    f"{(earlier.shape, earlier.dtype)} on a lower rank. A name must mean one "
                    "tensor: keep the whole model's names in each pipeline stage, and make a "
                    "sharded tensor a DTensor."
                )
    return merged


def _exportable_tensor(key: str, exported: _Exported) -> Tensor:
    """Return the tensor of `exported`, with any pending sum over its mesh carried out.

    Raise if the tensor's sharding is unknown, if it has no values, or if it is quantized.
    """
    assert exported.dtype and isinstance(exported.value, Tensor)
    layouts.require_known_sharding(key, exported.value)
    tensor = mesh_collectives.reduced(exported.value)
    if exported.entry:
        require_values(exported.entry)
    if dtensor.is_quantized(tensor):
        raise EMAError(
            f"{key} is a {type(dtensor.local(tensor)).__name__}, whose values an export "
            "cannot hold. Pass tracked_only=True, and load the result over the quantized "
            "model with strict=False."
        )
    return tensor


def _chunks_by_key(
    assigned: dict[int, list[Chunk | None]], keys: Sequence[str]
) -> dict[str, list[Chunk]]:
    """Return one rank's assigned chunks by key, given them by the key's index in `keys`."""
    by_key = {}
    for index, chunks in assigned.items():
        by_key[keys[index]] = [chunk for chunk in chunks if chunk is not None]
    return by_key
