"""A warning in the log when a rank has waited long for the others to make a collective call.

The waiting rank is blocked inside torch, so one thread for the whole process looks at the clock.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

import torch.distributed as dist

from .._process.report import log

WARN_AFTER_SECONDS = 30.0


class _WaitingCall(NamedTuple):
    """A collective call that is waiting for the other ranks."""

    name: str
    rank: int  # in the whole job, because the warning's advice passes it to `new_group`
    began: float  # by `time.monotonic()`


# The calls that are waiting now, and have not had their warning yet.
_waiting: set[_WaitingCall] = set()


def _warn(call: _WaitingCall) -> None:
    """Log that `call` is still waiting, and what the user can do about it."""
    log.warning(
        f"{call.name}() has waited {WARN_AFTER_SECONDS:g} s on rank {call.rank} for the other "
        "ranks, and goes on waiting. Unless they are just slow, make the call on every rank, not "
        f"under `if rank == {call.rank}`. Or, if this rank has the whole model, as under DDP, run "
        f"`alone = torch.distributed.new_group([{call.rank}])` once on every rank, and pass "
        "`process_group=alone` on this one."
    )


def _watch() -> None:
    """Run the watchdog thread: warn once of each call that has waited too long."""
    while True:
        time.sleep(WARN_AFTER_SECONDS / 10)
        for call in _waiting.copy():
            if time.monotonic() - call.began >= WARN_AFTER_SECONDS:
                _waiting.discard(call)
                _warn(call)


@cache
def _start_watching() -> None:
    """Start the watchdog thread. Only the first call has an effect."""
    # Do without the warning if the call comes from an exit handler, where Python 3.12 refuses to
    # start a thread.
    with suppress(RuntimeError):
        threading.Thread(target=_watch, name="fsdp_ema_watchdog", daemon=True).start()


# Start afresh in a forked process, which has neither the parent's watchdog thread nor the threads
# whose calls are waiting.
os.register_at_fork(after_in_child=_start_watching.cache_clear)
os.register_at_fork(after_in_child=_waiting.clear)


@contextmanager
def warning_if_late(name: str, rank_in_group: int) -> Iterator[None]:
    """Log one warning if the block, in which the call `name` waits for other ranks, takes long.

    The warning gives this rank's number in the whole job, or `rank_in_group` if there is no default
    group.
    """
    _start_watching()
    rank = dist.get_rank() if dist.is_initialized() else rank_in_group
    call = _WaitingCall(name, rank, time.monotonic())
    _waiting.add(call)
    try:
        yield
    finally:
        _waiting.discard(call)
