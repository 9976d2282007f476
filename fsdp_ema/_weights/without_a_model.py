"""Finding averages when the stored weights are all there is to go by."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .._base.messages import listing
from ..errors import EMAError
from . import checkpoint_keys, marks
from .checkpoint_keys import (
    STATE_DICT,
    inside,
    is_at_or_under,
    remembered,
    tensors_at,
)
from .search import Copy, Search, Shapes, is_at_a_usual_key
from .stored import Stored

_CHOOSE = "Choose one with --key."
# Only this many submodules of a state dict are tried, since each takes a pass over all keys.
_MOST_NETWORKS = 16


def _shapes(search: Search, key: str) -> Shapes:
    return {name: search.shape(flat) for name, flat in tensors_at(search.stored, key).items()}


class ForeignAverage(NamedTuple):
    copy: Copy
    model_key: str | None = None  # of the live model by whose names it was found


def _of_model(copy: Copy, model_key: str) -> ForeignAverage:
    """The average of a submodule keeps its own names, and that submodule is its model."""
    if not copy.outer:
        return ForeignAverage(copy, model_key)
    keys = {name.removeprefix(copy.outer): flat for name, flat in copy.keys.items()}
    return ForeignAverage(Copy(copy.key, keys), inside(model_key, copy.outer.removesuffix(".")))


def _beside_live_models(search: Search) -> Iterator[ForeignAverage]:
    for model_key in checkpoint_keys.live_models(search.stored):
        own_keys = set(tensors_at(search.stored, model_key).values())
        for copy in search.averages_of_part(_shapes(search, model_key)):
            is_a_submodule = copy.outer and own_keys.issuperset(copy.keys.values())
            if copy.key != model_key and not is_a_submodule:
                yield _of_model(copy, model_key)


def _submodules(reader: Stored, key: str) -> tuple[list[str], list[str]]:
    """Return the keys of a state dict's live and marked submodules, with the largest first."""
    sizes = Counter(name.partition(".")[0] for name in tensors_at(reader, key) if "." in name)
    is_average = marks.marks_among(sizes)
    live: list[str] = []
    marked: list[str] = []
    for child, _ in sizes.most_common():
        (marked if is_average(child) else live).append(inside(key, child))
    return live, marked


def _averaged_matrices(search: Search, module_keys: list[str]) -> set[str]:
    """Return the flat keys of the matrices in marked modules, except those of live weights."""
    found = set()
    for key in module_keys:
        for name, flat in tensors_at(search.stored, key).items():
            if len(search.shape(flat)) > 1 and not marks.names_live_weights(name):
                found.add(flat)
    return found


def _among_submodules(search: Search, key: str) -> list[ForeignAverage]:
    """Find the averages that lie beside their networks in the state dict at `key`, as teachers do.

    It returns none unless they account for every matrix in the marked submodules. Otherwise the
    average of a small network could pass for the only one.
    """
    live, marked = _submodules(search.stored, key)
    if not marked:
        return []
    own_keys = set(tensors_at(search.stored, key).values())
    found, unexplained = [], _averaged_matrices(search, marked[:_MOST_NETWORKS])
    for model_key in live[:_MOST_NETWORKS]:
        shapes = _shapes(search, model_key)
        for copy in search.averages_of_part(shapes):
            fits = all(search.shape(flat) == shapes[name] for name, flat in copy.keys.items())
            if fits and own_keys.issuperset(copy.keys.values()):
                unexplained.difference_update(copy.keys.values())
                each = _of_model(copy, model_key)
                # With dots, it is a module by itself, and takes nothing from the live one.
                found.append(each._replace(model_key=None) if copy.has_dots else each)
    return [] if unexplained else found


@remembered
def foreign_averages(reader: Stored) -> dict[str, ForeignAverage]:
    """Return other trainers' averages by their keys. Each has names of some stored live model."""
    search, found = Search(reader), {}
    if search.exchanging_trainer():
        return {}
    if checkpoint_keys.state_dict_is_averaged(reader):
        found[STATE_DICT] = ForeignAverage(Copy(STATE_DICT, tensors_at(reader, STATE_DICT)))
    ours = checkpoint_keys.averages(reader)
    for each in _beside_live_models(search):
        found.setdefault(each.copy.key, each)
    if not found and not ours:
        for key in checkpoint_keys.models(reader):
            for each in _among_submodules(search, key):
                found.setdefault(each.copy.key, each)
    # A small model, such as one layer, also fits the layers inside another model's average.
    inner = tuple(inside(key, "") for key in (*ours, *found))
    return {key: found[key] for key in sorted(found.keys() - ours) if not key.startswith(inner)}


def average_keys(reader: Stored) -> list[str]:
    return [*checkpoint_keys.averages(reader), *foreign_averages(reader)]


def _no_average_error(search: Search, what: str) -> EMAError:
    reader = search.stored
    if averages := average_keys(reader):
        advice = f"Its averages: {listing(averages, 20)}."
    elif search.marked_lists:
        advice = (
            f"{listing(search.marked_lists)} is a list of tensors, whose names only the model "
            "knows. Use load_weights() and export() in Python."
        )
    elif keys := checkpoint_keys.models(reader):
        modules = [module for key in keys[:20] for module in _submodules(reader, key)[1]]
        choices = listing([*modules, *keys], 20)
        advice = f"To export other weights, pass one of these as --key: {choices}"
    else:
        advice = f"Its keys: {listing(reader.top_keys(), 20)}."
    return EMAError(f"{reader.path} has no {what}. {advice}")


def _known_only_by_their_keys(search: Search) -> list[Copy]:
    """Return the models whose key is marked, though no live model has exactly their names."""
    reader = search.stored
    keys = list(filter(marks.is_marked, checkpoint_keys.models(reader)))
    if checkpoint_keys.live_models(reader):  # then other marked entries are mostly statistics
        has_a_matrix = any(len(shape) > 1 for shape in _shapes(search, "ema").values())
        keys = ["ema"] if has_a_matrix and "ema" in keys else []
    return [Copy(key, tensors_at(reader, key)) for key in keys]


def default_average(reader: Stored) -> str:
    """Return the key of the average that is meant when none is named."""
    search, ours = Search(reader), checkpoint_keys.averages(reader)
    copies = [each.copy for each in foreign_averages(reader).values()]
    copies += [Copy(key, reader.under(inside(key, "shadow"))) for key in ours]
    if not copies and not search.exchanging_trainer():
        copies = _known_only_by_their_keys(search)
    if not copies:
        raise _no_average_error(search, "weights that are known to be an average")
    chosen = search.choose(copies, _CHOOSE)
    is_preferred = chosen.key in (*ours, STATE_DICT) or is_at_a_usual_key(chosen)
    if not is_preferred and any(map(search.shape, reader.under("ema").values())):
        raise EMAError(
            f"'ema' in {reader.path} is not known to be an average of its model, but "
            f"{chosen.key!r} is. To take that, pass it as --key."
        )
    search.warn_if_the_module_ended_otherwise(chosen)
    return chosen.key


def foreign_average_at(reader: Stored, key: str) -> ForeignAverage:
    """Return the average at `key`, or the only one under it, or else whatever tensors are there."""
    known = foreign_averages(reader)
    if key in known:
        return known[key]
    if under := [each.copy for each in known.values() if is_at_or_under(each.copy.key, key)]:
        return known[Search(reader).choose(under, _CHOOSE).key]
    if tensors := tensors_at(reader, key):
        return ForeignAverage(Copy(key, tensors))
    raise _no_average_error(Search(reader), f"average {key!r}")
