"""Finding averages, and the model of each, when the stored weights are all there is to go by."""

from collections.abc import Mapping

from .._base.messages import listing
from ..errors import EMAError, warn
from . import checkpoint_keys, key_patterns, marks
from .checkpoint_keys import STATE_DICT, USUAL_MODELS, inside, is_at_or_under, names_at
from .search import Copy, Search
from .stored import Stored

# The shape of each of an average's tensors, by its tied names.
Shapes = Mapping[tuple[str, ...], tuple[int, ...]]
_CHOOSE = "Choose one with --key."


def _tensors_at(reader: Stored, key: str) -> dict[str, str]:
    return {name: flat for name, flat in names_at(reader, key).items() if reader.spec(flat)}


def foreign_averages(reader: Stored) -> dict[str, Copy]:
    """Return other trainers' averages by their keys. Each has names of some stored live model."""
    search, found = Search(reader), {}
    if checkpoint_keys.state_dict_is_averaged(reader):
        found[STATE_DICT] = Copy(STATE_DICT, _tensors_at(reader, STATE_DICT))
    ours = checkpoint_keys.averages(reader)
    for model_key in () if search.exchanging_trainer() else checkpoint_keys.live_models(reader):
        flats = _tensors_at(reader, model_key)
        for copy in search.averages_of_part(list(flats)):
            is_ours = any(copy.key == key or copy.key.startswith(inside(key, "")) for key in ours)
            # A submodule that is like another may be a teacher or a codebook, and no average.
            is_submodule = copy.looks_like_a_module and {*copy.keys.values()} <= {*flats.values()}
            if copy.key != model_key and not is_ours and not is_submodule:
                found.setdefault(copy.key, copy)
    return dict(sorted(found.items()))


def average_keys(reader: Stored) -> list[str]:
    return [*checkpoint_keys.averages(reader), *foreign_averages(reader)]


def _keys_worth_naming(reader: Stored) -> list[str]:
    """Return the keys of all models, after those of their submodules that may be an average."""
    models, submodules = checkpoint_keys.models(reader), []
    for key in models:
        children = {name.partition(".")[0] for name in _tensors_at(reader, key) if "." in name}
        is_average = marks.marks_among(children)
        submodules += [inside(key, child) for child in sorted(children) if is_average(child)]
    return submodules + models


def _no_average_error(search: Search, what: str) -> EMAError:
    reader = search.stored
    if averages := average_keys(reader):
        advice = f"Its averages: {listing(averages, 20)}."
    elif search.marked_lists:
        advice = (
            f"{listing(search.marked_lists)} is a list of tensors, whose names only the model "
            "knows. Use load_weights() and export() in Python."
        )
    elif keys := _keys_worth_naming(reader):
        advice = f"To export other weights, pass one of these as --key: {listing(keys, 20)}"
    else:
        advice = f"Its keys: {listing(reader.top_keys(), 20)}."
    return EMAError(f"{reader.path} has no {what}. {advice}")


def default_average(reader: Stored) -> str:
    """Return the key of the average that is meant when none is named."""
    search = Search(reader)
    copies = list(foreign_averages(reader).values())
    for key in checkpoint_keys.averages(reader):
        copies.append(Copy(key, reader.under(inside(key, "shadow"))))
    if not copies and not search.exchanging_trainer():
        # With no live weights to give the names, only its key shows that a model is an average.
        has_live = bool(checkpoint_keys.live_models(reader))
        for key in checkpoint_keys.models(reader):
            if key == "ema" or (marks.is_marked(key) and not has_live):
                copies.append(Copy(key, _tensors_at(reader, key)))
    if not copies:
        raise _no_average_error(search, "weights that are known to be an average")
    chosen = search.choose(copies, _CHOOSE)
    search.warn_if_the_module_ended_otherwise(chosen)
    return chosen.key


def foreign_average_at(reader: Stored, key: str) -> Copy:
    """Return the average at `key`, or the only one under it, or else whatever tensors are there."""
    known = foreign_averages(reader)
    if key in known:
        return known[key]
    if under := [copy for copy in known.values() if is_at_or_under(copy.key, key)]:
        return Search(reader).choose(under, _CHOOSE)
    if tensors := _tensors_at(reader, key):
        return Copy(key, tensors)
    raise _no_average_error(Search(reader), f"average {key!r}")


def _fitting_models(reader: Stored, key: str, shapes: Shapes) -> tuple[list[str], list[str]]:
    """Return the live models with all of an average's tensors, and such parts of live models."""
    whole, parts = [], []
    for model_key in checkpoint_keys.live_models(reader):
        flats = _tensors_at(reader, model_key)
        for pattern in key_patterns.copies(flats, list(shapes)):
            if pattern.after or not pattern.dots or model_key == key:
                continue
            specs = {
                names: reader.spec(flats[pattern.key(name)])
                for names in shapes
                for name in names
                if pattern.key(name) in flats
            }
            if any(spec and spec.shape != shapes[names] for names, spec in specs.items()):
                continue
            if pattern.before:
                parts.append(inside(model_key, pattern.before.removesuffix(".")))
            else:
                whole.append(model_key)
    return whole, parts


def model_key_of(reader: Stored, key: str, shapes: Shapes, is_needed: bool) -> str | None:
    """Return the key of the model that the average at `key` was made for.

    If that model `is_needed`, it may be a part of a larger one, and several that fit are refused.
    """
    recorded = reader.models
    if (own := recorded.own_model.get(key)) and names_at(reader, own):
        return own

    def may_be_its_own(model_key: str) -> bool:
        """A save knew of each `ModelState` whether it has the average's model."""
        is_known = any(is_at_or_under(model_key, each) for each in recorded.sources)
        return not (key in recorded.own_model and is_known)

    whole, parts = _fitting_models(reader, key, shapes) if shapes else ([], [])
    fitting = list(filter(may_be_its_own, whole or (parts if is_needed else [])))
    is_average = marks.marks_among(fitting)  # as a teacher beside its student is
    fitting = [each for each in fitting if not is_average(each)]
    if len(fitting) == 1:
        return fitting[0]
    if fitting and fitting[0] in USUAL_MODELS:
        warn(
            f"What {key!r} does not average is taken from {fitting[0]!r}, though "
            f"{listing(fitting)} all fit. To choose, pass --model-key."
        )
        return fitting[0]
    if fitting and (is_needed or whole):
        raise EMAError(
            f"The average {key!r} in {reader.path} fits several models. Pass its own as "
            f"--model-key: {listing(fitting, 20)}"
        )
    if key in checkpoint_keys.averages(reader):
        # A state-dict hook may have changed some names. The caller then refuses the model.
        names = {name for tied in shapes for name in tied}
        for model_key in filter(may_be_its_own, checkpoint_keys.live_models(reader)):
            if not names.isdisjoint(names_at(reader, model_key)):
                return model_key
    return None
