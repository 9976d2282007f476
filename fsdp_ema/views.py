"""A stored model or average, seen as the state dict that an export would have. No model code."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import state as stored
from .checkpoint import latest, manifest
from .checkpoint.reader import Reader
from .errors import EMAError, listing
from .internals import WRAPPER_NAMES
from .tracking import is_extra_state
from .weightfiles import Spec


class Lazy(NamedTuple):
    """A value that is read when it is needed. `spec` has the dtype that the model gave it."""

    spec: Spec
    read: Callable[[], Any]
    is_average: bool = False
    is_buffer: bool = False


View = dict[str, Lazy]


def open_checkpoint(path: Path) -> Reader:
    """`path` is one checkpoint, or a root whose latest is meant."""
    is_root = path.is_dir() and not (path / manifest.INDEX).exists()
    return Reader((latest(path) if is_root else None) or path)


def averages(reader: Reader) -> list[str]:
    """The keys of all the averages in a checkpoint."""
    return [
        prefix
        for prefix in reader.prefixes()
        if all(f"{prefix}.{name}" in reader for name in ("meta", "step", "num_updates"))
    ]


def tracked(reader: Reader, key: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """An average's 'meta', and the description of each of its tensors, by all their names."""
    if key not in averages(reader):
        raise EMAError(
            f"{reader.path} has no average {key!r}. Its averages: "
            f"{listing(averages(reader), 20)}. Its keys: {listing(reader.top_keys(), 20)}."
        )
    meta = stored.parse_meta(reader.value(f"{key}.meta"))
    described = {name: item for item in meta["tensors"] for name in item["names"]}
    # Plain dcp.save keeps the 'meta' of one pipeline stage only.
    alone = {name: {"names": [name], "buffer": False} for name in reader.under(f"{key}.shadow")}
    return meta, alone | described


def stored_value(reader: Reader, key: str, source: str) -> Lazy:
    spec = reader.spec(key) if key in reader else None
    return Lazy(Spec(source, *(spec or ())), partial(reader.subtree, key))


def model(reader: Reader, key: str) -> View:
    """The weights at `key`. The `source` of each is its name in the model, where that is known."""
    sources = reader.record.get("sources", {}).get(key, {})
    nested_averages = averages(reader)
    view = {}
    for slot, inner in reader.children(key).items():
        name = ".".join(word for word in str(slot).split(".") if word not in WRAPPER_NAMES)
        if inner not in nested_averages:
            view[name] = stored_value(reader, inner, sources.get(name) or name)
    if not any(lazy.spec.dtype for lazy in view.values()):
        raise EMAError(
            f"{reader.path} has no model {key!r}. Its keys: {listing(reader.top_keys(), 20)}."
        )
    return view


def refuse_computed(sources: dict[str, str | None]) -> None:
    if computed := [key for key, source in sources.items() if source is None]:
        raise EMAError(
            f"A state-dict hook of the model computes {listing(computed)}, which takes the "
            "model's code. Load the checkpoint and call export() on the average."
        )


def averaged_model(reader: Reader, key: str, model_key: str, tracked_only: bool) -> View:
    """What `export` gave for the average at `key` when the checkpoint was saved."""
    meta, described = tracked(reader, key)

    def average(name: str) -> Lazy:
        item = described[name]
        lazy = stored_value(reader, f"{key}.shadow.{name}", item["names"][0])
        dtype = getattr(torch, item["dtype"]) if "dtype" in item else lazy.spec.dtype
        return Lazy(lazy.spec._replace(dtype=dtype), lazy.read, True, item["buffer"])

    if not reader.children(model_key):
        alone = model_key == "model" and meta["whole_model"] and not reader.record.get("sources")
        if tracked_only or alone:
            return {name: average(name) for name in described}
        raise EMAError(
            f"{reader.path} has no model {model_key!r}, which holds what is not averaged. Its "
            f"keys: {listing(reader.top_keys(), 20)}. Pass --model-key, or --tracked-only."
        )
    refuse_computed(reader.record.get("sources", {}).get(model_key, {}))
    view, used = {}, set()
    for name, live in model(reader, model_key).items():
        if live.spec.source in described and not is_extra_state(name):
            lazy = average(live.spec.source)
            if lazy.spec.shape == live.spec.shape:
                used.add(lazy.spec.source)
            view[name] = lazy._replace(
                spec=lazy.spec._replace(dtype=live.spec.dtype),
                read=live.read if meta["follows_live"] else lazy.read,
            )
        elif not tracked_only:
            view[name] = live
    if unused := {item["names"][0] for item in described.values()} - used:
        raise EMAError(
            f"The average {key!r} has {listing(sorted(unused))}, which {model_key!r} lacks or has "
            f"in another shape. Give its own model as --model-key: {listing(reader.top_keys())}."
        )
    return view
