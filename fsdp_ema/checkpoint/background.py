"""One thread that writes checkpoints in the order of the calls, while training goes on."""

import logging
from collections.abc import Callable
from concurrent import futures
from functools import lru_cache
from pathlib import Path

import torch.distributed as dist

from .. import collective

# Each waiting save holds a host copy of the state.
MOST_PENDING = 2

_thread = futures.ThreadPoolExecutor(1, thread_name_prefix="fsdp_ema")
_pending: list[futures.Future[Path]] = []


@lru_cache(maxsize=1)
def _group_beside(world: dist.ProcessGroup | None) -> collective.Group:
    """On training's own group, the thread's collectives would interleave with those of FSDP."""
    return None if world is None else dist.new_group(backend="gloo")


def wait(leaving: int = 0) -> None:
    """Wait until at most `leaving` saves are unfinished. Their failures stay in their futures."""
    while len(_pending) > leaving:
        futures.wait([_pending.pop(0)])


def submit(work: Callable[[collective.Group], Path]) -> futures.Future[Path]:
    """Collective."""
    group = _group_beside(dist.group.WORLD)
    future: futures.Future[Path] = futures.Future()
    # Cancelled on one rank, a save would hang the others.
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(group))
        except Exception as error:
            # Nobody may look at the future until the run is over.
            logging.getLogger("fsdp_ema").error("A background save failed: %s", error)
            future.set_exception(error)

    _thread.submit(run)
    _pending.append(future)
    return future
