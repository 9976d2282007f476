"""`include`, `exclude` and `buffers`: which of a model's tensors are averaged."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor

from ..._base.messages import listing
from ..torch import module_internals, tensors
from .scan import Entry, Scan

Filter = str | Sequence[str] | Callable[[str, Tensor], bool]

_KINDS = {"include": "parameter", "exclude": "parameter or buffer", "buffers": "persistent buffer"}


class _Matcher:
    def __init__(self, argument: str, given: Filter | None) -> None:
        self.argument = argument
        self.test = given if callable(given) else None
        globs = (
            [] if given is None or callable(given) else [given] if isinstance(given, str) else given
        )
        if not isinstance(globs, Sequence) or not all(isinstance(glob, str) for glob in globs):
            raise ValueError(
                f'{argument} must be a glob such as "blocks.*", a list of globs, or a function '
                f"(name, tensor) -> bool, not {given!r}."
            )
        self.globs = list(globs)
        # Plain names are looked up, so that thousands of them take no longer than a few.
        self._patterns = {glob for glob in globs if not set(glob).isdisjoint("*?[")}
        self._names = set(globs)

    def __call__(self, entry: Entry) -> bool:
        if self.test:
            return any(self.test(name, entry.tensor) for name in entry.names)
        if not self._names.isdisjoint(entry.names):
            return True
        return any(fnmatchcase(name, glob) for name in entry.names for glob in self._patterns)

    def matches(self, entries: Iterable[Entry]) -> dict[tuple[str, str], bool]:
        names = {name for entry in entries for name in entry.names}
        return {
            (self.argument, glob): glob in names or any(fnmatchcase(name, glob) for name in names)
            for glob in self.globs
        }


def is_spectral_vector(entry: Entry) -> bool:
    """The mean of spectral norm's vectors is no unit vector, so they are never averaged."""
    return entry.is_buffer and module_internals.is_spectral_vector(
        entry.owners[0], entry.slots[0][1]
    )


def _layer_has_parameters(entry: Entry) -> bool:
    return any(each is not None for each in module_internals.parameters(entry.owners[0]).values())


class Selection:
    """Which of a model's tensors the filters pick."""

    def __init__(
        self,
        include: Filter | None,
        exclude: Filter | None,
        buffers: Filter | None,
        has_teacher: bool,
    ) -> None:
        self._has_teacher = has_teacher
        self._takes_statistics = buffers is None
        self._by_grad = include is None
        self._include = _Matcher("include", include)
        self._exclude = _Matcher("exclude", exclude)
        self._buffers = _Matcher("buffers", buffers)
        # Tensors of the model that a teacher writes. They are never tracked.
        self.reserved: frozenset[str] = frozenset()

    def reserve(self, names: Iterable[str]) -> None:
        self.reserved = self.reserved.union(names)

    def is_default_statistic(self, entry: Entry) -> bool:
        """With `buffers` left out, a layer's running statistics go with its parameters."""
        return self._takes_statistics and entry.persistent and bool(entry.statistic_of)

    def allows(self, entry: Entry) -> bool:
        """Whether `entry` is picked, or would be if it were not frozen."""
        if entry.name in self.reserved or not tensors.is_inexact(entry.tensor.dtype):
            return False
        if self.is_default_statistic(entry):
            # A layer with no parameters is told apart from its neighbours by its own name.
            is_named = self._by_grad or _layer_has_parameters(entry) or self._include(entry)
            picked = is_named and any(map(self.allows, entry.statistic_of))
        elif entry.is_buffer:
            picked = entry.persistent and self._buffers(entry) and not is_spectral_vector(entry)
        else:
            picked = self._by_grad or self._include(entry)
        return picked and not self._exclude(entry)

    def waits_for_unfreezing(self, entry: Entry) -> bool:
        """Whether `entry` is tracked only once it is unfrozen, or if a loaded average has it."""
        if self.is_default_statistic(entry):
            return self._has_teacher or not any(map(self.picks, entry.statistic_of))
        return self._by_grad and not entry.is_buffer and not entry.requires_grad

    def picks(self, entry: Entry) -> bool:
        return not self.waits_for_unfreezing(entry) and self.allows(entry)

    def matches(self, scan: Scan) -> dict[tuple[str, str], bool]:
        """For each argument and glob, whether it matches a tensor of the kind that it is for."""
        entries = scan.entries
        return (
            self._include.matches(e for e in entries if not e.is_buffer)
            | self._exclude.matches(entries)
            | self._buffers.matches(e for e in entries if e.is_buffer and e.persistent)
        )


def require_matches(
    matches: Mapping[tuple[str, str], bool], names: Iterable[str], tracks_any: bool
) -> None:
    """Refuse filters that are most likely misspelt. `names` are the whole model's."""
    for (argument, glob), matched in matches.items():
        if not matched:
            raise ValueError(
                f"{argument}={glob!r} matches no {_KINDS[argument]}. A glob must match a whole "
                f"name of the bare model, whose names are: {listing(names)}."
            )
    if not tracks_any:
        raise ValueError(
            "There is nothing to average: no floating-point parameter requires grad and "
            'passes the filters. Pass include="*" to take frozen parameters too.'
        )
