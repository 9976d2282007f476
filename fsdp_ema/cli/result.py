"""`Result`: what each subcommand returns to `main`."""

from typing import NamedTuple


class Result(NamedTuple):
    """The output and the exit status of a subcommand."""

    text: str  # for stdout; nothing is printed if it is empty
    status: int = 0
