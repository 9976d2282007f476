"""A gloo group of our own beside a training group.

On it, a slow disk never trips NCCL's watchdog, and background work never meets FSDP's collectives.
It connects only the pairs of ranks that it uses: rank 0 with each other, a ring and a tree.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol
from weakref import WeakKeyDictionary, finalize

import torch
import torch.distributed as dist

from .._base.messages import cause
from .._process import descriptor_limit, forks
from ..errors import EMAError
from . import torch_internals

# A rank that dies closes its sockets, so this only has to outlast the slowest write.
LONG_TIMEOUT = timedelta(hours=24)
# The ranks have just met through the store, so connecting is quick if it works at all. gloo waits
# five times as long as it is told.
CONNECT_TIMEOUT = timedelta(seconds=10)
# The ranks raise a shared refusal straight after an exchange, and so at nearly the same moment.
REFUSAL_TIMEOUT = timedelta(seconds=20)
# How long a process that is ending waits for the others' part of an exchange that it has begun.
EXIT_TIMEOUT = timedelta(seconds=3)
# No message is ever sent with this tag.
_UNUSED_TAG = 1
# Rank 0 takes a socket for each rank. This leaves room for the ring, the tree and our files.
_SPARE_DESCRIPTORS = 64


class RanksAbsent(EMAError):
    """Some ranks did not come within the training group's timeout."""


class Wait(Protocol):
    """Waits for the end of an exchange, once. It raises `EMAError` if the exchange fails."""

    def __call__(self, timeout: timedelta = LONG_TIMEOUT) -> None: ...


class Connection:
    """Between the ranks of one training group. It is opened by the first call that needs it."""

    def __init__(self, training: dist.ProcessGroup, purpose: str) -> None:
        store, self.training_device_types, self.entry_timeout = torch_internals.group_facts(
            training
        )
        # What earlier calls have left for the next call, or the exit, to finish.
        self.open_loops: list[Callable[[], None]] = []  # each leaves one loop, and does not wait
        self.unanswered: list[Wait] = []  # all-reduces that this rank has begun
        self.rank, self.size = training.rank(), training.size()
        self.group: dist.ProcessGroup | None = None
        self._store = dist.PrefixStore(f"fsdp_ema/{purpose}", store)
        self._meetings = self._refusals = 0

    def _meet(self) -> None:
        """Wait for all ranks through the store. A meeting that some missed counts for none."""
        self._meetings += 1
        while self._store.check([f"{self._meetings}/verdict"]):
            self._meetings += 1
        verdict = f"{self._meetings}/verdict"
        if self._store.add(f"{self._meetings}/arrived", 1) == self.size:
            self._store.compare_set(verdict, "", "met")
        with suppress(RuntimeError):  # the last rank may come just as time is up: the store decides
            self._store.wait([verdict], self.entry_timeout)
        if self._store.compare_set(verdict, "", "missed") != b"met":
            raise RanksAbsent("Other ranks did not come to connect. Make each call on every rank.")

    def open(self) -> None:
        """Collective. Afterwards `group` is set on every rank, or else all raise."""
        try:
            self._meet()
            own = dist.PrefixStore(f"{self._meetings}/gloo", self._store)
            # gloo aborts the process when it runs out of descriptors, so all ranks check first.
            if shortage := descriptor_limit.raise_limit_for(
                (0 if self.rank else self.size) + _SPARE_DESCRIPTORS
            ):
                own.set("failure", shortage)
            self._meet()
            group = None if own.check(["failure"]) else self._connect(own)
            self._meet()
            failure = own.get("failure").decode() if own.check(["failure"]) else None
        except RuntimeError as error:  # the rank that served the store has ended
            raise RanksAbsent(f"The ranks cannot reach their store: {cause(error)}") from error
        if failure:
            raise EMAError(f"gloo cannot connect the ranks. {failure}")
        self.group, self._refusals = group, 0

    def _connect(self, store: dist.Store) -> dist.ProcessGroup | None:
        try:
            with forks.kept_from_forks():
                group = torch_internals.lazy_gloo_group(
                    store, self.rank, self.size, CONNECT_TIMEOUT
                )
                self._use_each_pair(group)
        except RuntimeError as error:
            advice = "Set GLOO_SOCKET_IFNAME to an interface that all machines share."
            store.compare_set("failure", "", f"({cause(error)[:300]}) {advice}")
            return None
        return group

    def _use_each_pair(self, group: Any) -> None:
        """Connect now, or a failure would show late, and a forked worker would keep the socket."""
        timeout, number = 3 * CONNECT_TIMEOUT, torch.zeros(1, device="cpu")
        if self.rank:
            group.send([number], 0, 0).wait(timeout)
        for rank in range(1, self.size) if self.rank == 0 else ():
            group.recv([number], rank, 0).wait(timeout)
        reducing, broadcasting = dist.AllreduceOptions(), dist.BroadcastOptions()
        # The others wait here while rank 0 takes all their connections.
        reducing.timeout = broadcasting.timeout = timeout
        group.allreduce([number], reducing).wait()
        group.broadcast([number], broadcasting).wait()

    def finish_unfinished(self, timeout: timedelta = LONG_TIMEOUT) -> bool:
        """Leave the open loops, wait for the unanswered exchanges, and tell if all succeeded."""
        while self.open_loops:
            self.open_loops.pop(0)()
        all_succeeded = True
        while self.unanswered:
            try:
                self.unanswered.pop(0)(timeout)
            except EMAError:  # the next call finds out too that a rank has gone
                all_succeeded = False
        return all_succeeded

    def finish_or_hang_up(self) -> None:
        """Leave gloo with no work, whatever the other ranks do.

        gloo's destructor waits for its work, and gloo aborts the process if it still works on a
        tensor when Python ends. But the others may never answer: if this rank has raised, they
        wait for it in a collective of the user's, until its process ends.
        """
        if not self.finish_unfinished(EXIT_TIMEOUT) and self.group is not None:
            self._fail_running_work(self.group)
            self.close(will_return=False)

    def _fail_running_work(self, group: Any) -> None:
        """gloo cannot cancel work, but it closes all of a group's sockets if a receive times out.

        A receive from a rank that has ended fails before it can time out. So try both neighbours
        in the ring, which are the only ranks that an all-reduce waits for.
        """
        for neighbour in (self.rank - 1, self.rank + 1):
            with suppress(RuntimeError):
                nothing = torch.zeros(1, device="cpu")
                receiving = group.recv([nothing], neighbour % self.size, _UNUSED_TAG)
                receiving.wait(timedelta(milliseconds=1))

    def have_all_raised(self) -> bool:
        """From a rank that is raising a refusal: whether all the others soon do that too."""
        if self.group is None:
            return False
        self._refusals += 1
        count = f"{self._meetings}/refusal {self._refusals}"
        try:
            if self._store.add(count, 1) == self.size:
                self._store.set(f"{count}/all", "yes")
            self._store.wait([f"{count}/all"], REFUSAL_TIMEOUT)
        except RuntimeError:
            return False
        return True

    def close(self, will_return: bool) -> None:
        """After this no rank waits for this one, and the next call opens a new connection."""
        if self.group is not None and will_return:
            with suppress(RuntimeError):  # with the store gone, there is no next call
                self._store.set(f"{self._meetings}/abandoned", "yes")
        self.group = None

    def peer_will_reconnect(self) -> bool:
        """After a failure: whether a living rank closed it, and will meet the others again."""
        try:
            return self._store.check([f"{self._meetings}/abandoned"])
        except RuntimeError:
            return False


_known: WeakKeyDictionary[dist.ProcessGroup, dict[str, Connection]] = WeakKeyDictionary()


def side_group_for(training: dist.ProcessGroup, purpose: str) -> Connection:
    connections = _known.setdefault(training, {})
    if purpose not in connections:
        connections[purpose] = Connection(training, purpose)
        # It runs at exit, or earlier if `destroy_process_group()` frees the training group.
        finalize(training, connections[purpose].finish_or_hang_up)
    return connections[purpose]
