"""The exception that the package raises, and the wording that its messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class EMAError(RuntimeError):
    """A call that cannot be done right. The message gives the cause and the fix."""


class NewerFormat(EMAError):
    """Stored by a later release. Unlike damage, this is never passed over."""


def listing(names: Iterable[object], most: int = 5) -> str:
    """The first few of `names`, and how many more there are."""
    names = list(names)
    shown = ", ".join(map(str, names[:most])) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def nearest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the closest of the `known` words, and lists them all."""
    known = list(known)
    (best,) = get_close_matches(str(word), known, n=1, cutoff=0) or ["nothing"]
    return f"Did you mean {best!r}? Known: {listing(known, len(known))}."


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
