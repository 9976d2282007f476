"""Asking all ranks a question at every step, without waiting for the answer.

[Note: polling]
A *poll* asks whether any rank has set a flag, as `StopSignal.requested` does after each training
step. A plain all-reduce would make every rank wait for the slowest at each step. So each call takes
the result of the all-reduce that the previous call began, and begins the next one:

    call 1:                        begins all-reduce 1, and returns False
    call 2: ends all-reduce 1,     begins all-reduce 2, and returns the result of 1
    call 3: ends all-reduce 2,     begins all-reduce 3, and returns the result of 2

The answer is thus one call late, but all ranks get it in the same call. A rank waits only for a
rank that has not yet made the previous call.

Between calls, the running all-reduce is in `Connection.unanswered`, so that it is finished before
the process ends. Polls have a connection of their own, so no other collective call waits for it.
"""

import torch
import torch.distributed as dist

from .._base.arguments import Group
from .collective import call
from .connection import Wait
from .watchdog import warning_if_late


class Poll:
    """A question to all ranks, whose answer travels while the next step runs.

    See [Note: polling].
    """

    def __init__(self, name: str, process_group: Group) -> None:
        """Collective. Connect the ranks. `name` is the user's call, for errors and warnings."""
        self._name = name
        with call(name, process_group, purpose="poll") as ranks:
            self._ranks = ranks
            # The tensor of the latest all-reduce, and the function that waits for its result.
            self._any_flag = torch.zeros(1, dtype=torch.float64, device="cpu")
            self._wait: Wait | None = None

    def any(self, flag: bool) -> bool:
        """Collective. Return whether `flag` was set on any rank in an earlier call.

        A process by itself has nobody to ask, and gets `flag` back at once.
        """
        connection = self._ranks.connection
        if connection is None:
            return flag

        # End the previous all-reduce. The start of another `Poll` may have ended it already.
        if self._wait in connection.unanswered:
            connection.unanswered.remove(self._wait)
            with warning_if_late(self._name, connection.rank):
                self._wait()
        answer = bool(self._any_flag)

        # Begin the next all-reduce. Sending `answer` again keeps a True answer True.
        self._any_flag = torch.tensor([flag or answer], dtype=torch.float64, device="cpu")
        self._wait = self._ranks.start_reduce(
            self._any_flag, dist.ReduceOp.MAX, connection.entry_timeout
        )
        connection.unanswered.append(self._wait)
        return answer
