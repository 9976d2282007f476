"""Entering a collective call, with an error if a rank is missing or makes another call."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from .._base.arguments import Group
from ..errors import EMAError
from . import connection
from .connection import Absent, Connection
from .ranks import LostContact, Ranks


def _enter(ranks: Ranks, line: Connection, name: str) -> list[tuple[list[int], str]]:
    """The calls that the ranks have entered."""
    while True:
        if line.group is None:
            line.open()
        began = time.monotonic()
        try:
            calls = ranks.distinct(name, line.entry_timeout)
        except LostContact:
            # A rank that only saw another one go must not promise to return: the remaining ranks
            # would take the dead one for alive, and wait for it.
            timed_out = time.monotonic() - began >= line.entry_timeout.total_seconds()
            can_reconnect = line.group is not None and line.was_closed_by_the_living()
            line.close(will_return=timed_out)
            if not can_reconnect:
                raise Absent from None
        else:
            return calls


@contextmanager
def call(name: str, process_group: Group, purpose: str = "foreground") -> Iterator[Ranks]:
    """Enter the collective call `name`, once every rank of the group has."""
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise ValueError(
            f"process_group must be None or a group that this rank is in, not {process_group!r}. "
            f"Only the group's own ranks call {name}()."
        )
    training = process_group or (dist.group.WORLD if dist.is_initialized() else None)
    if training is None or training.size() == 1:
        yield Ranks()
        return
    line = connection.beside(training, purpose)
    line.finish_unfinished()
    ranks = Ranks(line, training)
    advice = "It is collective: every rank must make it, in the same order."
    with ranks.in_step():
        try:
            (_, first), *others = _enter(ranks, line, name)
        except Absent:
            raise EMAError(
                f"{name}() was called on rank {line.rank}, but other ranks have ended or did not "
                f"call it within {line.entry_timeout.total_seconds():g} s. {advice}"
            ) from None
        if others:
            (rank, *_), other = others[0]
            raise EMAError(f"Rank 0 called {first}(), but rank {rank} called {other}(). {advice}")
        yield ranks
