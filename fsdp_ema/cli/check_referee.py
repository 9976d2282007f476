"""Running one path of `fsdp-ema check` on all ranks, and collecting what each has met.

A rank that raises in the middle of a path leaves the others waiting in a collective, and any
further collective would be paired with theirs. So the outcomes travel through the process group's
store. A second thread looks after that, so that a rank which is stuck in the path can still report.

If a path does not end on all ranks, rank 0 holds a *roll call*, and the second thread of each rank
says where that rank is. A rank that does not answer has died or is frozen.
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
from ..errors import EMAError

# A path that takes longer counts as stuck. NCCL's watchdog would end the process after 10 minutes.
PATH_SECONDS = 300.0
# Once a rank has failed, the others have this long to finish.
GRACE_SECONDS = 30.0
ROLL_CALL_SECONDS = 5.0
_POLL_SECONDS = 0.02
_POLLS_A_SECOND = 2000  # by all ranks together, since the paths need the store too

_SILENT = "It does not answer, so its process has died or is frozen."


class Outcome(NamedTuple):
    """How one path has ended on all ranks."""

    failures: dict[int, str]  # each different cause, by the lowest rank that has met it
    is_stuck: bool  # whether a rank is still inside the path, so that no other path can follow


def _place(frames: traceback.StackSummary) -> str:
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}, in {frames[-1].name}"


def _failure_of(path: Callable[[], None]) -> str:
    """Run `path`, and return what went wrong as one line, or "" if nothing did."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # three steps make a poor average, and it says so
            path()
    except (WrongValue, EMAError) as error:
        return str(error)
    except Exception as error:
        return f"{cause(error)} (at {_place(traceback.extract_tb(error.__traceback__))})"
    return ""


class WrongValue(Exception):
    """A path has run to its end, and its result is not the exact one."""


def _judge(ends: dict[int, str], places: dict[int, str], size: int) -> Outcome:
    """Name the ranks that are at fault, from how each rank has ended or where it still is."""
    causes = {rank: failure for rank, failure in ends.items() if failure}
    causes |= {rank: _SILENT for rank in range(size) if rank not in ends and rank not in places}
    if not causes:  # else the ranks that are still inside only wait for those at fault
        for rank, place in places.items():
            if rank not in ends:
                causes[rank] = f"It has not ended after {PATH_SECONDS:g} s (at {place})"
    ranks_by_cause: dict[str, list[int]] = {}
    for rank, text in sorted(causes.items()):
        ranks_by_cause.setdefault(text, []).append(rank)
    failures = {}
    for text, (lowest, *others) in ranks_by_cause.items():
        failures[lowest] = f"{text} [also on rank {listing(others)}]" if others else text
    return Outcome(failures, is_stuck=len(ends) < size)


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
        self._poll_seconds = max(_POLL_SECONDS, self._size / _POLLS_A_SECOND)
        self._is_interrupted = False
        self._paths_run = 0
        self._posted: set[str] = set()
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
                outcomes.append(self._as_judge() if self._rank == 0 else self._as_witness())
            except InterruptedError:
                return
            except Exception as error:  # the store has gone, or rank 0 has
                print(f"Rank {self._rank} gives up: {cause(error)}", file=sys.stderr, flush=True)
                os._exit(1)
            if outcomes[0].is_stuck:
                status = give_up(outcomes[0])
                self.part()
                os._exit(status)

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            self._own_failure = _failure_of(path)
            follower.join()
        except KeyboardInterrupt:
            # A thread that is inside the store when Python ends would abort the process.
            self._is_interrupted = True
            follower.join(ROLL_CALL_SECONDS)
            raise
        return outcomes[0]

    def _key(self, name: str) -> str:
        return f"{self._paths_run}/{name}"

    def _post(self, name: str, text: str) -> None:
        """Add this rank's text to the list `name`, unless it is there already."""
        if (key := self._key(name)) not in self._posted:
            self._posted.add(key)
            self._store.append(key, json.dumps([self._rank, text]) + "\n")

    def _read(self, name: str) -> dict[int, str]:
        """The text of each rank that has posted to the list `name`."""
        key = self._key(name)
        lines = self._store.get(key).splitlines() if self._store.check([key]) else []
        return dict(sorted(map(json.loads, lines)))

    def _pause_and_post(self) -> None:
        """Post this rank's failure, or "" for none, once it has left the path.

        Until then, answer a roll call with the place where the path is.
        """
        time.sleep(self._poll_seconds)
        if self._is_interrupted:
            raise InterruptedError
        if self._own_failure is not None:
            self._post("ends", self._own_failure)
        elif self._store.check([self._key("roll call")]):
            frame = sys._current_frames()[self._path_thread]  # noqa: SLF001
            self._post("places", _place(traceback.extract_stack(frame)))

    def _as_witness(self) -> Outcome:
        """On any rank but 0: report, and wait for the outcome."""
        deadline = time.monotonic() + PATH_SECONDS + 2 * GRACE_SECONDS
        while not self._store.check([self._key("outcome")]):
            if time.monotonic() > deadline:
                raise TimeoutError("rank 0 does not answer")
            self._pause_and_post()
        failures, is_stuck = json.loads(self._store.get(self._key("outcome")))
        return Outcome({int(rank): text for rank, text in failures.items()}, is_stuck)

    def _as_judge(self) -> Outcome:
        """On rank 0: wait until all ranks have left the path or time is up, and tell them all."""
        deadline = time.monotonic() + PATH_SECONDS
        ends: dict[int, str] = {}
        while len(ends) < self._size and time.monotonic() < deadline:
            self._pause_and_post()
            ends = self._read("ends")
            if any(ends.values()):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        places: dict[int, str] = {}
        if len(ends) < self._size:
            self._store.set(self._key("roll call"), "yes")
            deadline = time.monotonic() + ROLL_CALL_SECONDS
            while len(ends | places) < self._size and time.monotonic() < deadline:
                self._pause_and_post()
                ends, places = self._read("ends"), self._read("places")
        outcome = _judge(ends, places, self._size)
        self._store.set(self._key("outcome"), json.dumps(outcome))
        return outcome

    def part(self) -> None:
        """Collective. No rank leaves before rank 0 has printed, nor rank 0 before they know that.

        Rank 0 may serve the store, and a rank that left early could trip another's NCCL watchdog.
        """
        deadline = time.monotonic() + GRACE_SECONDS

        def wait_until(is_done: Callable[[], bool]) -> None:
            while not is_done() and time.monotonic() < deadline:
                time.sleep(self._poll_seconds)

        with suppress(RuntimeError):  # the store has gone with rank 0, so it is over anyway
            if self._rank == 0:
                self._store.set("printed", "yes")
                wait_until(lambda: self._store.add("parted", 0) == self._size - 1)
            else:
                wait_until(lambda: self._store.check(["printed"]))
                self._store.add("parted", 1)
