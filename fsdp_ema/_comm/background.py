"""One thread that runs saves and exports in the order of their calls, while training goes on.

A *job* is one such save or export. It is *pending* from its call until it has finished.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from functools import cache

from .._base.locations import Location
from .._process.report import log
from ..errors import EMAError
from .ranks import Ranks

# The number of pending jobs is limited, because each holds a host copy of the state.
MOST_PENDING = 2

_THREAD_NAME = "fsdp_ema_background"
_executor = futures.ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
# The pending jobs, oldest first. A finished job stays here until `wait_for_background` drops it.
_pending: deque[futures.Future[None]] = deque()


class _PathFuture(futures.Future[Location]):
    """The future that the user gets for a job. Its result is the path that was written.

    The result is the path as the user gave it, for as long as that still leads to what was written.
    If the path is relative and the working directory has changed, the result is the absolute path.
    """

    def __init__(self, given: Location) -> None:
        super().__init__()
        self._given = given

    def result(self, timeout: float | None = None) -> Location:
        written = super().result(timeout)
        return self._given if self._given.absolute() == written else written


def wait_for_background(leaving: int = 0) -> None:
    """Wait until at most `leaving` jobs are pending. A job's failure stays in its future."""
    if threading.current_thread().name.startswith(_THREAD_NAME):
        raise EMAError(
            "A future's callback cannot save, load or export: it runs on the thread that such a "
            "call would wait for. Have it set a flag, and make the call from the training loop."
        )
    while len(_pending) > leaving:
        # Remove the job only after the wait, so that after Ctrl-C the next call waits for it again.
        _pending[0].result()
        _pending.popleft()


def wait_for_room() -> None:
    """Wait until one more job can be added within `MOST_PENDING`."""
    wait_for_background(leaving=MOST_PENDING - 1)


@cache
def _register_wait_at_exit() -> None:
    """Make the process finish its pending jobs before it ends. Only the first call has an effect.

    At exit, Python closes all thread pools before it waits for them, and an object store's client
    needs a pool to look up a host. So the wait has to come first. `threading` runs its exit
    handlers in reverse order, which puts ours before the one that closes the pools. A handler of
    `atexit` would come too late.

    The handler is not registered at import. Python refuses that during shutdown, and this module
    may first be imported by an export in an `atexit` handler.
    """
    threading._register_atexit(wait_for_background)  # type: ignore[attr-defined]  # noqa: SLF001


def _reset_after_fork() -> None:
    """Give a forked process a new executor and no pending jobs.

    The parent's thread does not exist in the child, so it would neither finish jobs nor take any.
    """
    global _executor
    _executor = futures.ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
    _pending.clear()


os.register_at_fork(after_in_child=_reset_after_fork)


def run_in_background(
    ranks: Ranks, work: Callable[[Ranks], object], path: Location
) -> futures.Future[Location]:
    """Collective. Queue `work`, which writes `path`, and return a future for that path.

    `work` gets the same ranks, on the background thread's own connection.
    """
    background_ranks = ranks.for_the_background()
    future = _PathFuture(path)
    absolute_path = path.absolute()
    # Mark the future as running, so that it cannot be cancelled. A job that was cancelled on one
    # rank would hang the others.
    future.set_running_or_notify_cancel()

    def run() -> None:
        """Run the job on the background thread, and put its outcome into the future."""
        try:
            with background_ranks.disconnecting_on_error():
                work(background_ranks)
        except Exception as error:
            # Log the failure too, since the user may not look at the future until the run is over.
            log.error(f"Writing {path} in the background failed: {error}")
            future.set_exception(error)
        else:
            future.set_result(absolute_path)

    _register_wait_at_exit()
    _pending.append(_executor.submit(run))
    return future
