"""Asking all ranks a question at every step without waiting for them."""

import torch
import torch.distributed as dist

from .._base.arguments import Group
from .collective import call
from .connection import Wait
from .watchdog import warning_if_late


class Poll:
    """A question to all ranks at every step, whose answer travels while the next step runs."""

    def __init__(self, name: str, process_group: Group) -> None:
        """Collective."""
        self._name = name
        with call(name, process_group, purpose="poll") as self._ranks:
            self._flags = torch.zeros(1, dtype=torch.float64, device="cpu")
            self._wait: Wait | None = None

    def any(self, flag: bool) -> bool:
        """Collective. Whether `flag` was set on any rank at an earlier call."""
        connection = self._ranks.connection
        if connection is None:
            return flag
        if self._wait in connection.unanswered:
            connection.unanswered.remove(self._wait)
            with warning_if_late(self._name, connection.rank):
                self._wait()
        answer = bool(self._flags)
        self._flags = torch.tensor([flag or answer], dtype=torch.float64, device="cpu")
        self._wait = self._ranks.start_reduce(
            self._flags, dist.ReduceOp.MAX, connection.entry_timeout
        )
        connection.unanswered.append(self._wait)
        return answer
