"""Entering a collective call, with an error if a rank is missing or makes another call.

[Note: a collective call]
- A *collective call* is a call of this package that all ranks must make, in the same order, such as
  `checkpoint.save`. A helper whose docstring begins with "Collective." has the same rule.
- The *training group* is the user's process group: `process_group=`, or else the default group.
- A *connection* is a gloo group of our own, between the ranks of a training group.
- An *exchange* is one operation on a connection: a send, a receive, a broadcast or an all-reduce.

A collective call looks like this:

    with collective.call("checkpoint.save", process_group) as ranks:
        result = ranks.together(local_step, "save the state")
        results = ranks.gather(result)

On each rank, `call` goes through four steps:

1. It finishes what earlier calls have left on the connection: a stream's loop that is still open,
   and all-reduces that this rank began but did not wait for. All ranks have then made the same
   number of exchanges. See [Note: leaving a loop early] and [Note: polling].
2. It opens the connection, if that is not open. See [Note: the connection].
3. It compares the name of the call with the other ranks. This exchange waits only as long as the
   training group's timeout. If a rank is missing or makes another call, the ranks that came raise.
   `watchdog.py` logs a warning if steps 1 to 3 take long.
4. It runs the block, with a `Ranks` for the exchanges. These wait up to `LONG_TIMEOUT`, because a
   rank may be busy with a slow write. A failure does not leave any rank waiting for that long: see
   [Note: failing together].

With no training group, or a group of one rank, there is no connection and only the block runs.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch.distributed as dist

from .._base.arguments import Group
from ..errors import EMAError
from .connection import Connection, RanksAbsent, connection_for
from .ranks import LostContact, Ranks
from .watchdog import warning_if_late

_ADVICE = "It is collective: every rank must make it, in the same order."

# A value for `process_group=` with which this rank makes the call alone, whatever other ranks the
# job has. A real group of one rank would have to be made by all ranks together.
THIS_RANK_ALONE = cast(Group, object())


def _training_group(name: str, process_group: Group) -> Group:
    """Return `process_group`, or else the default group. Return None if this rank is alone."""
    if process_group is THIS_RANK_ALONE:
        return None
    if process_group is None:
        return dist.group.WORLD if dist.is_initialized() else None
    # On a rank outside the new group, `new_group` returns a number in place of a group.
    if not isinstance(process_group, dist.ProcessGroup):
        raise ValueError(
            f"process_group must be None or a group that this rank is in, not {process_group!r}. "
            f"Only the group's own ranks call {name}()."
        )
    return process_group


def _exchange_call_names(
    ranks: Ranks, connection: Connection, name: str
) -> list[tuple[list[int], str]]:
    """Collective. Return `(holders, name)` for each different call that the ranks are in.

    `holders` lists the ranks that are in that call. Rank 0's call comes first.

    Open the connection if needed, and again if another rank has closed it and promised to return.
    Raise `RanksAbsent` if a rank has ended, or does not come in time.
    """
    while True:
        if connection.group is None:
            connection.open()
        began = time.monotonic()
        try:
            return ranks.distinct(name, connection.entry_timeout)
        except LostContact:
            waited = time.monotonic() - began
            timed_out = waited >= connection.entry_timeout.total_seconds()
            # Ask before `close`, which may record this rank's own promise under the same key.
            can_reconnect = connection.group is not None and connection.peer_will_reconnect()
            # Promise to return only after a timeout. If this rank only saw another rank go, a
            # promise would make the remaining ranks take the dead rank for alive, and wait for it.
            connection.close(will_return=timed_out)
            if not can_reconnect:
                raise RanksAbsent from None


def _enter(ranks: Ranks, connection: Connection, name: str) -> None:
    """Collective. Wait until every rank is in the call `name`, or raise."""
    try:
        with warning_if_late(name, connection.rank):
            connection.finish_leftovers()
            calls = _exchange_call_names(ranks, connection, name)
    except RanksAbsent:
        raise EMAError(
            f"{name}() was called on rank {connection.rank}, but other ranks have ended or "
            f"did not call it within {connection.entry_timeout.total_seconds():g} s. {_ADVICE}"
        ) from None
    if len(calls) > 1:
        _, first_name = calls[0]
        other_ranks, other_name = calls[1]
        raise EMAError(
            f"Rank 0 called {first_name}(), but rank {other_ranks[0]} called {other_name}(). "
            f"{_ADVICE}"
        )


@contextmanager
def call(name: str, process_group: Group, purpose: str = "foreground") -> Iterator[Ranks]:
    """Enter a collective call once every rank has, and yield its `Ranks`.

    See [Note: a collective call].

    Args:
        name: The name of the call, which the ranks compare and errors show.
        process_group: The ranks that make the call. None stands for the default group.
        purpose: Which of the training group's connections to use. See [Note: the connection].
    """
    training = _training_group(name, process_group)
    if training is None or training.size() == 1:
        yield Ranks()
        return
    connection = connection_for(training, purpose)
    ranks = Ranks(connection, training)
    with ranks.disconnecting_on_error():
        _enter(ranks, connection, name)
        yield ranks
