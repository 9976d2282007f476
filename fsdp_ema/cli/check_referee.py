"""Running one path of `fsdp-ema check` on all ranks, and collecting each rank's result.

[Note: the outcome of a path]

A rank's *end* is what it reports when it has left a path: the cause of its failure, or "" for none.
A rank's *place* is the file, line and function in which it is still running the path. The *outcome*
is rank 0's verdict on the path, for all ranks. The *reporter* is a second thread on each rank.

A rank that raises in the middle of a path leaves the others waiting in a collective, and any
further collective would be paired with theirs. So the results travel through the process group's
store, and not through a collective. The reporter sends them, so that a rank which is stuck in the
path can still report. Each path has these keys in the store:

1. "ends": each rank adds its end.
2. "roll call": rank 0 sets it if not every rank has ended in time.
3. "places": each rank that is still in the path answers the roll call with its place. A rank that
   has neither ended nor answered has died or is frozen.
4. "outcome": rank 0 sets it, and the other ranks wait for it.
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
# The time that the ranks have to answer a roll call.
ROLL_CALL_SECONDS = 5.0
# The shortest pause between two polls of the store by one rank.
_POLL_SECONDS = 0.02
# The most polls that all ranks together make in a second, since the paths need the store too.
_POLLS_PER_SECOND = 2000

_NO_ANSWER = "It does not answer, so its process has died or is frozen."


class WrongValue(Exception):
    """A path has run to its end, and its result is not the exact one."""


class Outcome(NamedTuple):
    """The verdict on one path, for all ranks."""

    failures: dict[int, str]  # each different cause, by the lowest rank that has that cause
    is_stuck: bool  # whether a rank is still inside the path, so that no other path can follow


def _innermost_place(frames: traceback.StackSummary) -> str:
    frame = frames[-1]
    return f"{Path(frame.filename).name}:{frame.lineno}, in {frame.name}"


def _run_to_end(path: Callable[[], None]) -> str:
    """Run `path`, and return what went wrong as one line, or "" if nothing did."""
    try:
        with warnings.catch_warnings():
            # Three steps make a poor average, of which the package would warn.
            warnings.simplefilter("ignore")
            path()
    except (WrongValue, EMAError) as error:
        return str(error)
    except Exception as error:
        place = _innermost_place(traceback.extract_tb(error.__traceback__))
        return f"{cause(error)} (at {place})"
    return ""


def _causes_by_rank(
    ends: dict[int, str], places: dict[int, str], world_size: int
) -> dict[int, str]:
    """Return the cause for each rank that is at fault."""
    causes = {rank: failure for rank, failure in ends.items() if failure}
    for rank in range(world_size):
        if rank not in ends and rank not in places:
            causes[rank] = _NO_ANSWER
    if causes:
        # The ranks that are still inside the path only wait for these ranks, so they are not named.
        return causes
    for rank, place in places.items():
        if rank not in ends:
            causes[rank] = f"It has not ended after {PATH_SECONDS:g} s (at {place})"
    return causes


def _merge_equal_causes(causes: dict[int, str]) -> dict[int, str]:
    """Keep each different cause once, by its lowest rank, with the other ranks in its text."""
    ranks_by_cause: dict[str, list[int]] = {}
    for rank, text in sorted(causes.items()):
        ranks_by_cause.setdefault(text, []).append(rank)
    merged = {}
    for text, (lowest, *others) in ranks_by_cause.items():
        merged[lowest] = f"{text} [also on rank {listing(others)}]" if others else text
    return merged


class Referee:
    """Runs paths one after another. Rank 0 decides when each is over, and tells the others.

    See [Note: the outcome of a path].

    Attributes:
        token: A random word that is the same on all ranks.
    """

    def __init__(self) -> None:
        self._rank = dist.get_rank()
        self._world_size = dist.get_world_size()
        shared_store = torch_internals.group_facts(dist.group.WORLD).store
        # Each check in one process group gets a token of its own. The first rank to get here sets
        # the token, and the others get that token back.
        check_number = shared_store.add(f"fsdp_ema/check/runs of rank {self._rank}", 1)
        token_key = f"fsdp_ema/check/token {check_number}"
        self.token = shared_store.compare_set(token_key, "", uuid4().hex[:8]).decode()
        # The reporter cannot use the shared store, which a waiting path would block. The type is
        # `Any`, since torch's stubs lack `append`.
        self._store: Any = dist.PrefixStore(
            f"fsdp_ema/check/{self.token}", torch_internals.unblocked_store(shared_store)
        )
        self._path_thread_id = threading.get_ident()
        self._poll_seconds = max(_POLL_SECONDS, self._world_size / _POLLS_PER_SECOND)
        self._is_interrupted = False  # tells the reporter to stop after Ctrl-C
        self._path_number = 0
        self._posted_keys: set[str] = set()
        self._end: str | None = None  # this rank's end; None while it is inside the path

    def run(self, path: Callable[[], None], give_up: Callable[[Outcome], int]) -> Outcome:
        """Collective. Run `path`, and return its outcome.

        If any rank is stuck in the path, this does not return. The reporter calls `give_up`, and
        ends the process with the status that `give_up` returns. An orderly exit would wait for the
        collective that is stuck.
        """
        self._path_number += 1
        self._end = None
        outcomes: list[Outcome] = []  # the reporter puts its one result here

        def report() -> None:
            """Get the outcome, on the reporter's thread."""
            try:
                outcome = self._decide_outcome() if self._rank == 0 else self._wait_for_outcome()
            except InterruptedError:
                return
            except Exception as error:  # the store has gone, or rank 0 has
                print(f"Rank {self._rank} gives up: {cause(error)}", file=sys.stderr, flush=True)
                os._exit(1)
            outcomes.append(outcome)
            if outcome.is_stuck:
                status = give_up(outcome)
                self.leave_together()
                os._exit(status)

        reporter = threading.Thread(target=report, daemon=True)
        reporter.start()
        try:
            self._end = _run_to_end(path)
            reporter.join()
        except KeyboardInterrupt:
            # Stop the reporter first. A thread that is inside a call to the store when Python ends
            # would abort the process.
            self._is_interrupted = True
            reporter.join(ROLL_CALL_SECONDS)
            raise
        return outcomes[0]

    def _key(self, name: str) -> str:
        """Return the store's key `name` of the current path."""
        return f"{self._path_number}/{name}"

    def _is_set(self, name: str) -> bool:
        return self._store.check([self._key(name)])

    def _post(self, name: str, text: str) -> None:
        """Add this rank's `text` to the list `name`, unless this rank has already posted there."""
        key = self._key(name)
        if key not in self._posted_keys:
            self._posted_keys.add(key)
            self._store.append(key, json.dumps([self._rank, text]) + "\n")

    def _read_posts(self, name: str) -> dict[int, str]:
        """Return the text of each rank that has posted to the list `name`, in order of rank."""
        if not self._is_set(name):
            return {}
        lines = self._store.get(self._key(name)).splitlines()
        return dict(sorted(json.loads(line) for line in lines))

    def _pause_and_post(self) -> None:
        """Sleep for one poll, and then post this rank's end if it has left the path.

        While the rank is inside the path, answer a roll call with its place.
        """
        time.sleep(self._poll_seconds)
        if self._is_interrupted:
            raise InterruptedError
        if self._end is not None:
            self._post("ends", self._end)
        elif self._is_set("roll call"):
            frame = sys._current_frames()[self._path_thread_id]  # noqa: SLF001
            self._post("places", _innermost_place(traceback.extract_stack(frame)))

    def _wait_for_outcome(self) -> Outcome:
        """Keep posting until rank 0 has set the outcome, and return it. All other ranks do this."""
        deadline = time.monotonic() + PATH_SECONDS + 2 * GRACE_SECONDS
        while not self._is_set("outcome"):
            if time.monotonic() > deadline:
                raise TimeoutError("rank 0 does not answer")
            self._pause_and_post()
        failures, is_stuck = json.loads(self._store.get(self._key("outcome")))
        # JSON has turned the ranks into text.
        return Outcome({int(rank): text for rank, text in failures.items()}, is_stuck)

    def _decide_outcome(self) -> Outcome:
        """Wait until all ranks have ended or time is up, and set the outcome. Rank 0 does this."""
        ends = self._wait_for_ends()
        places: dict[int, str] = {}
        if len(ends) < self._world_size:
            self._store.set(self._key("roll call"), "yes")
            deadline = time.monotonic() + ROLL_CALL_SECONDS
            while len(ends | places) < self._world_size and time.monotonic() < deadline:
                self._pause_and_post()
                ends = self._read_posts("ends")
                places = self._read_posts("places")
        failures = _merge_equal_causes(_causes_by_rank(ends, places, self._world_size))
        outcome = Outcome(failures, is_stuck=len(ends) < self._world_size)
        self._store.set(self._key("outcome"), json.dumps(outcome))
        return outcome

    def _wait_for_ends(self) -> dict[int, str]:
        """Return the end of each rank that leaves the path in time. A failure cuts that time."""
        deadline = time.monotonic() + PATH_SECONDS
        ends: dict[int, str] = {}
        while len(ends) < self._world_size and time.monotonic() < deadline:
            self._pause_and_post()
            ends = self._read_posts("ends")
            if any(ends.values()):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        return ends

    def leave_together(self) -> None:
        """Collective. Wait until it is safe for this rank to exit, or for `GRACE_SECONDS` at most.

        The other ranks wait until rank 0 has printed the report, since a rank that left early could
        trip another's NCCL watchdog. Rank 0 waits until they have all seen that, since its process
        may be the one that serves the store.
        """
        deadline = time.monotonic() + GRACE_SECONDS

        def wait_until(is_done: Callable[[], bool]) -> None:
            while not is_done() and time.monotonic() < deadline:
                time.sleep(self._poll_seconds)

        def other_ranks_have_left() -> bool:
            return self._store.add("parted", 0) == self._world_size - 1  # adding 0 reads a counter

        with suppress(RuntimeError):  # the store has gone with rank 0, so the check is over anyway
            if self._rank == 0:
                self._store.set("printed", "yes")
                wait_until(other_ranks_have_left)
            else:
                wait_until(lambda: self._store.check(["printed"]))
                self._store.add("parted", 1)
