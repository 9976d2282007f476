"""The filters `include`, `exclude` and `buffers`, which pick the tensors that are averaged."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor

from ..._base.messages import listing
from ..torch import module_internals, tensors
from .scan import Entry, Scan

Filter = str | Sequence[str] | Callable[[str, Tensor], bool]
"""Picks tensors: a glob of their names, a list of globs, or a function of a name and a tensor."""

# The kind of tensor that each argument applies to, as error messages call it.
_KIND_BY_ARGUMENT = {
    "include": "parameter",
    "exclude": "parameter or buffer",
    "buffers": "persistent buffer",
}


def _globs_of(argument: str, given: Filter | None) -> list[str]:
    """Return the globs of a filter, which are none for a function or None. Raise if it is bad."""
    if given is None or callable(given):
        return []
    if isinstance(given, str):
        return [given]
    if not isinstance(given, Sequence) or not all(isinstance(glob, str) for glob in given):
        raise ValueError(
            f'{argument} must be a glob such as "blocks.*", a list of globs, or a function '
            f"(name, tensor) -> bool, not {given!r}."
        )
    return list(given)


def _has_wildcard(glob: str) -> bool:
    return not set(glob).isdisjoint("*?[")


class _Matcher:
    """One of the three filters, as a test of entries.

    Args:
        argument: The name of the filter: "include", "exclude" or "buffers".
        given: The user's value for that argument. None matches nothing.
    """

    def __init__(self, argument: str, given: Filter | None) -> None:
        self._argument = argument
        self._function = given if callable(given) else None
        self._globs = _globs_of(argument, given)
        # Plain names are looked up in a set, so that thousands of them take no longer than a few.
        self._exact_names = set(self._globs)
        self._patterns = {glob for glob in self._globs if _has_wildcard(glob)}

    def matches(self, entry: Entry) -> bool:
        """Return whether the filter matches any of the entry's names."""
        if self._function:
            return any(self._function(name, entry.tensor) for name in entry.names)
        if not self._exact_names.isdisjoint(entry.names):
            return True
        for name in entry.names:
            for pattern in self._patterns:
                if fnmatchcase(name, pattern):
                    return True
        return False

    def check_globs(self, entries: Iterable[Entry]) -> dict[tuple[str, str], bool]:
        """Return whether each glob matches any of `entries`, under the key `(argument, glob)`."""
        names = {name for entry in entries for name in entry.names}
        results = {}
        for glob in self._globs:
            has_match = glob in names or any(fnmatchcase(name, glob) for name in names)
            results[self._argument, glob] = has_match
        return results


def is_spectral_vector(entry: Entry) -> bool:
    """Return whether `entry` is one of the vectors of a spectral norm.

    These buffers are never averaged, because the mean of unit vectors is not a unit vector.
    """
    if not entry.is_buffer:
        return False
    _, key = entry.slots[0]
    return module_internals.is_spectral_vector(entry.owners[0], key)


def _layer_has_parameters(entry: Entry) -> bool:
    parameters = module_internals.parameters(entry.owners[0])
    return any(parameter is not None for parameter in parameters.values())


class Selection:
    """The rule that says which of a model's tensors are averaged.

    The filters *allow* a tensor if it passes them, whether or not it is frozen. They *pick* a
    tensor if it is allowed and is to be tracked now.

    Args:
        include: The parameters to average. None is those that require grad.
        exclude: The parameters and buffers to leave out.
        buffers: The buffers to average. None is the running statistics of the averaged layers, or
            no buffer if there is a teacher.
        has_teacher: Whether the average was given a `target`.

    Attributes:
        reserved: The names of the model's tensors that a teacher writes, when the teacher is inside
            the model. They are never tracked.
    """

    def __init__(
        self,
        include: Filter | None,
        exclude: Filter | None,
        buffers: Filter | None,
        has_teacher: bool,
    ) -> None:
        self._has_teacher = has_teacher
        self._uses_default_buffers = buffers is None
        self._picks_by_requires_grad = include is None
        self._include = _Matcher("include", include)
        self._exclude = _Matcher("exclude", exclude)
        self._buffers = _Matcher("buffers", buffers)
        self.reserved: frozenset[str] = frozenset()

    def reserve(self, names: Iterable[str]) -> None:
        """Add `names` to `reserved`, so that these tensors are never picked."""
        self.reserved = self.reserved.union(names)

    def is_default_statistic(self, entry: Entry) -> bool:
        """Return whether `entry` is a running statistic that goes with its layer's parameters.

        That is the rule for running means and variances when `buffers` is left out.
        """
        return self._uses_default_buffers and entry.persistent and bool(entry.statistic_of)

    def allows(self, entry: Entry) -> bool:
        """Return whether `entry` is picked, or would be picked if it were not frozen."""
        if entry.name in self.reserved or not tensors.is_inexact(entry.tensor.dtype):
            return False
        return self._is_included(entry) and not self._exclude.matches(entry)

    def _is_included(self, entry: Entry) -> bool:
        """Return whether `include` or `buffers` asks for `entry`. `exclude` may still remove it."""
        if self.is_default_statistic(entry):
            return self._includes_statistic(entry)
        if entry.is_buffer:
            return (
                entry.persistent and self._buffers.matches(entry) and not is_spectral_vector(entry)
            )
        return self._picks_by_requires_grad or self._include.matches(entry)

    def _includes_statistic(self, entry: Entry) -> bool:
        """Return whether a running statistic belongs to a layer that the filters allow."""
        # If the layer has no parameters, `statistic_of` has those of a module above it, which may
        # belong to other layers. So a given `include` must also match the statistic's own name.
        needs_name_match = not self._picks_by_requires_grad and not _layer_has_parameters(entry)
        if needs_name_match and not self._include.matches(entry):
            return False
        return any(map(self.allows, entry.statistic_of))

    def waits_for_unfreezing(self, entry: Entry) -> bool:
        """Return whether `entry` counts as frozen, which keeps the filters from picking it.

        Such an entry is tracked only once it is unfrozen, or if a loaded average has it. With
        `include`, no parameter counts as frozen. A running statistic counts as frozen while none of
        its parameters is picked, and always if there is a teacher.
        """
        if self.is_default_statistic(entry):
            return self._has_teacher or not any(map(self.picks, entry.statistic_of))
        return self._picks_by_requires_grad and not entry.is_buffer and not entry.requires_grad

    def picks(self, entry: Entry) -> bool:
        """Return whether `entry` is to be tracked now."""
        return not self.waits_for_unfreezing(entry) and self.allows(entry)

    def matches(self, scan: Scan) -> dict[tuple[str, str], bool]:
        """Return, for each `(argument, glob)`, whether it matches a tensor of the right kind."""
        parameters = [entry for entry in scan.entries if not entry.is_buffer]
        buffers = [entry for entry in scan.entries if entry.is_buffer and entry.persistent]
        return (
            self._include.check_globs(parameters)
            | self._exclude.check_globs(scan.entries)
            | self._buffers.check_globs(buffers)
        )


def require_matches(
    matches: Mapping[tuple[str, str], bool], names: Iterable[str], tracks_any: bool
) -> None:
    """Raise if a glob matches nothing or no tensor is picked. A filter is then likely misspelt.

    Args:
        matches: The result of `Selection.matches`, for the whole model.
        names: The names of the whole model's tensors, for the error message.
        tracks_any: Whether the filters pick at least one tensor.
    """
    for (argument, glob), has_match in matches.items():
        if not has_match:
            raise ValueError(
                f"{argument}={glob!r} matches no {_KIND_BY_ARGUMENT[argument]}. A glob must match "
                f"a whole name of the bare model, whose names are: {listing(names)}."
            )
    if not tracks_any:
        raise ValueError(
            "There is nothing to average: no floating-point parameter requires grad and "
            'passes the filters. Pass include="*" to take frozen parameters too.'
        )
