"""Finding the average among whatever another library or trainer saved.

No library's layout is listed here. `key_patterns` finds each copy of the model, and the average is
the one copy whose keys `marks` knows as an average's.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, TypeGuard

from torch import Tensor

from .._base import arguments
from .._base.messages import listing
from .._core.average.step_rule import Position
from .._core.average.stored_form import Meta
from .._core.model.scan import Entry, Scan
from .._core.torch.module_internals import without_wrappers
from .._storage import limits
from ..errors import EMAError
from .key_patterns import Pattern, copies
from .marks import (
    is_marked,
    is_optimizer_state,
    marks_among,
    may_be_exchanged,
    model_is_the_average,
)


def of_a_lightning_callback(checkpoint: Mapping[str, Any]) -> object:
    """The average that an earlier callback has put into a checkpoint of Lightning's, or None."""
    for holder in (checkpoint, *checkpoint.get("callbacks", {}).values()):
        if isinstance(holder, Mapping) and holder.get("ema_shadow_params"):
            return holder["ema_shadow_params"]
    return None


def positions_in(weights: object) -> tuple[Position | None, Position | None]:
    """Return the step counts in nested `weights`: of diffusers' `EMAModel`, and of our own state.

    Each is None unless there is exactly one such state.
    """
    if not isinstance(weights, Mapping):
        return None, None
    _require_searchable(weights)
    leaves: dict[str, Any] = dict(_leaves(weights))

    def only_prefix_of(*keys: str) -> str | None:
        prefixes = [key.removesuffix(keys[0]) for key in leaves if key.endswith(keys[0])]
        prefixes = [each for each in prefixes if all(each + key in leaves for key in keys)]
        return prefixes[0] if len(prefixes) == 1 else None

    of_diffusers = of_ours = None
    if (prefix := only_prefix_of("shadow_params", "optimization_step")) is not None:
        of_diffusers = Position(arguments.integer("step", leaves[f"{prefix}optimization_step"]))
    if (prefix := only_prefix_of("meta", "step", "num_updates")) is not None:
        with suppress(EMAError):  # it is another library's "meta"
            meta = Meta.from_json(leaves[f"{prefix}meta"])
            of_ours = meta.position(arguments.integer("step", leaves[f"{prefix}step"]))
    return of_diffusers, of_ours


def _require_searchable(weights: object) -> None:
    try:
        limits.check_containers(weights)
    except ValueError as error:
        raise ValueError(f"weights cannot be searched: {error}. Pass only the average.") from None


def _leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Each value in nested containers, by its dotted path. A list of tensors is one value."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else str(key))
    elif isinstance(value, list | tuple) and not _is_list_of_tensors(value):
        yield from _leaves(dict(enumerate(value)), path)
    else:
        yield without_wrappers(path), value


def _is_list_of_tensors(value: object) -> TypeGuard[Sequence[Tensor]]:
    return isinstance(value, Sequence) and all(isinstance(item, Tensor) for item in value)


def _by_position(weights: Sequence[Tensor], scan: Scan) -> dict[str, Tensor]:
    everything = [entry for entry in scan.entries if not entry.is_buffer]
    trainable = [entry for entry in everything if entry.tensor.requires_grad]
    for entries in (everything, trainable):
        if [entry.tensor.shape for entry in entries] == [tensor.shape for tensor in weights]:
            return {entry.name: tensor for entry, tensor in zip(entries, weights, strict=True)}
    raise EMAError(
        f"The list of {len(weights)} tensors fits neither the model's {len(everything)} parameters "
        f"nor its {len(trainable)} trainable ones, in count and shapes. Freeze the layers that "
        "were frozen when it was saved, or pass a mapping from name to tensor."
    )


def _without_exchange(weights: Mapping[str, Any]) -> Mapping[str, Any]:
    if model_is_the_average(weights):
        return weights["state_dict"]
    keys = [*map(str, weights), *(key for key, value in _leaves(weights) if value is not False)]
    if trainer := may_be_exchanged(keys):
        raise EMAError(
            f"This looks like a checkpoint of {trainer}, which can store the live weights under "
            "its EMA's key and the average as the model. Pass only the entry that is the average."
        )
    return weights


def _several(what: str, found: Collection[object]) -> EMAError:
    return EMAError(
        f"The weights hold {what} under several prefixes ({listing(found, 20)}). Pass only the "
        "entries of the one that is the average."
    )


def _most_literal(patterns: list[Pattern]) -> list[Pattern]:
    """Without its start, a name such as gate.weight fits every other layer too."""
    least = min((len(pattern.outer) for pattern in patterns), default=0)
    return [pattern for pattern in patterns if len(pattern.outer) == least]


def _refuse_doubtful_copy(
    weights: Mapping[str, object], tensors: dict[str, Tensor], unmarked: list[Pattern], scan: Scan
) -> None:
    """No copy is marked. An unmarked one is the average only if it is all that was given."""
    # A model may have names of its own with "ema" in them, as a codebook's are.
    own_keys: set[str] = set()
    for pattern in [*unmarked, Pattern("")]:
        own_keys.update(map(pattern.key, scan.by_name))
    unfit = []
    for key, tensor in tensors.items():
        if tensor.dim() and key not in own_keys and is_marked(key):
            unfit.append(key)
    if unfit:
        raise EMAError(
            f"The weights have an average that does not fit this model ({listing(unfit)}), "
            f"beside weights that do ({listing(unmarked)}), which are most likely the live "
            "ones. Track what that average has, with include= or exclude=."
        )
    if len(unmarked) > 1:
        raise _several("this model", unmarked)
    top_keys = set(map(without_wrappers, weights))
    is_nested = not top_keys.issuperset(tensors)
    if is_nested or any(map(is_optimizer_state, tensors)):
        raise EMAError(
            f"Nothing in the weights is marked as an average, so {unmarked[0]} is most likely "
            "the live model. If it is the average, pass those entries by themselves."
        )


def _nearest_miss(tensors: dict[str, Tensor], needed: Sequence[Entry]) -> dict[str, Tensor]:
    """No copy is whole. Take the likeliest prefix, so that the error can name what it lacks."""
    prefixes = set()
    for key, entry in product(tensors, needed[:3]):
        if key.endswith(entry.name):
            prefixes.add(key.removesuffix(entry.name))
    best = max(sorted(prefixes), key=lambda prefix: (is_marked(prefix), -len(prefix)), default="")
    return {key.removeprefix(best): t for key, t in tensors.items() if key.startswith(best)}


def _take_copy(
    pattern: Pattern, tensors: dict[str, Tensor], scan: Scan, partial: bool
) -> dict[str, Tensor]:
    names = {pattern.key(name): name for name in scan.by_name if name.startswith(pattern.outer)}
    # A scalar beside the weights is the library's counter or decay.
    extra = [
        key for key in tensors if pattern.covers(key) and key not in names and tensors[key].dim()
    ]
    if extra and not partial:
        raise EMAError(
            f"The weights have {listing(extra)}, which the model lacks. Pass this model's "
            "average, or take those entries out."
        )
    return {name: tensors[key] for key, name in names.items() if key in tensors}


def _by_name(
    weights: Mapping[str, object], scan: Scan, needed: Sequence[Entry], partial: bool
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    marked_lists: dict[str, Sequence[Tensor]] = {}
    for key, value in dict(_leaves(weights)).items():
        if isinstance(value, Tensor):
            tensors[key] = value
        elif _is_list_of_tensors(value) and value and is_marked(key):
            marked_lists[key] = value

    # Names that are exactly the model's own are taken as they are, whatever words they have.
    has_all = all(not tensors.keys().isdisjoint(entry.names) for entry in needed)
    if has_all and not marked_lists and tensors.keys() <= {*scan.by_name, *scan.state_dict()}:
        return tensors

    patterns = copies(tensors, [entry.names for entry in needed])
    marks = marks_among(list(map(str, patterns)))
    marked = _most_literal([each for each in patterns if marks(str(each))])
    unmarked = [p for p in patterns if not marks(str(p)) and not is_optimizer_state(str(p))]
    unmarked = _most_literal(unmarked)

    # If the model itself has the marked keys, they may be a teacher inside it, and no average.
    if marked and unmarked and marked[0].dots and marked[0].key(needed[0].name) in scan.by_name:
        raise _several("this model", [*marked, *unmarked])
    if len(marked) + len(marked_lists) > 1:
        raise _several("an average", [*marked, *marked_lists])
    if marked_lists:
        (only_list,) = marked_lists.values()
        return _by_position(only_list, scan)
    if marked:
        return _take_copy(marked[0], tensors, scan, partial)
    if not unmarked:
        return _nearest_miss(tensors, needed)
    _refuse_doubtful_copy(weights, tensors, unmarked, scan)
    return _take_copy(unmarked[0], tensors, scan, partial)


def find_average(
    weights: object, scan: Scan, tracked: Sequence[Entry], partial: bool
) -> dict[str, Tensor]:
    """The tensor in `weights` for each tracked entry. Buffers may be missing from it.

    With `partial`, the model is one part of a pipeline, and `weights` may have more names.
    """
    needed = [entry for entry in tracked if not entry.is_buffer] or tracked
    _require_searchable(weights)
    if isinstance(weights, Mapping):
        named = _by_name(_without_exchange(weights), scan, needed, partial) if needed else {}
    elif _is_list_of_tensors(weights):
        named = _by_position(weights, scan)
    else:
        raise ValueError(
            "weights must be a mapping from name to tensor, a list of tensors, or another "
            f"library's state_dict(), not this {type(weights).__name__}."
        )
    found = {}
    for entry in tracked:
        given_names = [name for name in entry.names if name in named]
        if given_names:
            found[entry.name] = named[given_names[0]]
    if missing := [entry.name for entry in needed if entry.name not in found]:
        raise EMAError(
            f"The weights lack {listing(missing)}, which this EMA tracks; they have "
            f"{listing(named)}. Pass this model's average, or leave those out with exclude=."
        )
    return found
