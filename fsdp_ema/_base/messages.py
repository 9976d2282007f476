"""The wording that error messages share: lists of names, spelling hints and causes."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from ..errors import EMAError


def listing(names: Iterable[object], most: int = 5) -> str:
    """The first few of `names`, and how many more there are."""
    names = list(names)
    shown = ", ".join(map(format, names[:most])) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def stable_repr(value: object) -> str:
    """Return `repr(value)` without memory addresses, which differ in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def guess(word: object, known: Iterable[str]) -> str:
    """A question that offers the `known` word of which `word` is a misspelling, or else ''."""
    word, known = str(word).lower(), list(known)
    # A longer word that contains a known one, such as min_decay, has a meaning of its own.
    alike = [each for each in known if abs(len(each) - len(word)) <= 2]
    found = get_close_matches(word, alike, cutoff=0.8)
    found = found[:1] or [each for each in known if len(word) > 3 and each.startswith(word)]
    return f"Did you mean {found[0]!r}? " if len(found) == 1 else ""


def nearest(word: object, known: Iterable[str]) -> str:
    """`guess`, and a list of all the `known` words."""
    known = list(known)
    return f"{guess(word, known)}Known: {listing(known, len(known))}."


def cause(error: BaseException) -> str:
    """One line on what went wrong, from the operating system's error if there is one behind it."""
    if isinstance(error, EMAError):
        return str(error)
    # torch.save reports a full disk as "unexpected pos", with the OSError only as its context.
    link: BaseException | None = error
    while link is not None and not isinstance(link, OSError):
        link = link.__cause__ or link.__context__
    error = link or error
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
