"""Exporting the average of a running job: what each rank holds, and the call that writes it."""

import time
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._average import across_ranks
from .._average.engine import Engine
from .._base import arguments, replicas, report, sharding, tensors
from .._base.collective import Ranks
from .._base.sharding import Block
from .._model.scan import Entry, Scan, is_extra_state, require_values
from ..errors import EMAError
from . import libraries
from .folder import Folder
from .gather import GatheredWeights
from .output import Output
from .placing import is_folder
from .weights import Spec, check_values

Transform = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


class _Held(NamedTuple):
    """One value of the averaged model's state dict."""

    value: Any
    dtype: torch.dtype | None  # the one to write
    origin: Entry | None  # None if a hook or the transform computed it


def specs_of(state: Mapping[str, Any]) -> dict[str, Spec]:
    first: dict[int, str] = {}
    return {
        key: Spec(first.setdefault(id(value), key), tuple(value.shape), value.dtype)
        if isinstance(value, Tensor)
        else Spec(key)
        for key, value in state.items()
    }


def merge_stages(found: list[tuple[list[int], dict[str, Spec]]]) -> dict[str, Spec]:
    """The keys of all pipeline stages."""
    specs: dict[str, Spec] = {}
    for (rank, *_), own in found:
        for key, spec in own.items():
            if specs.setdefault(key, spec)[1:] != spec[1:]:
                raise EMAError(
                    f"{key} is {spec[1:]} on rank {rank} but {specs[key][1:]} on a lower one. A "
                    "name must mean one tensor: keep the whole model's names in each pipeline "
                    "stage, and make a sharded tensor a DTensor."
                )
    return specs


class Export:
    """Making one is collective, and checks all that can be checked before a file is touched."""

    def __init__(
        self,
        ranks: Ranks,
        engine: Engine,
        path: arguments.StrPath,
        dtype: torch.dtype | None,
        max_shard_size: int | str,
        tracked_only: bool,
        transform: Transform | None,
    ) -> None:
        self._began, self._step = time.perf_counter(), engine.rule.step

        def read() -> dict[str, Any]:
            if transform is not None and not callable(transform):
                raise ValueError(f"transform must be a function or None, not {transform!r}.")
            return {
                "path": arguments.path("path", path),
                "dtype": arguments.float_dtype(dtype),
                "max_shard_size": arguments.byte_size("max_shard_size", max_shard_size),
                "tracked_only": arguments.choice("tracked_only", tracked_only, False, True),
                "transform": "given" if transform else None,
            }

        self.path, self._dtype, self._limit, *_ = ranks.agree_on(read)
        self._where, self._doing = self.path.absolute(), f"export to {self.path}"
        scan = across_ranks.scan_together(ranks, engine, "export the average")
        engine.warn_if_not_begun()
        self._averaged = engine.shadow.tensors.keys()
        held = ranks.together(lambda: self._state(scan, engine.model_values(scan)), self._doing)
        self._folder = Folder()
        if is_folder(self.path):
            # Before anything is left out: a library's code expects the whole model.
            everything = None if transform else merge_stages(ranks.distinct(self._specs(held)))
            self._folder = ranks.together(
                lambda: (
                    Folder()
                    if ranks.rank
                    else libraries.describe(scan.parts[0], everything, self._averaged)
                ),
                "arrange the export for the model's library",
            )
        if tracked_only:
            held = {key: item for key, item in held.items() if self._is_average(key, item)}
        if transform:
            held = ranks.together(lambda: self._transformed(held, transform), "run transform()")
        if wanted := ranks.broadcast(self._folder.sources()):
            held = {key: item for key, item in held.items() if key in wanted}
        self._claim(ranks, held)

    def _is_average(self, key: str, item: _Held) -> bool:
        return item.origin.name in self._averaged if item.origin else not is_extra_state(key)

    def _state(self, scan: Scan, values: Mapping[str, Tensor]) -> dict[str, _Held]:
        with scan.substituted(values):
            state = scan.state_dict()
            origins = scan.origins(state)
        # What a hook computes has the shadow's dtype, so the live model has to tell its own.
        live = scan.state_dict() if None in origins.values() else {}
        held = {}
        for key, value in state.items():
            origin = origins[key]
            own = getattr(origin.tensor if origin else live.get(key, value), "dtype", None)
            spec = Spec(key, (), own if isinstance(value, Tensor) else None).cast(self._dtype)
            if sharding.is_held(value):
                held[key] = _Held(value, spec.dtype, origin)
        return held

    @staticmethod
    def _specs(held: Mapping[str, _Held]) -> dict[str, Spec]:
        specs = specs_of({key: item.value for key, item in held.items()})
        return {key: spec._replace(dtype=held[key].dtype) for key, spec in specs.items()}

    def _check(self, key: str, item: _Held) -> None:
        assert item.dtype
        if item.origin:
            require_values(item.origin)
        if sharding.is_encoded(item.value):
            raise EMAError(
                f"{key} is a {type(sharding.local(item.value)).__name__}, whose values an export "
                "cannot hold. Pass tracked_only=True, and load the result over the quantized "
                "model with strict=False."
            )
        is_buffer = item.origin is None or item.origin.is_buffer
        is_average = self._is_average(key, item)
        check_values(key, sharding.local(item.value), item.dtype, is_average, is_buffer)

    def _transformed(self, held: Mapping[str, _Held], transform: Transform) -> dict[str, _Held]:
        """It gets copies, so that nothing it does in place can reach the model or the average."""
        copies: dict[int, Any] = {}
        for key, item in held.items():
            if item.dtype and id(item.value) not in copies:
                self._check(key, item)
                copies[id(item.value)] = sharding.clone(item.value, item.dtype)
        state = {key: copies.get(id(item.value), item.value) for key, item in held.items()}
        origins = {id(state[key]): item.origin for key, item in held.items()}
        with torch.no_grad():
            result = transform(dict(state))
        if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
            raise ValueError(
                f"transform must return a dict from name to tensor, not a {type(result).__name__}."
            )
        specs = specs_of(result)
        return {
            key: _Held(value, specs[key].cast(self._dtype).dtype, origins.get(id(value)))
            for key, value in result.items()
            if sharding.is_held(value)
        }

    def _claim(self, ranks: Ranks, held: Mapping[str, _Held]) -> None:
        """Collective. Settle which rank sends each block."""
        self._all_specs = merge_stages(ranks.distinct(self._specs(held)))
        keys = list(self._all_specs)
        numbers = {key: number for number, key in enumerate(keys)}
        blocks: dict[str, dict[Block, Tensor]] = {}

        def claim() -> dict[int, replicas.Claims]:
            claims = {}
            for key, item in held.items():
                if item.dtype:
                    item = item._replace(value=sharding.reduced(item.value))
                    self._check(key, item)
                    blocks[key] = dict(sharding.blocks(key, item.value))
                    compare = bool(item.origin and not item.origin.is_buffer)
                    claims[numbers[key]] = replicas.claims(
                        ranks, item.value, blocks[key].items(), compare
                    )
            return claims

        every, own, differing = replicas.assign(ranks, ranks.together(claim, self._doing))
        replicas.refuse_differing({keys[number]: rank for number, rank in differing.items()})
        self._held = [{keys[n]: [Block(*b) for b in some] for n, some in e.items()} for e in every]
        self._own = {
            keys[n]: {Block(*b): blocks[keys[n]][b] for b in some} for n, some in own.items()
        }
        others = {key: item.value for key, item in held.items() if not item.dtype}
        self._others: dict[str, Any] = {}
        if any(spec.dtype is None for spec in self._all_specs.values()):
            for found in reversed(
                ranks.gather(ranks.together(lambda: deepcopy(others), self._doing))
            ):
                self._others |= found

    def copy_to_host(self) -> None:
        """Afterwards, training may go on."""
        for key, blocks in self._own.items():
            for block, values in blocks.items():
                blocks[block] = tensors.host_copy(values, self._all_specs[key].dtype)

    def write(self, ranks: Ranks) -> None:
        """Collective."""
        weights = GatheredWeights(ranks, self._all_specs, self._own, self._held, self._others)
        self._own, outputs = {}, list[Output]()

        def begin() -> list[str]:
            outputs.append(
                Output(self._where, weights.specs, self._limit, self._folder, self._dtype)
            )
            outputs[0].begin()
            return outputs[0].reads

        def stream() -> None:
            try:
                outputs[0].write(weights)
            finally:
                weights.stop()

        def discard() -> None:
            while outputs:
                outputs.pop().discard()

        def commit() -> None:
            outputs[0].commit()
            size = outputs[0].nbytes
            discard()
            report.done("Exported", self.path, self._step, size, self._began)

        try:
            reads = ranks.on_rank_zero(begin, self._doing)
            ranks.together(lambda: weights.prepare(reads), self._doing)
            ranks.together(weights.serve if ranks.rank else stream, self._doing)
            ranks.on_rank_zero(commit, self._doing)
        except EMAError as error:
            ranks.clear_up(error, discard)
            raise
        finally:
            discard()
            weights.release()
