"""One thread that runs saves and exports in the order of their calls, while training goes on."""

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

# Each piece of work that waits holds a host copy of the state.
MOST_PENDING = 2

_THREAD_NAME = "fsdp_ema_background"
_thread = futures.ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
_pending: deque[futures.Future[None]] = deque()


class _PathFuture(futures.Future[Location]):
    """Gives the path as the caller wrote it, for as long as that leads to what was written."""

    def __init__(self, given: Location) -> None:
        super().__init__()
        self._given = given

    def result(self, timeout: float | None = None) -> Location:
        written = super().result(timeout)
        return self._given if self._given.absolute() == written else written


def wait_for_background(leaving: int = 0) -> None:
    """Wait until at most `leaving` pieces of work are unfinished. Failures stay in the futures."""
    if threading.current_thread().name.startswith(_THREAD_NAME):
        raise EMAError(
            "A future's callback cannot save, load or export: it runs on the thread that such a "
            "call would wait for. Have it set a flag, and make the call from the training loop."
        )
    while len(_pending) > leaving:
        _pending[0].result()
        _pending.popleft()  # only now, so that after Ctrl-C the next call waits again


@cache
def _wait_at_exit() -> None:
    """Have the process finish the pending work before it ends.

    Python closes all thread pools before it waits for them, and a store's client needs one to look
    up a host. These calls run before that, the last one first; those of `atexit` would come too
    late. It is not done at import: Python refuses it during shutdown, and this module may first be
    imported by an export in an `atexit` handler.
    """
    threading._register_atexit(wait_for_background)  # type: ignore[attr-defined]  # noqa: SLF001


def _forget_the_parents_thread() -> None:
    """A forked process has no thread that would finish the pending work, or take new work."""
    global _thread
    _thread = futures.ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
    _pending.clear()


os.register_at_fork(after_in_child=_forget_the_parents_thread)


def wait_for_room() -> None:
    wait_for_background(leaving=MOST_PENDING - 1)


def run_in_background(
    ranks: Ranks, work: Callable[[Ranks], object], path: Location
) -> futures.Future[Location]:
    """Collective. Run `work`, which writes `path`."""
    ranks, future, written = ranks.for_the_background(), _PathFuture(path), path.absolute()
    # Cancelled on one rank, the work would hang the others.
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with ranks.disconnecting_on_error():
                work(ranks)
        except Exception as error:
            # Nobody may look at the future until the run is over.
            log.error(f"Writing {path} in the background failed: {error}")
            future.set_exception(error)
        else:
            future.set_result(written)

    _wait_at_exit()
    _pending.append(_thread.submit(run))
    return future
