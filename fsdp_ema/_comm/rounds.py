"""A loop over collectives that any rank may leave early, such as the loop of `EMA.stream()`.

[Note: leaving a loop early]
A *round* is one pass of the loop, in which the ranks run a collective, such as the gather of one
batch. The user's code runs between rounds, and may leave the loop on only some ranks. The other
ranks must not then start a round that would never finish.

So before each round, the ranks *vote*: they all-reduce a flag that says "I have left".

- A rank that wants another round votes 0, and waits for the result. If any rank voted 1, the loop
  is over, and this rank does not vote again.
- A rank that leaves votes 1, and does not wait. The other ranks may be standing still in the body
  of their loops, waiting for this rank in some collective of the user's. The vote goes into
  `Connection.unanswered`.

The other ranks give their part of that vote before their next round, or when they leave too. If
they make another collective call first, that call leaves the loop for them, through
`Connection.open_loops`. So every rank takes part in the same number of votes, and the exchanges of
the next call match up.
"""

import sys
from contextlib import suppress

import torch
import torch.distributed as dist

from .ranks import LostContact, Ranks


class Rounds:
    """A loop that the ranks go through together, and that any of them may leave at any time.

    Put the loop inside `with rounds:`, and ask `all_go_on()` before each round.
    See [Note: leaving a loop early].
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._is_over = False  # this rank has left, or has learnt that another has

    def __enter__(self) -> None:
        if self._ranks.connection:
            self._ranks.connection.open_loops.append(self._leave)

    def __exit__(self, *_: object) -> None:
        self._leave()

    def all_go_on(self) -> bool:
        """Collective. Vote for another round, and return whether no rank has left the loop."""
        if not self._is_over:
            with self._ranks.disconnecting_on_error():
                self._is_over = self._ranks.any(False)
        return not self._is_over

    def _leave(self) -> None:
        """Vote that this rank has left, without waiting. Do nothing if the loop is over."""
        if self._is_over:
            return
        self._is_over = True
        connection = self._ranks.connection
        # Begin no vote while Python shuts down, when gloo must have no work left.
        if connection is None or sys.is_finalizing():
            return
        with suppress(LostContact):
            has_left = torch.ones(1, dtype=torch.float64, device="cpu")
            connection.unanswered.append(self._ranks.start_reduce(has_left, dist.ReduceOp.MAX))
