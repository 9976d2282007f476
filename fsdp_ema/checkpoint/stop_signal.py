"""`StopSignal`: stopping all ranks at one step when any of them is told to end."""

import signal
from collections.abc import Iterable

from .._base.arguments import Group
from .._comm.poll import Poll


class StopSignal:
    """Catches the signals with which a scheduler announces the end of a job.

    A caught signal only sets a flag. Ask `requested()` after each step, then save and stop.

    Args:
        signals: Those to catch, from now until `close()`. Make it in the main thread.

    Raises:
        ValueError: One of `signals` cannot be caught, or this is not the main thread.
    """

    def __init__(self, signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1)) -> None:
        wanted = {signals} if isinstance(signals, int) else set(signals)
        if refused := wanted - (signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}):
            raise ValueError(f"signals has {refused}, which cannot be caught. Try signal.SIGTERM.")
        self._caught = False
        self._polls: dict[Group, Poll] = {}
        self._before = {number: signal.signal(number, self._catch) for number in wanted}

    def _catch(self, number: int, frame: object) -> None:
        self._caught = True

    def requested(self, *, process_group: Group = None) -> bool:
        """Collective. Whether any rank has caught a signal. It waits for no device or rank.

        Each call starts an exchange and takes the result of the one before. So with several ranks,
        the answer comes one call after the signal.

        Args:
            process_group: The ranks that make the call. None is all.

        Returns:
            The same on every rank. Once True, it stays so.

        Raises:
            EMAError: Some rank did not make the call.
        """
        if process_group not in self._polls:
            self._polls[process_group] = Poll("StopSignal.requested", process_group)
        return self._polls[process_group].any(self._caught)

    def close(self) -> None:
        """Give the signals their earlier handlers back."""
        while self._before:
            number, handler = self._before.popitem()
            signal.signal(number, handler or signal.SIG_DFL)
