"""`include`, `exclude` and `buffers`: which of a model's tensors are averaged."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor

from .._base import tensors
from ..errors import listing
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

    def __call__(self, entry: Entry) -> bool:
        if self.test:
            return any(self.test(name, entry.tensor) for name in entry.names)
        return any(fnmatchcase(name, glob) for name in entry.names for glob in self.globs)

    def matches(self, entries: Iterable[Entry]) -> dict[tuple[str, str], bool]:
        names = [name for entry in entries for name in entry.names]
        return {
            (self.argument, glob): any(fnmatchcase(name, glob) for name in names)
            for glob in self.globs
        }


class Selection:
    """Which of a model's tensors the filters pick."""

    def __init__(
        self, include: Filter | None, exclude: Filter | None, buffers: Filter | None
    ) -> None:
        self._by_grad = include is None
        self._include = _Matcher("include", include)
        self._exclude = _Matcher("exclude", exclude)
        self._buffers = _Matcher("buffers", buffers)
        # Tensors of the model that a target writes. They are never tracked.
        self.reserved: set[str] = set()

    def allows(self, entry: Entry) -> bool:
        """Whether `entry` is picked, or would be if it were not frozen."""
        if entry.name in self.reserved or not tensors.is_inexact(entry.tensor.dtype):
            return False
        if entry.is_buffer:
            picked = entry.persistent and self._buffers(entry)
        else:
            picked = self._by_grad or self._include(entry)
        return picked and not self._exclude(entry)

    def held_back(self, entry: Entry) -> bool:
        """Whether `entry` waits to be unfrozen."""
        return self._by_grad and not entry.is_buffer and not entry.requires_grad

    def picks(self, entry: Entry) -> bool:
        return not self.held_back(entry) and self.allows(entry)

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
