"""`StopSignal`: stopping all ranks at one step when any of them is told to end."""

import signal
from collections.abc import Iterable

from .._base.arguments import Group
from .._comm.poll import Poll


class StopSignal:
    """Catches the signals with which a scheduler announces the end of a job.

    A caught signal only sets a flag. Ask `requested()` after each step, then save and stop.
    Make this object in the main thread, since Python sets signal handlers only there.

    Args:
        signals: The signals to catch, from now until `close()`.

    Raises:
        ValueError: One of `signals` cannot be caught, or this is not the main thread.
    """

    def __init__(self, signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1)) -> None:
        wanted = {signals} if isinstance(signals, int) else set(signals)
        catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
        refused = wanted - catchable
        if refused:
            raise ValueError(f"signals has {refused}, which cannot be caught. Try signal.SIGTERM.")
        self._caught = False
        self._polls: dict[Group, Poll] = {}
        self._earlier_handlers = {}
        for number in wanted:
            self._earlier_handlers[number] = signal.signal(number, self._catch)

    def _catch(self, number: int, frame: object) -> None:
        self._caught = True

    def requested(self, *, process_group: Group = None) -> bool:
        """Collective. Return whether any rank has caught a signal.

        The first call waits for all ranks, to connect them. A later call waits neither for the
        device nor for the other ranks to reach it: it starts an exchange, and returns the result of
        the previous call's exchange. So with several ranks, the answer comes one call late.

        Args:
            process_group: The ranks that make the call. None means all.

        Returns:
            The same answer on every rank. Once True, it stays so.

        Raises:
            EMAError: Some rank did not make the call.
        """
        if process_group not in self._polls:
            self._polls[process_group] = Poll("StopSignal.requested", process_group)
        return self._polls[process_group].any(self._caught)

    def close(self) -> None:
        """Give the signals their earlier handlers back."""
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            # The handler is None if it was not set from Python, and cannot be set again.
            signal.signal(number, handler or signal.SIG_DFL)
