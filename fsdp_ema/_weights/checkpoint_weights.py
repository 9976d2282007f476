"""Turning a stored model or average into the weights of an export, with no model code.

The weights are lazy: a tensor is read only when the export writes it. The *source* of a state
dict's key is the name of the model's tensor behind that key. The two differ for a tied tensor, and
where a state-dict hook renames keys. For the other words, see [Note: finding the average].
"""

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
from .._export.source import LazyValue, LazyValues, Spec
from ..errors import Damaged, EMAError
from . import model_of_average, without_a_model
from .checkpoint_keys import child_key, model_keys, names_at, our_average_keys, start_of_children
from .stored import Stored, ValuesReader


class StoredAverage(NamedTuple):
    """The place and the description of one stored average, ours or foreign."""

    key: str
    flat_keys: dict[str, str]  # by the model's name for each tensor
    tensor_infos: dict[str, TensorInfo]  # by name; a tied tensor is here under each of its names
    meta: Meta | None  # None for a foreign average
    model_key: str | None = None  # the key of its live model, if the search has already found that


class AveragedModel(NamedTuple):
    """A model's weights, with the average in place of each tracked tensor."""

    values: LazyValues
    model_key: str | None  # the stored model that gave the keys and the untracked values, if any


def _read_meta(stored: Stored, key: str) -> Meta:
    return Meta.from_json(stored.value(child_key(key, "meta")))


def read_counter(stored: Stored, key: str, name: str) -> int:
    """Return the counter `name`, "step" or "num_updates", of our average at `key`."""
    return int(stored.value(child_key(key, name)))


def stored_average(stored: Stored, key: str) -> StoredAverage:
    """Return the average at `key`, or else the one that `Search.choose` picks under `key`.

    If the search knows no average there, the tensors at `key` are taken as the average.
    """
    if key in our_average_keys(stored):
        meta = _read_meta(stored, key)
        flat_keys = stored.under(child_key(key, "shadow"))
        # A plain dcp.save keeps the "meta" of only one pipeline stage. These defaults describe
        # the tensors of the other stages.
        defaults = {name: TensorInfo([name], dtype=None, buffer=False) for name in flat_keys}
        return StoredAverage(key, flat_keys, defaults | meta.by_name(), meta)
    copy, model_key = without_a_model.foreign_average_at(stored, key)
    # A foreign average does not say which tensors are buffers, so any of them may be one.
    described = {name: TensorInfo([name], dtype=None, buffer=True) for name in copy.flat_keys}
    return StoredAverage(copy.key, copy.flat_keys, described, None, model_key)


def stored_position(stored: Stored, key: str) -> Position | None:
    """Return where the average at `key` was in its schedule, or None for a foreign average."""
    if key not in our_average_keys(stored):
        return None
    meta = _read_meta(stored, key)
    return meta.position(read_counter(stored, key, "step"))


def stored_value(stored: Stored, key: str, tie: str) -> LazyValue:
    """Return the tensor, other value or container at `key` as a lazy value with this `tie`."""
    read = partial(stored.subtree, key)
    spec = stored.spec(key)
    if spec is None:
        return LazyValue(Spec(tie), read)
    return LazyValue(Spec(tie, spec.shape, spec.dtype), read)


def _all_tensors_below(stored: ValuesReader, key: str) -> dict[str, str]:
    """Return the flat key of each tensor at any depth under `key`, by the rest of that flat key.

    This takes nested dicts in a file, such as those of a GAN's two networks, for one model.
    """
    start = start_of_children(key)
    flat_keys = {}
    for flat_key in stored.keys:
        if not flat_key.startswith(start):
            continue
        if stored.spec(flat_key) or flat_key in stored.unreadable:
            flat_keys[flat_key.removeprefix(start)] = flat_key
    return flat_keys


def model_values(stored: Stored, key: str) -> LazyValues:
    """Return the values of the state dict at `key`, or raise if no model is stored there.

    Each value's source is the one that our manifest records, or else the value's own name.
    """
    sources = stored.models.sources.get(key, {})
    flat_keys = names_at(stored, key)
    if isinstance(stored, ValuesReader):
        if not any(stored.spec(flat_key) for flat_key in flat_keys.values()):
            flat_keys = _all_tensors_below(stored, key)
        for flat_key in flat_keys.values():
            stored.require_readable(flat_key)

    values = {}
    for name, flat_key in flat_keys.items():
        values[name] = stored_value(stored, flat_key, sources.get(name) or name)
    has_tensors = any(lazy.spec.dtype for lazy in values.values())
    if key in our_average_keys(stored) or not has_tensors:
        raise EMAError(
            f"{stored.path} has no model {key!r}. Its models: {listing(model_keys(stored), 20)}. "
            f"Its keys: {listing(stored.top_keys(), 20)}."
        )
    return values


def refuse_computed(sources: Mapping[str, str | None]) -> dict[str, str]:
    """Raise if a state-dict hook computes a key's value, and else return `sources` as it is.

    `sources` has the source of each key of a state dict, with None for a computed value.
    """
    computed = [key for key, source in sources.items() if source is None]
    if computed:
        raise EMAError(
            f"A state-dict hook of the model computes {listing(computed)}, which takes the "
            "model's code. Load the checkpoint and call export() on the average."
        )
    return cast(dict[str, str], sources)


def model_key_of(stored: Stored, found: StoredAverage, is_needed: bool) -> str | None:
    """Return the key of the live model that an average was made for, or None if none is stored.

    `is_needed` is passed to `model_of_average.find_model_key`, which explains it.
    """
    if found.model_key:
        return found.model_key
    shapes = {}
    for name, info in found.tensor_infos.items():
        if name not in found.flat_keys:
            continue
        spec = stored.spec(found.flat_keys[name])
        if spec is not None:
            shapes[tuple(info.names)] = spec.shape
    return model_of_average.find_model_key(stored, found.key, shapes, is_needed)


def averaged_model(
    stored: Stored, found: StoredAverage, model_key: str | None, tracked_only: bool
) -> AveragedModel:
    """Return the weights that `ema.export` would have written for a stored average.

    Args:
        model_key: The stored model that gives the keys and the untracked values. The average's own
            model is looked for if this is None, or is "model" and nothing is stored there.
        tracked_only: Leave out the untracked values, so that no stored model is needed.
    """
    meta = found.meta
    if meta:
        step = read_counter(stored, found.key, "step")
        num_updates = read_counter(stored, found.key, "num_updates")
        counters = meta.counters(step, num_updates)
        user_warnings.warn_if_mostly_the_start(counters, meta.follows_live, meta.settings)

    # Only an average of ours records that the model had untracked tensors.
    needs_a_model = meta is not None and not meta.whole_model and not tracked_only
    is_missing_default = model_key == "model" and not names_at(stored, "model")
    if model_key is None or is_missing_default:
        model_key = model_key_of(stored, found, needs_a_model)
    if model_key is not None and tracked_only and not names_at(stored, model_key):
        model_key = None  # nothing is stored there, and the tracked tensors can do without it

    if model_key is not None:
        return AveragedModel(_average_in_model(stored, found, model_key, tracked_only), model_key)
    if needs_a_model:
        raise EMAError(
            f"{stored.path} has no model of the average {found.key!r}, to hold what is not "
            "averaged. Pass --tracked-only for a part of the model, to be loaded over the rest."
        )
    return AveragedModel(_average_alone(stored, found), None)


def _averaged_value(stored: Stored, found: StoredAverage, name: str) -> LazyValue:
    """Return the average of one tensor, with the model's dtype for it if that was recorded."""
    info = found.tensor_infos[name]
    lazy = stored_value(stored, found.flat_keys[name], info.names[0])
    dtype = dtype_named(info.dtype) if info.dtype else lazy.spec.dtype
    spec = lazy.spec._replace(dtype=dtype)
    return LazyValue(spec, lazy.read, is_average=True, is_buffer=info.buffer)


def _average_alone(stored: Stored, found: StoredAverage) -> LazyValues:
    """Return only the averaged tensors, under the state dict's keys if our manifest has those."""
    sources = stored.models.sources.get(found.key)
    if not sources:
        sources = {name: name for name in found.tensor_infos}
    values = {}
    for name, source in refuse_computed(sources).items():
        if source in found.tensor_infos:
            values[name] = _averaged_value(stored, found, source)
    return values


def _name_in_average(found: StoredAverage, name: str, source: str) -> str | None:
    """Return the average's name for a value of a state dict, or None if it lacks the value."""
    if source in found.tensor_infos:
        return source
    if name in found.tensor_infos:
        return name
    return None


def _average_in_model(
    stored: Stored, found: StoredAverage, model_key: str, tracked_only: bool
) -> LazyValues:
    """Return the state dict at `model_key`, with the average in place of each tracked tensor.

    Raise unless every averaged tensor has a place of the same shape in that state dict.
    """
    refuse_computed(stored.models.sources.get(model_key, {}))
    # Until averaging begins, the average is the live model.
    follows_live = found.meta is not None and found.meta.follows_live
    values = {}
    placed = set()  # the sources of the averaged tensors that have found their place
    for name, live in model_values(stored, model_key).items():
        name_in_average = _name_in_average(found, name, live.spec.tie)
        if name_in_average and not is_extra_state(name):
            averaged = _averaged_value(stored, found, name_in_average)
            if averaged.spec.shape == live.spec.shape:
                placed.add(averaged.spec.tie)
            spec = averaged.spec._replace(dtype=live.spec.dtype)
            read = live.read if follows_live else averaged.read
            values[name] = averaged._replace(spec=spec, read=read)
        elif not tracked_only:
            values[name] = live

    unplaced = {info.names[0] for info in found.tensor_infos.values()} - placed
    if unplaced:
        raise EMAError(
            f"The average {found.key!r} has {listing(sorted(unplaced))}, which {model_key!r} lacks "
            "or has in another shape. If you gave --model-key, leave it out. If a state-dict hook "
            "makes those into other tensors, call export() in the run."
        )
    return values


def recorded_folder(stored: Stored, *keys: str | None) -> ModelFolder | None:
    """Return the folder that a model's library expects, if our manifest has recorded it.

    `keys` are those of models or averages. The first that has a record is used.
    """
    libraries = stored.models.libraries
    record = None
    for key in keys:
        if key in libraries:
            record = libraries[key]
            break
    if record is None:
        return None
    if "error" in record:
        raise EMAError(
            f"The run could not describe its model's folder: {record['error']} Export to a file, "
            "or pass --like."
        )
    try:
        return ModelFolder(**record)
    except TypeError as error:
        raise Damaged(f"The manifest of {stored.path} is damaged ({error}).") from error
