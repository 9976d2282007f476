"""Entering a collective call, with an error if a rank is missing or makes another call."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from .._base.arguments import Group
from ..errors import EMAError
from .connection import Connection, RanksAbsent, side_group_for
from .ranks import LostContact, Ranks
from .watchdog import warning_if_late


def _enter(ranks: Ranks, connection: Connection, name: str) -> list[tuple[list[int], str]]:
    """The calls that the ranks have entered."""
    while True:
        if connection.group is None:
            connection.open()
        began = time.monotonic()
        try:
            calls = ranks.distinct(name, connection.entry_timeout)
        except LostContact:
            # A rank that only saw another one go must not promise to return: the remaining ranks
            # would take the dead one for alive, and wait for it.
            timed_out = time.monotonic() - began >= connection.entry_timeout.total_seconds()
            can_reconnect = connection.group is not None and connection.peer_will_reconnect()
            connection.close(will_return=timed_out)
            if not can_reconnect:
                raise RanksAbsent from None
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
    connection = side_group_for(training, purpose)
    ranks = Ranks(connection, training)
    advice = "It is collective: every rank must make it, in the same order."
    with ranks.disconnecting_on_error():
        try:
            with warning_if_late(name, connection.rank):
                connection.finish_unfinished()
                (_, first), *others = _enter(ranks, connection, name)
        except RanksAbsent:
            raise EMAError(
                f"{name}() was called on rank {connection.rank}, but other ranks have ended or "
                f"did not call it within {connection.entry_timeout.total_seconds():g} s. {advice}"
            ) from None
        if others:
            (rank, *_), other = others[0]
            raise EMAError(f"Rank 0 called {first}(), but rank {rank} called {other}(). {advice}")
        yield ranks
