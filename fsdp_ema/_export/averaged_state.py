"""The state dict of a running job's averaged model, and which rank sends each part of it."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import NamedTuple, cast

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
    dtype: torch.dtype | None
    tracked_only: bool
    transform: Transform | None

    def checked(self) -> dict[str, object]:
        """What all ranks have to agree on."""
        if self.transform is not None and not callable(self.transform):
            raise ValueError(f"transform must be a function or None, not {self.transform!r}.")
        return {
            "dtype": arguments.float_dtype(self.dtype),
            "tracked_only": arguments.choice("tracked_only", self.tracked_only, False, True),
            "transform": "given" if self.transform else None,
        }


class _StateValue(NamedTuple):
    """One value of the state dict."""

    value: object
    dtype: torch.dtype | None  # the one to write; None if the value is no tensor
    entry: Entry | None  # None if a hook or the transform computed it


class Shards(NamedTuple):
    """Each value of the state dict, given to exactly one rank."""

    specs: dict[str, Spec]
    own: dict[str, dict[Chunk, Tensor]]  # what this rank sends
    by_rank: list[dict[str, list[Chunk]]]  # what every rank sends; empty but on rank 0
    others: dict[str, object]  # the values that are no tensors; empty but on rank 0
    whole: dict[str, dict[Chunk, Tensor]]  # the parameters that this rank has whole, as under DDP


def _merge_stages(found: list[tuple[list[int], dict[str, Spec]]]) -> dict[str, Spec]:
    """The keys of all pipeline stages."""
    specs: dict[str, Spec] = {}
    for ranks, own in found:
        for key, spec in own.items():
            known = specs.setdefault(key, spec)
            if (known.shape, known.dtype) != (spec.shape, spec.dtype):
                raise EMAError(
                    f"{key} is {spec[1:]} on rank {ranks[0]} but {known[1:]} on a lower rank. A "
                    "name must mean one tensor: keep the whole model's names in each pipeline "
                    "stage, and make a sharded tensor a DTensor."
                )
    return specs


class ModelValues(NamedTuple):
    """A model, and the values that an export of it has."""

    scan: Scan
    values: Mapping[str, Tensor]  # by name, in place of the model's own
    averaged: Collection[str]  # the names that the average tracks


def averaged_values(ranks: Ranks, average: Average, doing: str) -> ModelValues:
    """Collective. Return the model of `average`, with the average in place of its weights."""
    scan = agreement.scan_together(ranks, average, doing)
    return ModelValues(scan, average.model_values(scan), average.tensors.keys())


class AveragedState:
    """Making one is collective, and so is each method. Its tensors are still sharded."""

    def __init__(
        self, ranks: Ranks, model: ModelValues, options: ExportOptions, doing: str
    ) -> None:
        self._ranks, self._options, self._doing = ranks, options, doing
        self._dtype = arguments.float_dtype(options.dtype)
        self.scan, self._averaged = model.scan, model.averaged
        self._items = ranks.together(lambda: self._state(model.values), doing)

    def _state(self, values: Mapping[str, Tensor]) -> dict[str, _StateValue]:
        with self.scan.substituted(values):
            state = self.scan.state_dict()
            entries = self.scan.entries_by_key(state)
        # What a hook computes has the shadow's dtype, so the live model has to tell its own.
        live = self.scan.state_dict() if None in entries.values() else {}
        float32 = self._kept_in_float32(state)
        items = {}
        for key, value in state.items():
            entry, dtype = entries[key], None
            if isinstance(value, Tensor):
                own = entry.tensor if entry else live.get(key, value)
                dtype = Spec(key, (), own.dtype).cast(self._dtype, key in float32).dtype
            if layouts.is_held(value):
                items[key] = _StateValue(value, dtype, entry)
        return items

    def _kept_in_float32(self, keys: Collection[str]) -> set[str]:
        if self._dtype is None:
            return set()
        by_part = (libraries.kept_in_float32(part, keys) for part in self.scan.parts)
        return {key for kept in by_part for key in kept.get(dtypes.dtype_name(self._dtype), ())}

    def specs(self) -> dict[str, Spec]:
        own = specs_of({key: item.value for key, item in self._items.items()})
        for key, item in self._items.items():
            own[key] = own[key]._replace(dtype=item.dtype)
        return _merge_stages(self._ranks.distinct(own))

    def describe_folder(self) -> ModelFolder:
        """On rank 0, how the model's library stores it. Call this before `select`, since a
        library's code expects the whole model."""
        specs = None if self._options.transform else self.specs()

        def describe() -> ModelFolder:
            if self._ranks.rank:
                return ModelFolder()
            return libraries.describe(self.scan.parts[0], specs, self._averaged)

        return self._ranks.together(describe, "arrange the export for the model's library")

    def select(self, wanted: set[str] | None) -> None:
        """Apply `tracked_only` and `transform`, and keep the `wanted` keys, or with None all."""
        if self._options.tracked_only:
            self._items = {k: item for k, item in self._items.items() if self._is_average(k, item)}
        if transform := self._options.transform:
            self._ranks.together(lambda: self._transform(transform), "run transform()")
        if wanted:
            self._items = {key: item for key, item in self._items.items() if key in wanted}

    def _is_average(self, key: str, item: _StateValue) -> bool:
        return item.entry.name in self._averaged if item.entry else not is_extra_state(key)

    def _checked(self) -> dict[str, Tensor]:
        """Each item's tensor, if all are fit to ship."""
        items = {key: item for key, item in self._items.items() if item.dtype}
        found = {key: self._plain(key, item) for key, item in items.items()}
        shards = [(dtensor.local(found[key]), cast(torch.dtype, items[key].dtype)) for key in items]
        finite = finiteness.finite_on_device(shards)
        for (key, item), (shard, dtype), is_finite in zip(
            items.items(), shards, finite, strict=True
        ):
            if not is_finite:
                is_buffer = item.entry is None or item.entry.is_buffer
                check_values(key, shard, dtype, self._is_average(key, item), is_buffer)
        return found

    def _plain(self, key: str, item: _StateValue) -> Tensor:
        assert item.dtype and isinstance(item.value, Tensor)
        layouts.require_known_sharding(key, item.value)
        tensor = mesh_collectives.reduced(item.value)
        if item.entry:
            require_values(item.entry)
        if dtensor.is_quantized(tensor):
            raise EMAError(
                f"{key} is a {type(dtensor.local(tensor)).__name__}, whose values an export "
                "cannot hold. Pass tracked_only=True, and load the result over the quantized "
                "model with strict=False."
            )
        return tensor

    def _transform(self, transform: Transform) -> None:
        """It gets copies, so that nothing it does in place can reach the model or the average."""
        copies: dict[int, Tensor] = {}  # by the identity of the original, which keeps the ties
        state, entries, checked = {}, {}, self._checked()
        for key, item in self._items.items():
            if item.dtype and id(item.value) not in copies:
                copies[id(item.value)] = dtensor.clone(checked[key], item.dtype)
            state[key] = cast(Tensor, copies.get(id(item.value), item.value))
            entries[id(state[key])] = item.entry
        with torch.no_grad():
            result = transform(dict(state))
        if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
            raise ValueError(
                f"transform must return a dict from name to tensor, not a {type(result).__name__}."
            )
        # A tensor that was kept in float32 stays so under a new name.
        float32 = self._kept_in_float32(state)
        kept = {id(state[key]) for key in float32}
        self._items = {}
        for key, spec in specs_of(result).items():
            if layouts.is_held(value := result[key]):
                dtype = spec.cast(self._dtype, key in float32 or id(value) in kept).dtype
                self._items[key] = _StateValue(value, dtype, entries.get(id(value)))

    def share_out(self) -> Shards:
        """Check the values, and settle which rank sends each chunk."""
        specs = self.specs()
        # Numbers stand for the keys on the way to rank 0 and back, which is much less to send.
        keys = list(specs)
        numbers = {key: number for number, key in enumerate(keys)}
        chunks: dict[str, dict[Chunk, Tensor]] = {}
        whole: dict[str, dict[Chunk, Tensor]] = {}

        def claim() -> dict[int, Claims]:
            held = {}
            for key, tensor in self._checked().items():
                chunks[key], entry = dict(chunking.chunks(key, tensor)), self._items[key].entry
                is_parameter = bool(entry and not entry.is_buffer)
                if not layouts.replica(tensor)[0]:
                    held[numbers[key]] = Held(tensor, chunks[key], compare=is_parameter)
                if is_parameter and not dtensor.is_sharded(tensor):
                    whole[key] = chunks[key]
            return replicas.claims(self._ranks, held)

        def by_key(granted: dict[int, list[Chunk | None]]) -> dict[str, list[Chunk]]:
            return {keys[number]: list(filter(None, own)) for number, own in granted.items()}

        assignment = replicas.assign(self._ranks, self._ranks.together(claim, self._doing))
        differing = {keys[number]: rank for number, rank in assignment.differing.items()}
        replicas.refuse_differing(differing)
        own = {}
        for key, granted in by_key(assignment.own).items():
            own[key] = {chunk: chunks[key][chunk] for chunk in granted}
        by_rank = [by_key(granted) for granted in assignment.by_rank]
        has_others = any(spec.dtype is None for spec in specs.values())
        return Shards(specs, own, by_rank, self._others() if has_others else {}, whole)

    def _others(self) -> dict[str, object]:
        own = {key: item.value for key, item in self._items.items() if not item.dtype}
        others: dict[str, object] = {}
        copies = self._ranks.gather(self._ranks.together(lambda: deepcopy(own), self._doing))
        for found in reversed(copies):  # so that the lowest rank's value stays
            others |= found
        return others
