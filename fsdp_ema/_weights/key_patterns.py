"""Finding the copies of a model among stored keys.

A *copy* is any set of keys that spell the model's names with the same text before and after each.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import NamedTuple


class Pattern(NamedTuple):
    """How the keys of one copy are made from the model's names."""

    before: str
    after: str = ""
    dots: bool = True  # latent diffusion drops them
    outer: str = ""  # the start of the model's names that a copy of a submodule lacks

    def key(self, name: str) -> str:
        name = name.removeprefix(self.outer)
        return self.before + (name if self.dots else name.replace(".", "")) + self.after

    def covers(self, key: str) -> bool:
        return key.startswith(self.before) and key.endswith(self.after)

    def __str__(self) -> str:
        return f"{self.before}*{self.after}"


def shared_starts(names: Sequence[Sequence[str]]) -> list[str]:
    """For names that all start with "net.encoder.", these are "", "net." and "net.encoder."."""
    paths = [name.split(".")[:-1] for tied in names for name in tied]
    starts = [""]
    for words in zip(*paths, strict=False):
        if len(set(words)) > 1:
            break
        starts.append(f"{starts[-1]}{words[0]}.")
    return starts


def _candidates(
    keys: Collection[str], first_names: Sequence[str], bare: Pattern
) -> Iterator[Pattern]:
    """Each key that contains the first tensor's name suggests the text around all names."""
    for name in first_names:
        spelled = bare.key(name)
        for key in keys:
            at = f".{key}.".rfind(f".{spelled}.")
            if at >= 0:
                yield bare._replace(before=key[:at], after=key[at + len(spelled) :])


def copies(
    keys: Collection[str], names: Sequence[Sequence[str]], outers: Sequence[str] = ("",)
) -> list[Pattern]:
    """The patterns under which `keys` have every tensor, by one of its tied `names`.

    `outers` are the starts of the names that a copy may lack, since it is of a submodule.
    """
    # Patterns that lead to the same keys are one copy.
    found: dict[frozenset[str], Pattern] = {}
    for outer, dots in product(outers, (True, False)):
        for pattern in _candidates(keys, names[0], Pattern("", "", dots, outer)):
            used: set[str] = set()
            for tied in names:
                present = [key for key in map(pattern.key, tied) if key in keys]
                if not present:
                    break
                used.update(present)
            else:
                found.setdefault(frozenset(used), pattern)
    return list(found.values())
