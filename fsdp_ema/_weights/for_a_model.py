"""Finding the average of a given model among stored weights, for `load_weights` and Lightning.

With the model at hand, the search can also take a list of tensors, and a copy that has no mark.
It refuses any copy that may be something else than the average. See [Note: finding the average].
"""

from collections.abc import Collection, Sequence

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


def _at_key(key: str) -> str:
    """Return the words " at 'key'" for a message, or nothing for the top level."""
    return "" if key == TOP else f" at {key!r}"


def _several_prefixes_error(patterns: Collection[Pattern]) -> EMAError:
    return EMAError(
        f"The weights hold this model under several prefixes ({listing(patterns, 20)}). {_PASS_ONE}"
    )


def _shape_of(entry: Entry) -> tuple[int, ...]:
    """Return the shape of an entry, or () for a lazy tensor, which has no shape yet."""
    return () if is_lazy(entry.tensor) else tuple(entry.tensor.shape)


def _with_fullest_names(patterns: list[Pattern]) -> list[Pattern]:
    """Return the patterns that leave the least off the start of the model's names.

    If only the layer "gate" is tracked, a pattern that leaves off "gate." looks for "weight" and
    "bias", and so fits every other layer too.
    """
    shortest = min((len(pattern.submodule_prefix) for pattern in patterns), default=0)
    return [pattern for pattern in patterns if len(pattern.submodule_prefix) == shortest]


class ModelSearch:
    """The search for the average of one model's `tracked` entries.

    A copy must have every *required* entry. These are the tracked parameters, since an average may
    lack the buffers. If no parameter is tracked, the tracked buffers are required.

    With `is_pipeline`, the model is one stage of a pipeline, so a copy may have more names.
    """

    def __init__(
        self, search: Search, scan: Scan, tracked: Sequence[Entry], is_pipeline: bool
    ) -> None:
        self._search = search
        self._scan = scan
        self._is_pipeline = is_pipeline
        self._shapes = {name: _shape_of(entry) for name, entry in scan.by_name.items()}
        tracked_parameters = [entry for entry in tracked if not entry.is_buffer]
        self._required = tracked_parameters or tracked

        if trainer := search.trainer_that_exchanges_weights():
            raise EMAError(
                f"This looks like a checkpoint of {trainer}, which can store the live weights "
                "under its EMA's key and the average as the model. Pass only the entry that is "
                "the average."
            )

        patterns = self._find_patterns()
        marked = search.marked_patterns(patterns)
        unmarked = []
        for pattern in patterns:
            if pattern not in marked and not is_optimizer_state(str(pattern)):
                unmarked.append(pattern)
        self._marked = _with_fullest_names(marked)
        self._unmarked = _with_fullest_names(unmarked)

    def any_average(self) -> Copy:
        """Return the marked average, or else an unmarked copy if that is all that was given."""
        # Such weights are taken as they are, whatever words their names have.
        if self._has_exactly_the_models_names():
            return self._copy_under(Pattern(""))
        if copy := self._choose_marked(self._marked_copies()):
            return copy
        if not self._unmarked:
            raise self._missing_names_error(self._names_under_likeliest_prefix())
        self._refuse_doubtful_unmarked_copy()
        copy = self._copy_under(self._unmarked[0])
        self._require_same_names(copy)
        return copy

    def only_marked_average(self) -> Copy | None:
        """Return the marked average, or None if there is none.

        Raise if a marked average has only some of the required entries.
        """
        if copy := self._choose_marked(self._resembling_the_model(self._marked_copies())):
            return copy
        required_names = {name for entry in self._required for name in entry.names}
        for copy in self._search.averages_of_any_part(self._shapes):
            if not required_names.isdisjoint(copy.flat_keys):
                raise self._missing_names_error(copy.flat_keys, copy.key)
        return None

    def _find_patterns(self) -> list[Pattern]:
        """Return the pattern of each copy that has all the required entries."""
        tied_names = [entry.names for entry in self._required]
        if not tied_names:
            return []
        submodule_prefixes = key_patterns.shared_starts(tied_names)
        return key_patterns.find_patterns(self._search.tensors, tied_names, submodule_prefixes)

    def _copy_under(self, pattern: Pattern) -> Copy:
        return self._search.copy_under(pattern, self._scan.by_name)

    def _resembling_the_model(self, copies: list[Copy]) -> list[Copy]:
        return [copy for copy in copies if self._search.resembles(copy, self._shapes)]

    def _has_exactly_the_models_names(self) -> bool:
        """Return whether the weights have every required entry, and only names of the model."""
        given = self._search.tensors.keys()
        has_all_required = all(not given.isdisjoint(entry.names) for entry in self._required)
        if not has_all_required or self._search.marked_lists:
            return False
        if not self._required:
            return True
        return given <= {*self._scan.by_name, *self._scan.state_dict()}

    def _marked_copies(self) -> list[Copy]:
        """Return the marked copies that have all the required entries, and the lists that fit."""
        if self._unmarked and self._marked_copy_may_be_a_submodule():
            raise _several_prefixes_error([*self._marked, *self._unmarked])
        copies = [self._copy_under(pattern) for pattern in self._marked]
        for key in self._search.marked_lists:
            if copy := self._copy_from_list(key):
                copies.append(copy)
        return copies

    def _marked_copy_may_be_a_submodule(self) -> bool:
        """Return whether the first marked copy has a key that is also one of the model's names.

        That copy may then be a teacher inside the model, and no average.
        """
        if not self._marked or not self._marked[0].has_dots:
            return False
        first_key = self._marked[0].key_for(self._required[0].name)
        return first_key in self._scan.by_name

    def _choose_marked(self, copies: list[Copy]) -> Copy | None:
        """Return the average among the marked `copies`, or None if there are no copies.

        Raise in place of None if a marked list looks like an average, but does not fit the model.
        """
        if not copies:
            self._refuse_unfit_lists()
            return None
        candidates = self._resembling_the_model(copies)
        if not candidates:
            # Go on with the copies in other shapes, so that the load's error can name a shape.
            candidates = copies
        copy = self._search.choose(candidates, _PASS_ONE)
        self._require_same_names(copy)
        return copy

    def _parameters(self) -> list[Entry]:
        return [entry for entry in self._scan.entries if not entry.is_buffer]

    def _trainable_parameters(self) -> list[Entry]:
        return [entry for entry in self._parameters() if entry.tensor.requires_grad]

    def _copy_from_list(self, key: str) -> Copy | None:
        """Name the tensors of the marked list at `key` by their positions.

        The list must have the shapes of all the model's parameters, or of all the trainable ones,
        in their order. Otherwise the result is None.
        """
        flat_keys = self._search.marked_lists[key]
        stored_shapes = [self._search.shape(flat_key) for flat_key in flat_keys]
        for entries in (self._parameters(), self._trainable_parameters()):
            if [entry.tensor.shape for entry in entries] == stored_shapes:
                names = [entry.name for entry in entries]
                return Copy(key, dict(zip(names, flat_keys, strict=True)))
        return None

    def _refuse_unfit_lists(self) -> None:
        """Raise if a marked list seems to be meant as the average, given that none fits the model.

        That is so if the list is all that was given, or has a tensor in the shape of one of the
        model's matrices. Any other list is something else, such as losses.
        """
        matrix_shapes = {shape for shape in self._shapes.values() if len(shape) > 1}
        for key, flat_keys in self._search.marked_lists.items():
            stored_shapes = [self._search.shape(flat_key) for flat_key in flat_keys]
            if key == TOP or not matrix_shapes.isdisjoint(stored_shapes):
                raise EMAError(
                    f"The list of {len(flat_keys)} tensors{_at_key(key)} fits neither the model's "
                    f"{len(self._parameters())} parameters nor its "
                    f"{len(self._trainable_parameters())} trainable ones, in count and shapes. "
                    "Freeze the layers that were frozen when it was saved, or pass a mapping from "
                    "name to tensor."
                )

    def _require_same_names(self, copy: Copy) -> None:
        """Raise if `copy` has a tensor that the model lacks, or lacks a required entry."""
        if copy.extra_keys and not self._is_pipeline:
            # A key that a state-dict hook of the model adds is expected, though no entry has it.
            from_hooks = self._scan.state_dict().keys() - self._scan.by_name.keys()
            start = f"{copy.key}."
            unknown = [key for key in copy.extra_keys if key.removeprefix(start) not in from_hooks]
            if unknown:
                raise EMAError(
                    f"The weights have {listing(unknown)}, which the model lacks. Pass this "
                    "model's average, or take those entries out."
                )
        for entry in self._required:
            if copy.flat_keys.keys().isdisjoint(entry.names):
                raise self._missing_names_error(copy.flat_keys, copy.key)

    def _missing_names_error(self, given: Collection[str], key: str = TOP) -> EMAError:
        """Return the error for weights at `key` that have only the names in `given`."""
        missing = [entry.name for entry in self._required if set(entry.names).isdisjoint(given)]
        return EMAError(
            f"The weights{_at_key(key)} lack {listing(missing)}, which this EMA tracks; they have "
            f"{listing(given)}. Pass this model's average, or leave those out with exclude=."
        )

    def _refuse_doubtful_unmarked_copy(self) -> None:
        """Raise unless one unmarked copy is all that was given, when no marked copy fits.

        Beside an average that does not fit, or inside a trainer's state, an unmarked copy is most
        likely the live model.
        """
        unmarked = self._unmarked
        if marked_keys := self._marked_keys_outside_the_model():
            raise EMAError(
                "The weights have an average that does not fit this model "
                f"({listing(marked_keys)}), beside weights that do ({listing(unmarked)}), which "
                "are most likely the live ones. Track what that average has, with include= or "
                "exclude=."
            )
        if len(unmarked) > 1:
            raise _several_prefixes_error(unmarked)
        is_nested = checkpoint_keys.has_nested_tensors(self._search.stored)
        if is_nested or any(is_optimizer_state(key) for key in self._search.tensors):
            raise EMAError(
                f"Nothing in the weights is marked as an average, so {unmarked[0]} is most likely "
                "the live model. If it is the average, pass those entries by themselves."
            )

    def _marked_keys_outside_the_model(self) -> list[str]:
        """Return the marked keys of tensors, other than scalars, that are in no unmarked copy."""
        # The model's own names may have "ema" in them, as a codebook's do. That marks no average.
        keys_of_the_model = set()
        for pattern in [*self._unmarked, Pattern("")]:
            for name in self._scan.by_name:
                keys_of_the_model.add(pattern.key_for(name))
        marked_keys = []
        for key, flat_key in self._search.tensors.items():
            if self._search.shape(flat_key) and key not in keys_of_the_model and is_marked(key):
                marked_keys.append(key)
        return marked_keys

    def _names_under_likeliest_prefix(self) -> list[str]:
        """Return the names of an incomplete copy, so that an error can say what that copy lacks.

        The candidates are the texts that stand before one of the first three required names. A
        marked text is preferred, and then a short one.
        """
        keys = self._search.tensors
        prefixes = set()
        for key in keys:
            for entry in self._required[:3]:
                if key.endswith(entry.name):
                    prefixes.add(key.removesuffix(entry.name))

        best = max(sorted(prefixes), key=lambda text: (is_marked(text), -len(text)), default="")
        return [key.removeprefix(best) for key in keys if key.startswith(best)]
