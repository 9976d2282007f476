"""A stored model or average as a source of weights for an export, with no model code."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, cast

from .._base.dtypes import dtype_named
from .._base.messages import listing
from .._core.average import user_warnings
from .._core.average.step_rule import Position
from .._core.average.stored_form import Meta, TensorInfo
from .._core.model.scan import is_extra_state
from .._export.huggingface.folder import ModelFolder
from .._export.source import LazyValue, Spec, Values
from ..errors import Damaged, EMAError
from . import model_of_average, without_a_model
from .checkpoint_keys import averages, inside, models, names_at
from .stored import Stored, ValuesReader


class StoredAverage(NamedTuple):
    """A stored average. Another trainer's has no `meta`."""

    key: str
    keys: dict[str, str]  # the flat key of each name
    described: dict[str, TensorInfo]  # by all names
    meta: Meta | None
    model_key: str | None = None  # where the search has already found its model


def _meta(reader: Stored, key: str) -> Meta:
    return Meta.from_json(reader.value(inside(key, "meta")))


def average(reader: Stored, key: str) -> StoredAverage:
    """Return the average at `key`, or the only one under it. Else it takes the tensors there."""
    if key in averages(reader):
        meta, keys = _meta(reader, key), reader.under(inside(key, "shadow"))
        # Plain dcp.save keeps the 'meta' of one pipeline stage only.
        described = {name: TensorInfo([name], dtype=None, buffer=False) for name in keys}
        return StoredAverage(key, keys, described | meta.by_name(), meta)
    copy, model_key = without_a_model.foreign_average_at(reader, key)
    described = {name: TensorInfo([name], dtype=None, buffer=True) for name in copy.keys}
    return StoredAverage(copy.key, copy.keys, described, None, model_key)


def stored_position(reader: Stored, key: str) -> Position | None:
    """Return where the average at `key` was in its schedule. None if another trainer stored it."""
    if key not in averages(reader):
        return None
    return _meta(reader, key).position(int(reader.value(inside(key, "step"))))


def stored_value(reader: Stored, key: str, source: str) -> LazyValue:
    return LazyValue(Spec(source, *(reader.spec(key) or ())), partial(reader.subtree, key))


def _all_tensors_below(reader: ValuesReader, key: str) -> dict[str, str]:
    """Take nested dicts in a file, such as those of a GAN's two networks, for one model."""
    start = inside(key, "")
    below = [flat for flat in reader.keys if flat.startswith(start)]
    return {f.removeprefix(start): f for f in below if reader.spec(f) or f in reader.unreadable}


def model(reader: Stored, key: str) -> Values:
    """The weights at `key`. The `source` of each is its name in the model, where that is known."""
    sources = reader.models.sources.get(key, {})
    values, names = {}, names_at(reader, key)
    if isinstance(reader, ValuesReader) and not any(map(reader.spec, names.values())):
        names = _all_tensors_below(reader, key)
    for name, flat in names.items():
        if isinstance(reader, ValuesReader):
            reader.require_readable(flat)
        values[name] = stored_value(reader, flat, sources.get(name) or name)
    if key in averages(reader) or not any(lazy.spec.dtype for lazy in values.values()):
        raise EMAError(
            f"{reader.path} has no model {key!r}. Its models: {listing(models(reader), 20)}. "
            f"Its keys: {listing(reader.top_keys(), 20)}."
        )
    return values


def refuse_computed(sources: Mapping[str, str | None]) -> dict[str, str]:
    """Returns `sources`, in which each key is then known to have a tensor behind it."""
    if computed := [key for key, source in sources.items() if source is None]:
        raise EMAError(
            f"A state-dict hook of the model computes {listing(computed)}, which takes the "
            "model's code. Load the checkpoint and call export() on the average."
        )
    return cast(dict[str, str], sources)


def own_model_key(reader: Stored, found: StoredAverage, is_needed: bool) -> str | None:
    """Return the key of the model that has what an average lacks, if the checkpoint has it."""
    if found.model_key:
        return found.model_key
    shapes = {
        tuple(info.names): spec.shape
        for name, info in found.described.items()
        if name in found.keys and (spec := reader.spec(found.keys[name]))
    }
    return model_of_average.model_key_of(reader, found.key, shapes, is_needed)


def _no_model_error(reader: Stored, key: str) -> EMAError:
    return EMAError(
        f"{reader.path} has no model of the average {key!r}, to hold what is not averaged. Pass "
        "--tracked-only for a part of the model, to be loaded over the rest."
    )


def averaged_model(
    reader: Stored, found: StoredAverage, model_key: str | None, tracked_only: bool
) -> tuple[Values, str | None]:
    """What `export` gave for an average, and the key of the model that had the rest."""
    key, keys, described, meta, _ = found
    if meta:
        step, updates = (int(reader.value(inside(key, n))) for n in ("step", "num_updates"))
        counters = meta.counters(step, updates)
        user_warnings.warn_if_mostly_the_start(counters, meta.follows_live, meta.settings)

    def averaged(name: str) -> LazyValue:
        item = described[name]
        lazy = stored_value(reader, keys[name], item.names[0])
        dtype = dtype_named(item.dtype) if item.dtype else lazy.spec.dtype
        spec = lazy.spec._replace(dtype=dtype)
        return LazyValue(spec, lazy.read, is_average=True, is_buffer=item.buffer)

    needs_a_model = meta is not None and not meta.whole_model and not tracked_only
    if model_key is None or (model_key == "model" and not names_at(reader, model_key)):
        model_key = own_model_key(reader, found, needs_a_model)
    sources = reader.models.sources
    if model_key is None or (tracked_only and not names_at(reader, model_key)):
        if needs_a_model:
            raise _no_model_error(reader, key)
        own = refuse_computed(sources.get(key) or {name: name for name in described})
        return {name: averaged(source) for name, source in own.items() if source in described}, None
    refuse_computed(sources.get(model_key, {}))
    values, used = {}, set()
    for name, live in model(reader, model_key).items():
        known = next((each for each in (live.spec.source, name) if each in described), None)
        if known and not is_extra_state(name):
            lazy = averaged(known)
            if lazy.spec.shape == live.spec.shape:
                used.add(lazy.spec.source)
            read = live.read if meta and meta.follows_live else lazy.read
            values[name] = lazy._replace(spec=lazy.spec._replace(dtype=live.spec.dtype), read=read)
        elif not tracked_only:
            values[name] = live
    if unused := {item.names[0] for item in described.values()} - used:
        raise EMAError(
            f"The average {key!r} has {listing(sorted(unused))}, which {model_key!r} lacks or has "
            "in another shape. If you gave --model-key, leave it out. If a state-dict hook makes "
            "those into other tensors, call export() in the run."
        )
    return values, model_key


def recorded_folder(reader: Stored, *keys: str | None) -> ModelFolder | None:
    """How the library of the first of these models or averages wants a folder, if it is known."""
    libraries = reader.models.libraries
    if (found := next((libraries[key] for key in keys if key in libraries), None)) is None:
        return None
    if "error" in found:
        raise EMAError(
            f"The run could not describe its model's folder: {found['error']} Export to a file, "
            "or pass --like."
        )
    try:
        return ModelFolder(**found)
    except TypeError as error:
        raise Damaged(f"The manifest of {reader.path} is damaged ({error}).") from error
