"""A gloo group of our own beside a training group.

On it, a slow disk never trips NCCL's watchdog, and background work never meets FSDP's collectives.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ..errors import cause
from . import internals, sockets

# A rank that dies closes its sockets, so this only has to outlast the slowest write.
LONG_TIMEOUT = timedelta(hours=24)
# A group takes a socket for each rank. This leaves room for its own few, and for our files.
_SPARE_DESCRIPTORS = 32


class Absent(Exception):
    """Some ranks did not come within the training group's timeout."""


class Connection:
    """Between the ranks of one training group. It is opened by the first call that needs it."""

    def __init__(self, training: dist.ProcessGroup, purpose: str) -> None:
        store, self.training_device_types, self.entry_timeout = internals.group_facts(training)
        kinds = self.training_device_types
        self.training_device = torch.device("cpu" if "cpu" in kinds else kinds[0])
        self.before_next_call: list[Callable[[], None]] = []  # what a loop has left unfinished
        self.rank, self.size = training.rank(), training.size()
        self.group: dist.ProcessGroup | None = None
        self.failure: str | None = None  # why gloo cannot connect
        self._store = dist.PrefixStore(f"fsdp_ema/{purpose}", store)
        self._meetings = 0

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
            raise Absent

    def open(self) -> None:
        """Collective. Afterwards `group` is set on every rank, or else `failure` is."""
        try:
            self._meet()
            own = dist.PrefixStore(f"{self._meetings}/gloo", self._store)
            # gloo aborts the process when it runs out of descriptors, so all ranks check first.
            if shortage := sockets.make_room(self.size + _SPARE_DESCRIPTORS):
                own.set("failure", shortage)
            self._meet()
            group = None if own.check(["failure"]) else self._connect(own)
            self._meet()
            if own.check(["failure"]):
                self.failure = own.get("failure").decode()
            else:
                self.group = group
        except RuntimeError as error:  # the rank that served the store has ended
            raise Absent from error

    def _connect(self, store: dist.Store) -> dist.ProcessGroup | None:
        try:
            with sockets.kept_from_forks():
                timeout = self.entry_timeout / 2
                return internals.unregistered_gloo_group(store, self.rank, self.size, timeout)
        except RuntimeError as error:
            advice = "Set GLOO_SOCKET_IFNAME to an interface that all machines share."
            store.set("failure", f"({cause(error)}) {advice}")
            return None

    def close(self, will_return: bool) -> None:
        """After this no rank waits for this one, and the next call opens a new connection."""
        if self.group is not None and will_return:
            with suppress(RuntimeError):  # with the store gone, there is no next call
                self._store.set(f"{self._meetings}/abandoned", "yes")
        self.group = None

    def was_closed_by_the_living(self) -> bool:
        """After a failure: whether a living rank closed it, and will meet the others again."""
        try:
            return self._store.check([f"{self._meetings}/abandoned"])
        except RuntimeError:
            return False


_known: WeakKeyDictionary[dist.ProcessGroup, dict[str, Connection]] = WeakKeyDictionary()


def beside(training: dist.ProcessGroup, purpose: str) -> Connection:
    connections = _known.setdefault(training, {})
    if purpose not in connections:
        connections[purpose] = Connection(training, purpose)
    return connections[purpose]
