"""A loop over collectives that any rank may leave early, as a stream's is."""

import sys
from contextlib import suppress

import torch
import torch.distributed as dist

from .ranks import LostContact, Ranks


class Rounds:
    """A loop that the ranks go through together, and that any of them may leave at any time.

    Before each round, the ranks all-reduce whether any has left. A rank that leaves gives its part
    of the next all-reduce without waiting for it: the others may stand still in their own loops,
    and wait for this rank elsewhere. Their part comes with their next round, when they leave too,
    or at their next collective call. So every rank makes the same number of all-reduces.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._is_over = False

    def __enter__(self) -> None:
        if self._ranks.connection:
            self._ranks.connection.open_loops.append(self._leave)

    def __exit__(self, *_: object) -> None:
        self._leave()

    def all_go_on(self) -> bool:
        """Collective."""
        if not self._is_over:
            with self._ranks.disconnecting_on_error():
                self._is_over = self._ranks.any(False)
        return not self._is_over

    def _leave(self) -> None:
        connection, was_over = self._ranks.connection, self._is_over
        self._is_over = True
        if connection and not was_over and not sys.is_finalizing():
            with suppress(LostContact):
                has_left = torch.ones(1, dtype=torch.float64, device="cpu")
                connection.unanswered.append(self._ranks.start_reduce(has_left, dist.ReduceOp.MAX))
