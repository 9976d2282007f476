"""Finding averages among stored weights for the command, which has no model.

The names of the stored live models stand in for those of the user's model. See
[Note: finding the average].
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .._base.messages import listing
from ..errors import EMAError
from . import checkpoint_keys, marks
from .checkpoint_keys import (
    STATE_DICT,
    cached_while_open,
    child_key,
    is_at_or_under,
    start_of_children,
    tensors_at,
)
from .search import Copy, Search, Shapes, is_at_a_usual_key
from .stored import Stored

_CHOOSE = "Choose one with --key."
# Only this many submodules of a state dict are tried, since each takes a pass over all keys.
_MAX_SUBMODULES = 16


class ForeignAverage(NamedTuple):
    """An average that another library has stored."""

    copy: Copy
    model_key: str | None = None  # the live model by whose names the average was found, if any


class _Submodules(NamedTuple):
    """The keys of a state dict's direct submodules. Those with the most tensors come first."""

    live: list[str]
    marked: list[str]


def _shapes_at(search: Search, key: str) -> Shapes:
    flat_keys = tensors_at(search.stored, key)
    return {name: search.shape(flat_key) for name, flat_key in flat_keys.items()}


def _pair_with_model(copy: Copy, model_key: str) -> ForeignAverage:
    """Return `copy`, which was found by the names of the model at `model_key`, with its model.

    If it is the average of a submodule, it gets that submodule's own names, and that submodule is
    its model.
    """
    prefix = copy.submodule_prefix
    if not prefix:
        return ForeignAverage(copy, model_key)
    flat_keys = {name.removeprefix(prefix): flat_key for name, flat_key in copy.flat_keys.items()}
    submodule_key = child_key(model_key, prefix.removesuffix("."))
    return ForeignAverage(Copy(copy.key, flat_keys), submodule_key)


def _averages_of_live_models(search: Search) -> Iterator[ForeignAverage]:
    """Yield the marked copies with the names of a live model, such as "ema" beside "model"."""
    for model_key in checkpoint_keys.live_model_keys(search.stored):
        flat_keys_of_model = set(tensors_at(search.stored, model_key).values())
        for copy in search.averages_of_any_part(_shapes_at(search, model_key)):
            # A copy that is the model itself, or a submodule inside it, is not the model's average.
            if copy.key == model_key:
                continue
            if copy.submodule_prefix and flat_keys_of_model.issuperset(copy.flat_keys.values()):
                continue
            yield _pair_with_model(copy, model_key)


def _submodules(stored: Stored, key: str) -> _Submodules:
    """Return the direct submodules of the state dict at `key`, divided by their marks."""
    tensor_counts: Counter[str] = Counter()
    for name in tensors_at(stored, key):
        if "." in name:
            tensor_counts[name.partition(".")[0]] += 1
    counts_as_average = marks.mark_rule_for(tensor_counts.keys())
    submodules = _Submodules(live=[], marked=[])
    for child, _ in tensor_counts.most_common():
        if counts_as_average(child):
            submodules.marked.append(child_key(key, child))
        else:
            submodules.live.append(child_key(key, child))
    return submodules


def _averaged_matrices(search: Search, marked_keys: list[str]) -> set[str]:
    """Return the flat keys of the matrices in marked submodules, except those of live weights."""
    matrices = set()
    for key in marked_keys:
        for name, flat_key in tensors_at(search.stored, key).items():
            if len(search.shape(flat_key)) > 1 and not marks.mentions_live_weights(name):
                matrices.add(flat_key)
    return matrices


def _has_shapes(search: Search, copy: Copy, shapes: Shapes) -> bool:
    """Return whether every tensor of `copy` has the shape that it has in the model."""
    return all(search.shape(flat_key) == shapes[name] for name, flat_key in copy.flat_keys.items())


def _averages_among_submodules(search: Search, key: str) -> list[ForeignAverage]:
    """Return the submodules of the state dict at `key` that are averages of other submodules.

    Examples are "teacher" beside "student", and "G_ema" beside "G". The result is empty unless the
    averages account for every matrix in the marked submodules. Otherwise the average of a small
    network could pass for the only one.
    """
    submodules = _submodules(search.stored, key)
    if not submodules.marked:
        return []
    flat_keys_of_state_dict = set(tensors_at(search.stored, key).values())
    unexplained = _averaged_matrices(search, submodules.marked[:_MAX_SUBMODULES])
    averages = []
    for model_key in submodules.live[:_MAX_SUBMODULES]:
        shapes = _shapes_at(search, model_key)
        for copy in search.averages_of_any_part(shapes):
            is_in_state_dict = flat_keys_of_state_dict.issuperset(copy.flat_keys.values())
            if not is_in_state_dict or not _has_shapes(search, copy, shapes):
                continue
            unexplained.difference_update(copy.flat_keys.values())
            average = _pair_with_model(copy, model_key)
            if copy.has_dots:
                # A copy whose names have their dots is a whole module by itself, and so takes
                # nothing from the live submodule. A copy without dots keeps its model.
                average = average._replace(model_key=None)
            averages.append(average)
    if unexplained:
        return []
    return averages


@cached_while_open
def foreign_averages(stored: Stored) -> dict[str, ForeignAverage]:
    """Return the foreign averages, by key and sorted.

    Each is Lightning's averaged "state_dict", or has the names of some stored live model.
    """
    search = Search(stored)
    if search.trainer_that_exchanges_weights():
        return {}
    our_keys = checkpoint_keys.our_average_keys(stored)

    found = {}
    if checkpoint_keys.state_dict_is_averaged(stored):
        found[STATE_DICT] = ForeignAverage(Copy(STATE_DICT, tensors_at(stored, STATE_DICT)))
    for average in _averages_of_live_models(search):
        found.setdefault(average.copy.key, average)
    if not found and not our_keys:
        for key in checkpoint_keys.model_keys(stored):
            for average in _averages_among_submodules(search, key):
                found.setdefault(average.copy.key, average)

    # A small model, such as one layer, also fits the layers inside another model's average. So
    # leave out each copy that is inside another average.
    inside_an_average = tuple(start_of_children(key) for key in (*our_keys, *found))
    foreign_keys = sorted(found.keys() - our_keys)
    return {key: found[key] for key in foreign_keys if not key.startswith(inside_an_average)}


def average_keys(stored: Stored) -> list[str]:
    """Return the keys of all averages, with ours first."""
    return [*checkpoint_keys.our_average_keys(stored), *foreign_averages(stored)]


def _no_average_error(search: Search, wanted: str) -> EMAError:
    """Return the error "... has no `wanted`", with advice on what the user can take instead."""
    stored = search.stored
    if averages := average_keys(stored):
        advice = f"Its averages: {listing(averages, 20)}."
    elif search.marked_lists:
        advice = (
            f"{listing(search.marked_lists)} is a list of tensors, whose names only the model "
            "knows. Use load_weights() and export() in Python."
        )
    elif model_keys := checkpoint_keys.model_keys(stored):
        marked_submodules = []
        for key in model_keys[:20]:
            marked_submodules += _submodules(stored, key).marked
        choices = listing([*marked_submodules, *model_keys], 20)
        advice = f"To export other weights, pass one of these as --key: {choices}"
    else:
        advice = f"Its keys: {listing(stored.top_keys(), 20)}."
    return EMAError(f"{stored.path} has no {wanted}. {advice}")


def _averages_known_only_by_mark(search: Search) -> list[Copy]:
    """Return the state dicts that have a mark. This is the last resort, when no copy was found."""
    stored = search.stored
    keys = [key for key in checkpoint_keys.model_keys(stored) if marks.is_marked(key)]
    if checkpoint_keys.live_model_keys(stored):
        # Beside a live model that it does not fit, a marked entry is most often a statistic. Only
        # an entry "ema" that has a matrix is still taken.
        has_a_matrix = any(len(shape) > 1 for shape in _shapes_at(search, "ema").values())
        keys = ["ema"] if has_a_matrix and "ema" in keys else []
    return [Copy(key, tensors_at(stored, key)) for key in keys]


def _refuse_passing_over_ema(search: Search, chosen: Copy) -> None:
    """Raise if `chosen` is at an unusual key, while an entry "ema" has tensors other than scalars.

    The user most likely means that entry, which the search could not use.
    """
    stored = search.stored
    our_keys = checkpoint_keys.our_average_keys(stored)
    if chosen.key in (*our_keys, STATE_DICT) or is_at_a_usual_key(chosen):
        return
    if any(search.shape(flat_key) for flat_key in stored.under("ema").values()):
        raise EMAError(
            f"'ema' in {stored.path} is not known to be an average of its model, but "
            f"{chosen.key!r} is. To take that, pass it as --key."
        )


def default_average_key(stored: Stored) -> str:
    """Return the key of the average that is meant when the user names none."""
    search = Search(stored)
    copies = [average.copy for average in foreign_averages(stored).values()]
    for key in checkpoint_keys.our_average_keys(stored):
        copies.append(Copy(key, stored.under(child_key(key, "shadow"))))
    if not copies and not search.trainer_that_exchanges_weights():
        copies = _averages_known_only_by_mark(search)
    if not copies:
        raise _no_average_error(search, "weights that are known to be an average")
    chosen = search.choose(copies, _CHOOSE)
    _refuse_passing_over_ema(search, chosen)
    search.warn_if_module_held_other_weights(chosen)
    return chosen.key


def foreign_average_at(stored: Stored, key: str) -> ForeignAverage:
    """Return the foreign average at `key`, or else the one that `Search.choose` picks under `key`.

    If the search knows no average there, the tensors at `key` are taken as the average.
    """
    known = foreign_averages(stored)
    if key in known:
        return known[key]
    copies = [average.copy for average in known.values()]
    under_key = [copy for copy in copies if is_at_or_under(copy.key, key)]
    if under_key:
        chosen = Search(stored).choose(under_key, _CHOOSE)
        return known[chosen.key]
    if flat_keys := tensors_at(stored, key):
        return ForeignAverage(Copy(key, flat_keys))
    raise _no_average_error(Search(stored), f"average {key!r}")
