"""A gloo group of our own between the ranks of a training group: opening it, and closing it.

[Note: the connection]
This note continues [Note: a collective call], and adds three words:

- The *store* is the training group's key-value store. It works when the connection does not, so
  the ranks use it to agree on opening and closing.
- A *meeting* is a barrier through the store. Meetings are numbered. Each gets one *verdict*, "met"
  or "missed", which is the same for all ranks.
- A *purpose* names one of a training group's connections. Ordinary calls use "foreground", the
  background thread uses "background", and a `Poll` uses "poll". So the exchanges of one purpose
  never get between the exchanges of another.

Why we have a group of our own. On it, a slow disk never trips NCCL's watchdog, and background work
never meets FSDP's collectives. It connects only the pairs of ranks that we use: rank 0 with each
other rank, the ring of an all-reduce, and the tree of a broadcast. (torch 2.7 connects all pairs.)

Opening. The ranks meet, check their limits on file descriptors, meet, connect, and meet again. A
rank writes any failure to the store, and all ranks read it after the next meeting. So either every
rank gets a group, or every rank raises.

Closing. A rank closes the connection by dropping its gloo group, which closes its sockets, just as
the death of its process would. A rank that waits for it then fails at once, and closes too.

Reconnecting. A socket does not show why it was closed. So a rank that closes for a reason of its
own, and lives on, *promises to return* by setting a key in the store. Another rank may find the
connection broken only at the start of its next call. If there is a promise, that rank opens a new
connection and goes on. If there is none, it assumes that a rank has ended, and raises at once.

Exiting. gloo must have no work left when the process ends, and no threads. See
`Connection.finish_or_hang_up` and `_close_at_exit`.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Protocol
from weakref import WeakKeyDictionary, finalize, ref

import torch
import torch.distributed as dist

from .._base.messages import cause
from .._process import descriptor_limit, forks
from ..errors import EMAError
from . import torch_internals

# The timeout of an exchange inside a call. A rank that dies closes its sockets, so no timeout is
# needed to notice that. This one only has to outlast the slowest write.
LONG_TIMEOUT = timedelta(hours=24)
# The timeout for connecting. The ranks have just met through the store, so connecting is quick if
# it works at all. gloo waits five times as long as it is told.
CONNECT_TIMEOUT = timedelta(seconds=10)
# Connecting all pairs at once takes longer. Then 32 ranks get one timeout, 64 get two, and so on.
_RANKS_PER_CONNECT_TIMEOUT = 32
# How long a rank that raises a refusal waits to learn that the others raise too. The ranks raise a
# shared refusal straight after an exchange, and so at nearly the same moment.
REFUSAL_TIMEOUT = timedelta(seconds=20)
# How long a process that is ending waits for the others' part of an exchange that it has begun.
EXIT_TIMEOUT = timedelta(seconds=3)

# gloo matches a send to a receive by a tag. All messages have the first tag, and none the second.
MESSAGE_TAG = 0
_UNUSED_TAG = 1
# The descriptors that every rank needs for the ring, the tree and our files. Rank 0 also needs a
# socket for each rank.
_SPARE_DESCRIPTORS = 64


class RanksAbsent(EMAError):
    """Some ranks have ended, or did not come within the training group's timeout."""


class Wait(Protocol):
    """A function that waits for the end of one exchange, and may be called only once.

    It raises `EMAError` if the exchange fails or times out.
    """

    def __call__(self, timeout: timedelta = LONG_TIMEOUT) -> None: ...


class Connection:
    """One rank's end of a connection, which the first call that needs it opens.

    See [Note: the connection].

    Attributes:
        rank: This rank's number in the training group.
        size: The number of ranks in the training group.
        training_device_types: The types of device whose tensors the training group can send.
        entry_timeout: The training group's timeout. A rank waits this long for the others to
            enter a call.
        group: Our gloo group, or None while the connection is closed.
        open_loops: For each loop that this rank has entered, a function that leaves the loop
            without waiting. See [Note: leaving a loop early].
        unanswered: The all-reduces that this rank has begun and not waited for, oldest first.
            The next call, or the exit, finishes them and the `open_loops`.
    """

    def __init__(self, training: dist.ProcessGroup, purpose: str) -> None:
        facts = torch_internals.group_facts(training)
        self.rank = training.rank()
        self.size = training.size()
        self.training_device_types = facts.device_types
        self.entry_timeout = facts.timeout
        self.group: dist.ProcessGroup | None = None
        self.open_loops: list[Callable[[], None]] = []
        self.unanswered: list[Wait] = []
        self._store = dist.PrefixStore(f"fsdp_ema/{purpose}", facts.store)
        # The number of the latest meeting. Every key in the store begins with it, so that a new
        # connection never reads the keys of an old one.
        self._meeting = 0
        self._refusal_count = 0  # since the connection was opened

    def open(self) -> None:
        """Collective. Set `group` on every rank, or else raise on every rank."""
        try:
            self._meet()
            gloo_store = dist.PrefixStore(f"{self._meeting}/gloo", self._store)
            self._reserve_descriptors(gloo_store)

            self._meet()
            group = None
            if not gloo_store.check(["failure"]):
                group = self._connect(gloo_store)

            self._meet()
            failure = None
            if gloo_store.check(["failure"]):
                failure = gloo_store.get("failure").decode()
        except RuntimeError as error:  # the rank that served the store has ended
            raise RanksAbsent(f"The ranks cannot reach their store: {cause(error)}") from error
        if failure:
            raise EMAError(f"gloo cannot connect the ranks. {failure}")
        self._refusal_count = 0
        self.group = group

    def _meet(self) -> None:
        """Wait for all ranks through the store, and raise `RanksAbsent` if some do not come.

        A meeting that some ranks missed counts for none, so all ranks go on to the same next one.
        """
        # Skip the meetings that this rank has missed. They have their verdicts already.
        self._meeting += 1
        while self._store.check([f"{self._meeting}/verdict"]):
            self._meeting += 1
        verdict_key = f"{self._meeting}/verdict"

        arrived = self._store.add(f"{self._meeting}/arrived", 1)
        if arrived == self.size:
            self._store.compare_set(verdict_key, "", "met")
        # A timeout decides nothing by itself, since the last rank may come just as time is up.
        # `compare_set` writes only if there is no verdict yet, and returns the verdict that stands.
        with suppress(RuntimeError):
            self._store.wait([verdict_key], self.entry_timeout)
        verdict = self._store.compare_set(verdict_key, "", "missed")
        if verdict != b"met":
            raise RanksAbsent("Other ranks did not come to connect. Make each call on every rank.")

    def _reserve_descriptors(self, gloo_store: dist.Store) -> None:
        """Make room for this rank's sockets, or write a failure to the store.

        gloo aborts the process when it runs out of descriptors, so all ranks check beforehand.
        """
        needed = _SPARE_DESCRIPTORS
        if self.rank == 0 or not torch_internals.GLOO_CONNECTS_LAZILY:
            needed += self.size
        shortage = descriptor_limit.raise_limit_for(needed)
        if shortage:
            gloo_store.set("failure", shortage)

    def _connect(self, gloo_store: dist.Store) -> dist.ProcessGroup | None:
        """Collective. Return a connected group, or write a failure to the store and return None."""
        timeout = CONNECT_TIMEOUT
        if not torch_internals.GLOO_CONNECTS_LAZILY:
            timeout *= math.ceil(self.size / _RANKS_PER_CONNECT_TIMEOUT)
        try:
            with forks.new_sockets_kept_from_forks():
                group = torch_internals.lazy_gloo_group(gloo_store, self.rank, self.size, timeout)
                self._use_each_pair(group, 3 * timeout)
        except RuntimeError as error:
            advice = "Set GLOO_SOCKET_IFNAME to an interface that all machines share."
            # Only the first rank's failure is kept.
            gloo_store.compare_set("failure", "", f"({cause(error)[:300]}) {advice}")
            return None
        return group

    def _use_each_pair(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        """Collective. Make one exchange of each kind, so that gloo opens all of its sockets now.

        The group connects a pair of ranks at its first use. If that came later, a failure would
        show late, and a forked worker would keep the socket.
        """
        number = torch.zeros(1, device="cpu")
        if self.rank == 0:
            for rank in range(1, self.size):
                group.recv([number], rank, MESSAGE_TAG).wait(timeout)
        else:
            group.send([number], 0, MESSAGE_TAG).wait(timeout)

        # These two need the longer timeout too: the other ranks wait in them while rank 0 is still
        # taking all their connections.
        reduce_options = dist.AllreduceOptions()
        reduce_options.timeout = timeout
        broadcast_options = dist.BroadcastOptions()
        broadcast_options.timeout = timeout
        group.allreduce([number], reduce_options).wait()
        group.broadcast([number], broadcast_options).wait()

    def finish_leftovers(self, timeout: timedelta = LONG_TIMEOUT) -> bool:
        """Leave the `open_loops`, wait for the `unanswered`, and return whether all succeeded.

        `timeout` is for each exchange.
        """
        while self.open_loops:
            leave_loop = self.open_loops.pop(0)
            leave_loop()  # this may add to `unanswered`
        all_succeeded = True
        while self.unanswered:
            try:
                wait = self.unanswered.pop(0)
                wait(timeout)
            except EMAError:
                # Do not raise: the next exchange will also find out that a rank has gone.
                all_succeeded = False
        return all_succeeded

    def finish_or_hang_up(self) -> None:
        """Leave gloo with no work, whatever the other ranks do.

        gloo's destructor waits for its work, and gloo aborts the process if it still works on a
        tensor when Python ends. But the other ranks may never answer: if this rank has raised, they
        wait for it in a collective of the user's, until its process ends. So wait only briefly, and
        then make the remaining work fail.
        """
        has_finished = self.finish_leftovers(EXIT_TIMEOUT)
        if not has_finished and self.group is not None:
            self._fail_running_work(self.group)
            self.close(will_return=False)

    def _fail_running_work(self, group: dist.ProcessGroup) -> None:
        """Make the group's running all-reduces fail, by a receive that nobody answers.

        gloo cannot cancel work, but it closes all of a group's sockets if a receive times out. A
        receive from a rank that has ended fails before it can time out. So try both neighbours in
        the ring, which are the only ranks that an all-reduce waits for.
        """
        for neighbour in (self.rank - 1, self.rank + 1):
            with suppress(RuntimeError):
                buffer = torch.zeros(1, device="cpu")
                receiving = group.recv([buffer], neighbour % self.size, _UNUSED_TAG)
                receiving.wait(timedelta(milliseconds=1))

    def have_all_raised(self) -> bool:
        """Report that this rank raises a refusal, and return whether all the others soon do too.

        The ranks count themselves in the store, because a rank that does not raise may be in the
        middle of another exchange. See [Note: failing together].
        """
        if self.group is None:
            return False
        self._refusal_count += 1
        count_key = f"{self._meeting}/refusal {self._refusal_count}"
        all_raised_key = f"{count_key}/all"
        try:
            raising_ranks = self._store.add(count_key, 1)
            if raising_ranks == self.size:
                self._store.set(all_raised_key, "yes")
            self._store.wait([all_raised_key], REFUSAL_TIMEOUT)
        except RuntimeError:  # the wait timed out, or the store is gone
            return False
        return True

    def close(self, will_return: bool) -> None:
        """Drop the group, so that no rank waits for this rank. The next call opens a new one.

        With `will_return`, promise the other ranks to meet them again.
        """
        if self.group is not None and will_return:
            with suppress(RuntimeError):  # with the store gone, there is no next call
                self._store.set(self._promise_key(), "yes")
        self.group = None

    def peer_will_reconnect(self) -> bool:
        """Return whether a living rank has closed this connection and promised to return."""
        try:
            return self._store.check([self._promise_key()])
        except RuntimeError:  # the store is gone
            return False

    def _promise_key(self) -> str:
        return f"{self._meeting}/abandoned"


# The connections of each training group, by purpose.
_connections: WeakKeyDictionary[dist.ProcessGroup, dict[str, Connection]] = WeakKeyDictionary()


def connection_for(training: dist.ProcessGroup, purpose: str) -> Connection:
    """Return the training group's one connection for `purpose`, which may not be open."""
    by_purpose = _connections.setdefault(training, {})
    if purpose not in by_purpose:
        connection = by_purpose[purpose] = Connection(training, purpose)
        # At exit, finalizers run in reverse order, so the work is finished before the closing.
        finalize(connection, _close_at_exit, ref(connection))
        # This finalizer runs at exit, or earlier if `destroy_process_group()` frees the group. It
        # must not close the connection, since a background save may still be using it then.
        finalize(training, connection.finish_or_hang_up)
    return by_purpose[purpose]


def _close_at_exit(reference: ref[Connection]) -> None:
    """Close a connection that is still alive at exit, which waits for gloo's threads to end.

    A thread of gloo drops an exchange's tensors only after the wait for that exchange has returned.
    For that it needs the GIL. If Python is already ending by then, the process aborts.
    """
    connection = reference()
    if connection is not None:
        connection.close(will_return=False)
