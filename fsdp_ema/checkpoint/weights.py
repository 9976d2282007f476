"""A stored model or average as a source of weights, with no model code.

A *key* says where weights are in any DCP checkpoint: a dotted prefix, "." for the top level, or a
pattern such as `ema.state.*.value`, whose star stands for the names of the model.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._average import engine, other_libraries
from .._average.stored_form import Meta, TensorInfo
from .._base import storage
from .._base.arguments import dtype_named
from .._base.internals import without_wrappers
from .._base.storage.interface import Location
from .._export.libraries import Folder
from .._export.weights import Lazy, Spec, Values
from .._model.scan import is_extra_state
from ..errors import Damaged, EMAError, listing, warn
from . import manifest, tree
from .dcp_files import Trust
from .reader import Reader

TOP = "."
# Where the loop of the manual, and our Lightning callback, put an average and the live weights.
_USUAL_AVERAGES = ("ema", "fsdp_ema", "state_dict.fsdp_ema")
_USUAL_MODELS = ("model", "current_model_state", "state_dict.current_model_state")
# In a Lightning checkpoint, it says that "state_dict" is the average.
MODEL_IS_AVERAGE = "fsdp_ema_is_state_dict"


class Average(NamedTuple):
    """A stored average. Another trainer's has no `meta`."""

    keys: dict[str, str]  # the flat key of each name
    described: dict[str, TensorInfo]  # by all names
    meta: Meta | None


class StandIns:
    """A DCP folder as the nested state that was saved, with tensors that have no values yet."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._keys = reader, dict[int, str]()
        outlines = {key: reader.guessed_outline(key) for key in reader.top_keys()}
        self.state = {key: tree.build(each, self._stand_in) for key, each in outlines.items()}
        ours = averages(reader)
        self.step = int(reader.value(f"{ours[0]}.step")) if len(ours) == 1 else None

    @classmethod
    def of(cls, path: Location) -> "StandIns | None":
        is_checkpoint = manifest.is_checkpoint(storage.children(path))
        return cls(Reader(path, Trust.STRANGER)) if is_checkpoint else None

    def _stand_in(self, key: str) -> Tensor | None:
        if not (spec := self._reader.spec(key)):
            return None
        stand_in = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        self._keys[id(stand_in)] = key
        return stand_in

    def read(self, stand_in: Tensor, like: Tensor) -> Tensor:
        return self._reader.value(self._keys[id(stand_in)], like)


def averages(reader: Reader) -> list[str]:
    """The keys of all our averages in a checkpoint."""
    return [
        prefix
        for prefix in reader.prefixes()
        if all(f"{prefix}.{name}" in reader for name in ("meta", "step", "num_updates"))
    ]


def default_average(reader: Reader) -> str:
    ours = averages(reader)
    if usual := [key for key in _USUAL_AVERAGES if key in ours]:
        return usual[0]
    if reader.has(MODEL_IS_AVERAGE) or other_libraries.model_is_the_average(reader.top_keys()):
        return "state_dict"
    ours = ours or list(foreign_averages(reader))
    return ours[0] if len(ours) == 1 and not reader.has("ema") else "ema"


def names_at(reader: Reader, key: str) -> dict[str, str]:
    """The values of the state dict at `key`: the flat key or prefix of each name."""
    before, star, after = key.partition("*")
    if not star:
        before = "" if key == TOP else f"{key}."
    # At the top level or under a pattern, a value that is no tensor may be anything of a trainer's.
    takes_any_value = bool(before) and not star
    found = {}
    for flat, path in reader.keys.items():
        if not (flat.startswith(before) and flat.endswith(after)):
            continue
        name = flat[len(before) : len(flat) - len(after)]
        lies_further_down = not star and len(str(path[-1])) < len(name)
        if not lies_further_down:
            if reader.spec(flat) or is_extra_state(name) or takes_any_value:
                found[without_wrappers(name)] = flat
            continue
        # The only container inside a state dict is a module's extra state.
        for depth, part in enumerate(path, 1):
            if is_extra_state(str(part)):
                name = tree.flat(path[:depth])[len(before) :]
                if len(str(part)) >= len(name):
                    found[without_wrappers(name)] = before + name
                break
    return found


def models(reader: Reader) -> list[str]:
    """The keys of all that looks like a model's state dict, but for our averages."""
    ours = tuple(f"{key}." for key in averages(reader))
    found: dict[str, None] = {}  # as an ordered set
    for flat, path in reader.keys.items():
        spec = reader.spec(flat)
        looks_like_weight = spec and spec.shape and spec.dtype.is_floating_point
        if not looks_like_weight or flat.startswith(ours) or not isinstance(path[-1], str):
            continue
        container = tree.flat(path[:-1])
        if not other_libraries.is_optimizer_state(flat) and not is_extra_state(container):
            found[container or TOP] = None
    recorded = [key for key in reader.models.sources if key in found]
    # Where each name has a container of its own, as in an optimizer's state, none is a model.
    guessed = [key for key in found if ".state." not in f".{key}"]
    return list(dict.fromkeys(recorded + guessed))


def live_models(reader: Reader) -> list[str]:
    """The usual ones come first."""
    found = [key for key in models(reader) if not other_libraries.is_marked(key)]
    return sorted(found, key=lambda key: key not in _USUAL_MODELS)


def foreign_averages(reader: Reader) -> dict[str, str]:
    """Other trainers' averages: the key of each, with that of the model whose names it has."""
    ours, found = tuple(f"{key}." for key in averages(reader)), {}
    tensors = [key for key in reader.keys if reader.spec(key) and not key.startswith(ours)]
    is_marked = other_libraries.marks_among(tensors)
    marked = (
        set() if other_libraries.may_be_exchanged(reader.keys) else set(filter(is_marked, tensors))
    )
    for model_key in live_models(reader):
        names = names_at(reader, model_key)
        plain = [name for name, flat in names.items() if flat not in marked and reader.spec(flat)]
        # Frozen tensors have no average, so some of the names are enough.
        sample = [plain[0], plain[len(plain) // 2], plain[-1], *plain[1:8]] if plain else []
        for name in sample:
            for pattern in other_libraries.copies(marked, [[name]]):
                key = str(pattern) if pattern.after else pattern.before.removesuffix(".")
                fits = pattern.dots and not pattern.outer and is_marked(key)
                if fits and key not in found and names_at(reader, key).keys() <= names.keys():
                    found[key] = model_key
    return dict(sorted(found.items()))


def at_or_under(key: str, candidates: Iterable[str]) -> list[str]:
    """Those of `candidates` that are `key` itself, or lie inside it."""
    return [each for each in candidates if f"{each}.".startswith(f"{key}.")]


def _choices(reader: Reader) -> str:
    known = listing([*averages(reader), *foreign_averages(reader)], 20)
    return f"Its averages: {known}. Its keys: {listing(reader.top_keys(), 20)}."


def average(reader: Reader, key: str) -> Average:
    if key in averages(reader):
        meta = Meta.from_json(reader.value(f"{key}.meta"))
        keys = reader.under(f"{key}.shadow")
        # Plain dcp.save keeps the 'meta' of one pipeline stage only.
        described = {name: TensorInfo([name], dtype=None, buffer=False) for name in keys}
        described |= meta.by_name()
        return Average(keys, described, meta)
    inside = at_or_under(key, foreign_averages(reader))
    if len(inside) > 1 and key not in inside:
        raise EMAError(f"{key!r} in {reader.path} holds several averages. {_choices(reader)}")
    keys = names_at(reader, inside[0] if len(inside) == 1 else key)
    keys = {name: flat for name, flat in keys.items() if reader.spec(flat)}
    if not keys:
        raise EMAError(f"{reader.path} has no average {key!r}. {_choices(reader)}")
    described = {name: TensorInfo([name], dtype=None, buffer=True) for name in keys}
    return Average(keys, described, None)


def stored_value(reader: Reader, key: str, source: str) -> Lazy:
    return Lazy(Spec(source, *(reader.spec(key) or ())), partial(reader.subtree, key))


def model(reader: Reader, key: str) -> Values:
    """The weights at `key`. The `source` of each is its name in the model, where that is known."""
    sources = reader.models.sources.get(key, {})
    values = {
        name: stored_value(reader, flat, sources.get(name) or name)
        for name, flat in names_at(reader, key).items()
    }
    if key in averages(reader) or not any(lazy.spec.dtype for lazy in values.values()):
        raise EMAError(
            f"{reader.path} has no model {key!r}. Its models: {listing(models(reader), 20)}. "
            f"Its keys: {listing(reader.top_keys(), 20)}."
        )
    return values


def default_model(reader: Reader, names: Collection[str] | None = None) -> str | None:
    """The key of the live model: "model", or else the only one that has any of `names`."""
    found = live_models(reader)
    if names is not None:
        found = [key for key in found if not names_at(reader, key).keys().isdisjoint(names)]
    if usual := [key for key in _USUAL_MODELS if key in found]:
        return usual[0]
    if len(found) != 1 and names_at(reader, "model"):
        return "model"
    if len(found) > 1:
        raise EMAError(
            f"{reader.path} has several models: {listing(found, 20)}. Choose one by its key."
        )
    return found[0] if found else None


def _own_model(reader: Reader, key: str, names: Collection[str]) -> str | None:
    """The key of the model that the average at `key` was made for."""
    recorded = reader.models.own_model
    own = recorded.get(key)
    if own and names_at(reader, own):
        return own
    guess = default_model(reader, names)
    if key in recorded and guess in reader.models.sources:
        return None  # the save knew that model, and it is another
    fitting = [each for each in live_models(reader) if names_at(reader, each).keys() >= set(names)]
    if len(fitting) > 1 and guess not in _USUAL_MODELS[1:]:  # Lightning has the model twice
        warn(
            f"What {key!r} does not average is taken from {guess!r}, though {listing(fitting)} all "
            "fit. To choose, pass --model-key."
        )
    return guess


def refuse_computed(sources: Mapping[str, str | None]) -> dict[str, str]:
    """Returns `sources`, in which each key is then known to have a tensor behind it."""
    if computed := [key for key, source in sources.items() if source is None]:
        raise EMAError(
            f"A state-dict hook of the model computes {listing(computed)}, which takes the "
            "model's code. Load the checkpoint and call export() on the average."
        )
    return cast(dict[str, str], sources)


def averaged_model(
    reader: Reader, key: str, model_key: str | None, tracked_only: bool
) -> tuple[Values, str | None]:
    """What `export` gave for the average at `key`, and the key of the model that had the rest."""
    keys, described, meta = average(reader, key)
    if meta:
        step, updates = (int(reader.value(f"{key}.{name}")) for name in ("step", "num_updates"))
        engine.warn_if_mostly_the_start(meta.counters(step, updates), meta.follows_live)

    def averaged(name: str) -> Lazy:
        item = described[name]
        lazy = stored_value(reader, keys[name], item.names[0])
        dtype = dtype_named(item.dtype) if item.dtype else lazy.spec.dtype
        spec = lazy.spec._replace(dtype=dtype)
        return Lazy(spec, lazy.read, is_average=True, is_buffer=item.buffer)

    if model_key is None or (model_key == "model" and not names_at(reader, model_key)):
        of_foreign = None if meta else foreign_averages(reader).get(key)
        model_key = of_foreign or _own_model(reader, key, described)
    sources = reader.models.sources
    if model_key is None or (tracked_only and not names_at(reader, model_key)):
        if meta and not meta.whole_model and not tracked_only:
            raise EMAError(
                f"{reader.path} has no model of the average {key!r}, to hold what is not averaged. "
                f"Its keys: {listing(reader.top_keys(), 20)}. Pass --model-key; or --tracked-only "
                "for a part of the model, to be loaded over the rest."
            )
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
            "in another shape. If a state-dict hook makes those into other tensors, call export() "
            f"in the run. Else give its own model as --model-key: {listing(models(reader))}."
        )
    return values, model_key


def recorded_folder(reader: Reader, *keys: str | None) -> Folder | None:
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
        return Folder(**found)
    except TypeError as error:
        raise Damaged(f"The manifest of {reader.path} is damaged ({error}).") from error
