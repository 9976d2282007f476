"""Finding the average of a given model among stored weights, and refusing what may be another set.

With the model at hand, the search can also take a list of tensors, and weights that nothing marks.
"""

from collections.abc import Collection, Sequence
from itertools import product

from torch.nn.parameter import is_lazy

from .._base.messages import listing
from .._core.model.scan import Entry, Scan
from ..errors import EMAError
from . import checkpoint_keys, key_patterns
from .checkpoint_keys import TOP
from .key_patterns import Pattern
from .marks import is_marked, is_optimizer_state
from .search import Copy, Search

_PASS_ONE = "Pass only the entries of the one that is meant."


def _at(key: str) -> str:
    return "" if key == TOP else f" at {key!r}"


def _several_prefixes(patterns: Collection[Pattern]) -> EMAError:
    return EMAError(
        f"The weights hold this model under several prefixes ({listing(patterns, 20)}). {_PASS_ONE}"
    )


def _shape_of(entry: Entry) -> tuple[int, ...]:
    return () if is_lazy(entry.tensor) else tuple(entry.tensor.shape)


def _most_literal(patterns: list[Pattern]) -> list[Pattern]:
    """Without its start, a name such as gate.weight fits every other layer too."""
    least = min((len(pattern.outer) for pattern in patterns), default=0)
    return [pattern for pattern in patterns if len(pattern.outer) == least]


class ModelSearch:
    """The search for the `tracked` entries of one model. An average may lack the buffers.

    With `is_pipeline`, the model is one part of a pipeline, and the weights may have more names.
    """

    def __init__(
        self, search: Search, scan: Scan, tracked: Sequence[Entry], is_pipeline: bool
    ) -> None:
        self._search, self._scan, self._is_pipeline = search, scan, is_pipeline
        self._shapes = {name: _shape_of(entry) for name, entry in scan.by_name.items()}
        self._needed = [entry for entry in tracked if not entry.is_buffer] or tracked
        if trainer := search.exchanging_trainer():
            raise EMAError(
                f"This looks like a checkpoint of {trainer}, which can store the live weights "
                "under its EMA's key and the average as the model. Pass only the entry that is "
                "the average."
            )
        names = [entry.names for entry in self._needed]
        outers = key_patterns.shared_starts(names)
        patterns = key_patterns.copies(search.tensors, names, outers) if names else []
        marked = search.marked(patterns)
        unmarked = [each for each in patterns if each not in marked]
        self._marked = _most_literal(marked)
        self._unmarked = _most_literal([p for p in unmarked if not is_optimizer_state(str(p))])

    def any_average(self) -> Copy:
        """Return the marked average, or else unmarked weights if they are all that was given."""
        if self._has_exactly_the_models_names():
            return self._search.copy(Pattern(""), self._scan.by_name)
        if copy := self._marked_average(self._marked_copies()):
            return copy
        if not self._unmarked:
            raise self._lacks(self._nearest_miss())
        self._refuse_doubtful_copy()
        return self._without_extra(self._search.copy(self._unmarked[0], self._scan.by_name))

    def only_marked_average(self) -> Copy | None:
        """Return the marked average, if there is one. One of only a part is refused."""
        copies = [c for c in self._marked_copies() if self._search.resembles(c, self._shapes)]
        if copy := self._marked_average(copies):
            return copy
        needed = {name for entry in self._needed for name in entry.names}
        for copy in self._search.averages_of_part(self._shapes):
            if not needed.isdisjoint(copy.keys):
                raise self._lacks(copy.keys, copy.key)
        return None

    def _has_exactly_the_models_names(self) -> bool:
        """Such weights are taken as they are, whatever words their names have."""
        given = self._search.tensors.keys()
        has_all = all(not given.isdisjoint(entry.names) for entry in self._needed)
        if not has_all or self._search.marked_lists:
            return False
        return not self._needed or given <= {*self._scan.by_name, *self._scan.state_dict()}

    def _marked_copies(self) -> list[Copy]:
        search, marked = self._search, self._marked
        # If the model itself has the marked keys, they may be a teacher inside it, and no average.
        if marked and self._unmarked and marked[0].dots:
            first_key = marked[0].key(self._needed[0].name)
            if first_key in self._scan.by_name:
                raise _several_prefixes([*marked, *self._unmarked])
        copies = [search.copy(pattern, self._scan.by_name) for pattern in marked]
        return [*copies, *filter(None, map(self._by_position, search.marked_lists))]

    def _marked_average(self, copies: list[Copy]) -> Copy | None:
        if copies:
            # One in other shapes stays if it is all there is, so that the load can name a shape.
            alike = [copy for copy in copies if self._search.resembles(copy, self._shapes)]
            return self._without_extra(self._search.choose(alike or copies, _PASS_ONE))
        self._refuse_unfit_lists()
        return None

    def _parameters(self) -> tuple[list[Entry], list[Entry]]:
        """Return all parameters, and the trainable ones."""
        everything = [entry for entry in self._scan.entries if not entry.is_buffer]
        return everything, [entry for entry in everything if entry.tensor.requires_grad]

    def _by_position(self, key: str) -> Copy | None:
        flats = self._search.marked_lists[key]
        for entries in self._parameters():
            if [entry.tensor.shape for entry in entries] == list(map(self._search.shape, flats)):
                names = [entry.name for entry in entries]
                return Copy(key, dict(zip(names, flats, strict=True)))
        return None

    def _refuse_unfit_lists(self) -> None:
        """A list with none of the model's matrices is something else, such as losses."""
        everything, trainable = self._parameters()
        shapes = {shape for shape in self._shapes.values() if len(shape) > 1}
        for key, flats in self._search.marked_lists.items():
            if key == TOP or not shapes.isdisjoint(map(self._search.shape, flats)):
                raise EMAError(
                    f"The list of {len(flats)} tensors{_at(key)} fits neither the model's "
                    f"{len(everything)} parameters nor its {len(trainable)} trainable ones, in "
                    "count and shapes. Freeze the layers that were frozen when it was saved, or "
                    "pass a mapping from name to tensor."
                )

    def _without_extra(self, copy: Copy) -> Copy:
        """Return `copy`, or refuse it if it has more or fewer tensors than the model."""
        extra = [] if self._is_pipeline else list(copy.extra)
        if extra:  # a state-dict hook may have added them
            from_hooks = self._scan.state_dict().keys() - self._scan.by_name.keys()
            extra = [key for key in extra if key.removeprefix(f"{copy.key}.") not in from_hooks]
        if extra:
            raise EMAError(
                f"The weights have {listing(extra)}, which the model lacks. Pass this model's "
                "average, or take those entries out."
            )
        if any(copy.keys.keys().isdisjoint(entry.names) for entry in self._needed):
            raise self._lacks(copy.keys, copy.key)
        return copy

    def _lacks(self, given: Collection[str], key: str = TOP) -> EMAError:
        missing = [entry.name for entry in self._needed if set(entry.names).isdisjoint(given)]
        return EMAError(
            f"The weights{_at(key)} lack {listing(missing)}, which this EMA tracks; they have "
            f"{listing(given)}. Pass this model's average, or leave those out with exclude=."
        )

    def _refuse_doubtful_copy(self) -> None:
        """No copy is marked. An unmarked one is the average only if it is all that was given."""
        search, unmarked = self._search, self._unmarked
        # A model may have names of its own with "ema" in them, as a codebook's are.
        own_keys: set[str] = set()
        for pattern in [*unmarked, Pattern("")]:
            own_keys.update(map(pattern.key, self._scan.by_name))
        unfit = []
        for key, flat in search.tensors.items():
            if search.shape(flat) and key not in own_keys and is_marked(key):
                unfit.append(key)
        if unfit:
            raise EMAError(
                f"The weights have an average that does not fit this model ({listing(unfit)}), "
                f"beside weights that do ({listing(unmarked)}), which are most likely the live "
                "ones. Track what that average has, with include= or exclude=."
            )
        if len(unmarked) > 1:
            raise _several_prefixes(unmarked)
        is_nested = checkpoint_keys.has_nested_tensors(search.stored)
        if is_nested or any(map(is_optimizer_state, search.tensors)):
            raise EMAError(
                f"Nothing in the weights is marked as an average, so {unmarked[0]} is most likely "
                "the live model. If it is the average, pass those entries by themselves."
            )

    def _nearest_miss(self) -> dict[str, None]:
        """No copy is whole. Take the likeliest prefix, so that the error can name what it lacks."""
        keys, prefixes = self._search.tensors, set()
        for key, entry in product(keys, self._needed[:3]):
            if key.endswith(entry.name):
                prefixes.add(key.removesuffix(entry.name))
        best = max(sorted(prefixes), key=lambda each: (is_marked(each), -len(each)), default="")
        return dict.fromkeys(key.removeprefix(best) for key in keys if key.startswith(best))
