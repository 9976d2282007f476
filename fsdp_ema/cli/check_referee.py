"""Running one path of `fsdp-ema check` on all ranks, and collecting what each has met.

A rank that raises in the middle of a path leaves the others waiting in a collective, and any
further collective would be paired with theirs. So the outcomes travel through the process group's
store. A second thread looks after that, so that a rank which is stuck in the path can still report.
"""

import json
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import torch.distributed as dist

from .._base.messages import cause, listing
from .._comm import torch_internals

# A path that takes longer counts as stuck. NCCL's watchdog would end the process after 10 minutes.
PATH_SECONDS = 300.0
# Once a rank has failed, the others have this long to finish.
GRACE_SECONDS = 30.0
_POLL_SECONDS = 0.02


class Outcome(NamedTuple):
    """How one path has ended on all ranks."""

    failures: dict[int, str]  # each different cause, by the lowest rank that has met it
    unfinished: list[int]  # the ranks that are still inside the path

    def describe_unfinished(self) -> str:
        ranks = "rank {} is" if len(self.unfinished) == 1 else "the ranks {} are"
        return f"{ranks.format(listing(self.unfinished))} still inside that path"


def _place(frames: traceback.StackSummary) -> str:
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}, in {frames[-1].name}"


def _failure_of(path: Callable[[], None]) -> str:
    """Run `path`, and return what went wrong as one line, or "" if nothing did."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # three steps make a poor average, and it says so
            path()
    except WrongValue as error:
        return str(error)
    except Exception as error:
        return f"{cause(error)} (at {_place(traceback.extract_tb(error.__traceback__))})"
    return ""


class WrongValue(Exception):
    """A path has run to its end, and its result is not the exact one."""


class Referee:
    """Runs paths one after another. Rank 0 decides when each is over, and tells the others.

    Attributes:
        token: A random word that is the same on all ranks.
    """

    def __init__(self) -> None:
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        # A connection of its own, since a path that waits on the store would hold the shared one.
        shared: Any = torch_internals.group_facts(dist.group.WORLD)[0]
        store = shared.clone()
        run = store.add(f"fsdp_ema/check/runs of rank {self._rank}", 1)
        self._store: Any = dist.PrefixStore(f"fsdp_ema/check/{run}", store)
        self.token = self._store.compare_set("token", "", uuid4().hex[:8]).decode()
        self._path_thread = threading.get_ident()
        self._paths_run = 0
        self._own_failure: str | None = None  # None while this rank is inside the path

    def run(self, path: Callable[[], None], give_up: Callable[[Outcome], int]) -> Outcome:
        """Collective. Run `path`, and return how it has ended on all ranks.

        If a rank stays inside it, the second thread calls `give_up`, and ends the process with the
        status that this returns. An orderly exit would wait for the collective that is stuck.
        """
        self._paths_run += 1
        self._own_failure = None
        outcomes: list[Outcome] = []

        def follow() -> None:
            try:
                outcomes.append(self._wait_for_outcome())
            except Exception as error:  # the store has gone, or rank 0 has
                print(f"Rank {self._rank} gives up: {cause(error)}", file=sys.stderr, flush=True)
                os._exit(1)
            if outcomes[0].unfinished:
                status = give_up(outcomes[0])
                self.part()
                os._exit(status)

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        self._own_failure = _failure_of(path)
        follower.join()
        return outcomes[0]

    def _wait_for_outcome(self) -> Outcome:
        """Post how the path has ended here, and wait until rank 0 has judged it."""
        ends_key, outcome_key = f"{self._paths_run}/ends", f"{self._paths_run}/outcome"
        deadline, has_posted = time.monotonic() + PATH_SECONDS, False
        while not self._store.check([outcome_key]):
            time.sleep(_POLL_SECONDS)
            if self._own_failure is not None and not has_posted:
                self._store.append(ends_key, json.dumps([self._rank, self._own_failure]) + "\n")
                has_posted = True
            if self._rank == 0:
                ends = self._read_ends(ends_key)
                if any(ends.values()):
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                if len(ends) == self._size or time.monotonic() > deadline:
                    self._store.set(outcome_key, json.dumps(self._judge(ends)))
            elif time.monotonic() > deadline + 2 * GRACE_SECONDS:
                raise TimeoutError("rank 0 does not answer")
        failures, unfinished = json.loads(self._store.get(outcome_key))
        return Outcome({int(rank): text for rank, text in failures.items()}, unfinished)

    def _read_ends(self, key: str) -> dict[int, str]:
        """The failure of each rank that has left the path, or "" for none."""
        lines = self._store.get(key).splitlines() if self._store.check([key]) else []
        return dict(sorted(map(json.loads, lines)))

    def _judge(self, ends: dict[int, str]) -> Outcome:
        unfinished = [rank for rank in range(self._size) if rank not in ends]
        first_rank: dict[str, int] = {}
        for rank, failure in ends.items():
            if failure:
                first_rank.setdefault(failure, rank)
        if unfinished and not first_rank:
            hang = f"It has not ended after {PATH_SECONDS:g} s"
            if 0 in unfinished:
                frame = sys._current_frames()[self._path_thread]  # noqa: SLF001
                hang += f" (at {_place(traceback.extract_stack(frame))})"
            first_rank[hang] = unfinished[0]
        return Outcome({rank: failure for failure, rank in first_rank.items()}, unfinished)

    def part(self) -> None:
        """Collective. No rank leaves before rank 0 has printed, nor rank 0 before they know that.

        Rank 0 may serve the store, and a rank that left early could trip another's NCCL watchdog.
        """
        deadline = time.monotonic() + GRACE_SECONDS

        def wait_until(is_done: Callable[[], bool]) -> None:
            while not is_done() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

        with suppress(RuntimeError):  # the store has gone with rank 0, so it is over anyway
            if self._rank == 0:
                self._store.set("printed", "yes")
                wait_until(lambda: self._store.add("parted", 0) == self._size - 1)
            else:
                wait_until(lambda: self._store.check(["printed"]))
                self._store.add("parted", 1)
