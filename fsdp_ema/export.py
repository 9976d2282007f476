"""Gathering an averaged model to rank 0, one tensor at a time, and writing it from there."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import arguments, collective, hub, replicas, sharding, weightfiles
from .errors import EMAError
from .tracking import Entry, Scan, is_extra_state, require_values
from .weightfiles import FolderFormat, Output, Spec


class _Held(NamedTuple):
    """One value of the averaged model's state dict."""

    value: Any
    dtype: torch.dtype | None  # that of the live model
    origin: Entry | None


def export(
    scan: Scan,
    values: Mapping[str, Tensor],
    tracked: Sequence[Entry],
    path: arguments.StrPath,
    dtype: torch.dtype | None,
    max_shard_size: int | str,
    tracked_only: bool,
) -> Path:
    """Collective. Write the model of `scan` as it would be if it held `values`."""
    path, dtype, limit, tracked_only = collective.together(
        lambda: (
            arguments.path("path", path),
            arguments.float_dtype(dtype),
            arguments.byte_size("max_shard_size", max_shard_size),
            arguments.choice("tracked_only", tracked_only, False, True),
        ),
        "read the arguments",
    )
    collective.require_same(path=path, dtype=dtype, max_shard_size=limit, tracked_only=tracked_only)
    doing = f"export to {path}"
    averaged = {entry.name for entry in tracked}
    held = collective.together(lambda: _averaged_state(scan, values), doing)
    state, format = {key: item.value for key, item in held.items()}, FolderFormat()
    by_identity = {id(item.value): item for item in held.values()}
    if weightfiles.is_folder(path):
        with scan.substituted(values):
            state, format = hub.arrange(scan.parts[0], state, tracked, dtype)
    held = {
        key: by_identity.get(id(value)) or _Held(value, getattr(value, "dtype", None), None)
        for key, value in state.items()
        if sharding.is_held(value)
    }
    if tracked_only:
        held = {
            key: item
            for key, item in held.items()
            if (item.origin.name in averaged if item.origin else not is_extra_state(key))
        }
    specs = collective.together(lambda: _checked_specs(held, averaged, dtype), doing)
    replicas.require_equal(
        {key: item.value for key, item in held.items() if item.origin and not item.origin.is_buffer}
    )
    specs, owners = _merge(collective.distinct(specs))
    output = Output(path, specs, limit, format)
    try:
        collective.on_rank_zero(output.begin, doing)
        for name, keys in output.files.items():
            whole = {}
            for source in dict.fromkeys(specs[key].source for key in keys):
                whole[source] = _collect(held.get(source), specs[source], owners[source])
            collective.on_rank_zero(partial(output.write, name, whole), doing)
        collective.on_rank_zero(output.commit, doing)
    except EMAError:  # raised on every rank, and none goes on until rank 0 has cleared up
        collective.on_rank_zero(output.discard, doing)
        raise
    finally:
        output.discard()
    return path


def _averaged_state(scan: Scan, values: Mapping[str, Tensor]) -> dict[str, _Held]:
    dtypes = {k: v.dtype for k, v in scan.state_dict().items() if isinstance(v, Tensor)}
    with scan.substituted(values):
        state = scan.state_dict()
        origins = scan.origins(state)
    return {key: _Held(value, dtypes.get(key), origins[key]) for key, value in state.items()}


def _checked_specs(
    held: Mapping[str, _Held], averaged: set[str], asked: torch.dtype | None
) -> dict[str, Spec]:
    specs = {}
    sources: dict[int, str] = {}
    for key, (value, own_dtype, origin) in held.items():
        if own_dtype is None:
            specs[key] = Spec(key)
            continue
        dtype = weightfiles.output_dtype(own_dtype, asked)
        specs[key] = Spec(sources.setdefault(id(value), key), tuple(value.shape), dtype)
        if specs[key].source != key:
            continue
        if origin:
            require_values(origin)
        is_average = origin is None or origin.name in averaged
        is_buffer = origin is None or origin.is_buffer
        weightfiles.check_values(key, sharding.local(value), dtype, is_average, is_buffer)
    return specs


def _merge(
    by_rank: Sequence[tuple[int, dict[str, Spec]]],
) -> tuple[dict[str, Spec], dict[str, int]]:
    """The keys of all pipeline stages, and the lowest rank that has each."""
    specs: dict[str, Spec] = {}
    owners: dict[str, int] = {}
    for rank, found in by_rank:
        for key, spec in found.items():
            owners.setdefault(key, rank)
            if specs.setdefault(key, spec)[1:] != spec[1:]:
                raise EMAError(
                    f"{key} is {specs[key][1:]} on rank {owners[key]} but {spec[1:]} on rank "
                    f"{rank}. A name must mean one tensor: keep the whole model's names in each "
                    "pipeline stage, and make a sharded tensor a DTensor."
                )
    return specs, owners


def _collect(item: _Held | None, spec: Spec, owner: int) -> Any:
    """Collective. The whole value on rank 0, in host memory of its own; None on other ranks."""
    rank = collective.rank()
    if spec.dtype is None:
        values = collective.exchange(lambda: item and rank == owner and item.value, "send state")
        return values[owner]
    if rank == 0 and owner != 0:
        return collective.receive(owner, spec.shape, spec.dtype).cpu()
    whole = torch.empty(spec.shape, dtype=spec.dtype, device="cpu") if rank == owner else None
    if item and (rank == owner or sharding.is_sharded(item.value)):
        sharding.gather_into(whole, item.value, spec.dtype)
    if rank == 0:
        return whole
    if whole is not None:
        collective.send_to_rank_zero(whole)
    return None
