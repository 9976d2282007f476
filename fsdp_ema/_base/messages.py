"""The wording that error messages share: lists of names, spelling hints and causes."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from ..errors import EMAError


def listing(names: Iterable[object], most: int = 5) -> str:
    """Return up to `most` of `names` as text, as in "a, b and 3 more", or "none"."""
    names = list(names)
    # Unlike `str`, `format` hides the password in a `Url`.
    shown = ", ".join(map(format, names[:most]))
    if not shown:
        shown = "none"
    if len(names) <= most:
        return shown
    return f"{shown} and {len(names) - most} more"


def stable_repr(value: object) -> str:
    """Return `repr(value)` without memory addresses, which differ in every process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def guess(word: object, known: Iterable[str]) -> str:
    """Return "Did you mean ...? " if `word` misspells or abbreviates a `known` word, or else ""."""
    meant = _word_meant_by(str(word).lower(), list(known))
    if meant is None:
        return ""
    return f"Did you mean {meant!r}? "


def _word_meant_by(word: str, known: list[str]) -> str | None:
    """Return the `known` word that is closest to `word`, or else the only one that it begins."""
    # Compare only words of about the same length. A longer word that contains a known word, as
    # "min_decay" contains "decay", has a meaning of its own.
    of_similar_length = [each for each in known if abs(len(each) - len(word)) <= 2]
    close_matches = get_close_matches(word, of_similar_length, cutoff=0.8)
    if close_matches:
        return close_matches[0]
    if len(word) > 3:
        completions = [each for each in known if each.startswith(word)]
        if len(completions) == 1:
            return completions[0]
    return None


def nearest(word: object, known: Iterable[str]) -> str:
    """Return the hint of `guess`, followed by a list of all the `known` words."""
    known = list(known)
    return f"{guess(word, known)}Known: {listing(known, len(known))}."


def _os_error_behind(error: BaseException) -> OSError | None:
    """Return the first `OSError` among `error` and the chain of errors that led to it."""
    link: BaseException | None = error
    while link is not None and not isinstance(link, OSError):
        link = link.__cause__ or link.__context__
    return link


def cause(error: BaseException) -> str:
    """Return one line on what went wrong, for use inside another message.

    An `EMAError` gives its message as it is. Any other error gives its type and message, or those
    of the operating system's error behind it.
    """
    if isinstance(error, EMAError):
        return str(error)
    # Prefer the OSError: torch.save reports a full disk as "unexpected pos", and has the OSError
    # only as its context.
    os_error = _os_error_behind(error)
    if os_error:
        error = os_error
    one_line = " ".join(str(error).split())
    return f"{type(error).__name__}: {one_line}"
