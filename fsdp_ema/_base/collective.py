"""Steps that all ranks take together, so that a failure on one is raised on every one."""

import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from ..errors import EMAError, cause
from . import connection
from .connection import LONG_TIMEOUT, Absent, Connection
from .report import log
from .storage.interface import Location

T = TypeVar("T")
Group = dist.ProcessGroup | None


class LostContact(EMAError):
    """Another rank ended, or left the call."""


@contextmanager
def _noticing_lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostContact(
            "Lost contact with another rank, which ended or was interrupted in the middle of this "
            f"call ({cause(error)[:200]}). Its own log has the reason."
        ) from None


def _pack(value: object) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _unpack(data: Tensor) -> Any:
    return pickle.loads(data.numpy().data)


def _number(value: int = 0) -> Tensor:
    return torch.tensor([value], device="cpu")


class Ranks:
    """The ranks of one collective call, fixed when it began. Tensors given to it are on the host.

    With no arguments, it is one process by itself.
    """

    def __init__(self, line: Connection | None = None, training: Group = None) -> None:
        self.line, self.training = line, training
        self._shared_failure: str | None = None  # the last one that `together` raised on all ranks
        self.rank, self.size = (line.rank, line.size) if line else (0, 1)

    def device_to_send_from(self, device: torch.device) -> torch.device:
        """For a collective on the training group: `device`, if that group can send from there."""
        kinds = self.line.training_device_types if self.line else [device.type]
        return device if device.type in kinds else torch.empty(0, device=kinds[0]).device

    # Tensors. The connection is only made between rank 0 and each other rank, and for a ring and a
    # tree, so nothing else is offered.

    def _start(self, begin: Callable[[Any], Any]) -> Callable[[], None]:
        """Begin an operation on our own group. Returns the call that waits for its end."""
        assert self.line
        with _noticing_lost_contact():
            if self.line.group is None:
                raise RuntimeError("the connection is closed")
            started = [begin(self.line.group)]

        def finish() -> None:
            with _noticing_lost_contact():
                started.pop().wait(LONG_TIMEOUT)

        return finish

    def send(self, tensor: Tensor, to: int) -> Callable[[], None]:
        return self._start(lambda group: group.send([tensor], to, 0))

    def receive(self, tensor: Tensor, source: int) -> Callable[[], None]:
        return self._start(lambda group: group.recv([tensor], source, 0))

    def _broadcast_tensor(self, tensor: Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, LONG_TIMEOUT
        self._start(lambda group: group.broadcast([tensor], options))()

    def start_reduce(
        self, tensor: Tensor, op: dist.ReduceOp.RedOpType, timeout: timedelta = LONG_TIMEOUT
    ) -> Callable[[], None]:
        options: Any = dist.AllreduceOptions()
        options.reduceOp, options.timeout = op, timeout
        return self._start(lambda group: group.allreduce([tensor], options))

    def reduce(
        self,
        numbers: Sequence[float],
        op: dist.ReduceOp.RedOpType,
        timeout: timedelta = LONG_TIMEOUT,
    ) -> list[float]:
        """Collective. Each of `numbers`, combined over the ranks."""
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.size > 1:
            self.start_reduce(tensor, op, timeout)()
        return tensor.tolist()

    def any(self, flag: bool) -> bool:
        """Collective. Whether `flag` is set on any rank."""
        return bool(self.reduce([flag], dist.ReduceOp.MAX)[0])

    # Python values. torch's send_object_list refuses a group that is not registered with it.

    def broadcast(self, value: T, source: int = 0) -> T:
        """Collective. The `value` of the rank `source`."""
        if self.size == 1:
            return value
        if source and self.rank == source:
            self._send_value(value, 0)
        if self.rank == 0:
            value = self._receive_value(source) if source else value
            data = _pack(value)
            self._broadcast_tensor(_number(len(data)))
            self._broadcast_tensor(data)
            return value
        self._broadcast_tensor(size := _number())
        self._broadcast_tensor(data := torch.empty(int(size), dtype=torch.uint8, device="cpu"))
        return _unpack(data)

    def _send_value(self, value: object, to: int) -> None:
        self.send(_number(len(data := _pack(value))), to)()
        self.send(data, to)()

    def _receive_value(self, source: int) -> Any:
        self.receive(size := _number(), source)()
        self.receive(data := torch.empty(int(size), dtype=torch.uint8, device="cpu"), source)()
        return _unpack(data)

    def gather(self, value: T) -> list[T]:
        """Collective. Every rank's `value` on rank 0, and an empty list on the others."""
        if self.rank:
            self._send_value(value, 0)
            return []
        return [value, *map(self._receive_value, range(1, self.size))]

    def scatter(self, values: Sequence[T]) -> T:
        """Collective. This rank's item of rank 0's `values`."""
        if self.rank:
            return self._receive_value(0)
        for rank in range(1, self.size):
            self._send_value(values[rank], rank)
        return values[0]

    def distinct(self, value: T, timeout: timedelta = LONG_TIMEOUT) -> list[tuple[list[int], T]]:
        """Collective. Each different `value`, with the ranks that have it, lowest rank first.

        Most ranks agree, so they compare digests, and each value travels once.
        """
        digest = xxhash.xxh3_64_intdigest(pickle.dumps(value)) >> 12  # exact in a float64
        highest, negated_lowest = self.reduce([digest, -digest], dist.ReduceOp.MAX, timeout)
        if highest == -negated_lowest:
            return [(list(range(self.size)), value)]
        holders: dict[int, list[int]] = {}
        for rank, found in enumerate(self.broadcast(self.gather(digest))):
            holders.setdefault(found, []).append(rank)
        return [(ranks, self.broadcast(value, ranks[0])) for ranks in holders.values()]

    # Failing together

    def together(self, work: Callable[[], T], doing: str) -> T:
        """Collective. Run `work` and return its result, or raise on every rank if it fails on any.

        A `ValueError` stays one. Anything else becomes an `EMAError` that says what we were
        `doing`.
        """
        report = failure = None
        try:
            result = work()
        except LostContact:
            raise
        except Exception as error:
            failure = error
            if type(error) is ValueError or isinstance(error, EMAError):
                report = type(error), str(error)
            else:
                report = EMAError, f"Could not {doing}: {cause(error)}"
        mine = [self.rank, 1] if report else [self.size, 0]
        first, all_failed = map(int, self.reduce(mine, dist.ReduceOp.MIN))
        if first == self.size:
            return result
        kind, message = self.broadcast(report, first) or (EMAError, "")
        self._shared_failure = message + ("" if all_failed else f" (on rank {first})")
        raise kind(self._shared_failure) from failure

    def on_rank_zero(self, work: Callable[[], T], doing: str) -> T:
        """Collective. Run `work` on rank 0 alone, and give its result or its failure to all."""
        result: Any = self.together(lambda: work() if self.rank == 0 else None, doing)
        return self.broadcast(result)

    def clear_up(self, error: EMAError, work: Callable[[], object]) -> None:
        """After an `error` that all ranks raised: none goes on until rank 0 has done `work`.

        If `work` raises an `EMAError`, it has found the real cause, and all ranks raise that.
        """
        real_cause = None
        if self.rank == 0:
            try:
                work()
            except OSError:
                pass  # the first error says more, and the next write clears up
            except EMAError as found:
                real_cause = str(found)
        if not isinstance(error, LostContact) and (real_cause := self.broadcast(real_cause)):
            raise EMAError(real_cause) from error

    def agree_on(self, read: Callable[[], dict[str, Any]]) -> Any:
        """Collective. The values of the arguments that `read` checks, which must not differ."""
        arguments = self.together(read, "read the arguments")
        for ranks, other in (found := self.distinct(arguments))[1:]:
            for name, value in found[0][1].items():
                if other[name] != value:
                    raise ValueError(
                        f"{name} is {value} on rank 0 but {other[name]} on rank {ranks[0]}. "
                        "This call is collective: make it with the same arguments on every rank."
                    )
        return arguments.values()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """If this rank leaves the block by itself, the others fail and do not wait for it."""
        try:
            yield
        except BaseException as error:
            if self.line and not self._is_raised_on_all(self.line, error):
                self.line.close(will_return=not isinstance(error, LostContact))
            raise

    def _is_raised_on_all(self, line: Connection, error: BaseException) -> bool:
        if isinstance(error, LostContact) or not isinstance(error, EMAError | ValueError):
            return False
        return str(error) == self._shared_failure or line.have_all_raised()

    def for_the_background(self) -> "Ranks":
        """Collective. The same ranks, on a connection that only the background thread uses."""
        if self.line is None or self.training is None:
            return self
        line = connection.beside(self.training, "background")
        if self.any(line.group is None):
            line.open()
        return Ranks(line)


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
        if self._ranks.line:
            self._ranks.line.before_next_call.append(self._leave)

    def __exit__(self, *_: object) -> None:
        self._leave()

    def all_go_on(self) -> bool:
        """Collective."""
        if not self._is_over:
            with self._ranks.in_step():
                self._is_over = self._ranks.any(False)
        return not self._is_over

    def _leave(self) -> None:
        line, was_over = self._ranks.line, self._is_over
        self._is_over = True
        if line and not was_over and not sys.is_finalizing():
            with suppress(LostContact):
                has_left = torch.ones(1, dtype=torch.float64, device="cpu")
                line.before_next_call.append(self._ranks.start_reduce(has_left, dist.ReduceOp.MAX))


def _enter(ranks: Ranks, line: Connection, name: str) -> list[tuple[list[int], str]]:
    """The calls that the ranks have entered."""
    while True:
        if line.group is None:
            line.open()
        began = time.monotonic()
        try:
            calls = ranks.distinct(name, line.entry_timeout)
        except LostContact:
            # A rank that only saw another one go must not promise to return: the remaining ranks
            # would take the dead one for alive, and wait for it.
            timed_out = time.monotonic() - began >= line.entry_timeout.total_seconds()
            can_reconnect = line.group is not None and line.was_closed_by_the_living()
            line.close(will_return=timed_out)
            if not can_reconnect:
                raise Absent from None
        else:
            return calls


@contextmanager
def call(name: str, process_group: Group, purpose: str = "foreground") -> Iterator[Ranks]:
    """Enter the collective call `name`, once every rank of the group has."""
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise ValueError(
            f"process_group must be None or a group that this rank is in, not {process_group!r}. "
            f"Only the group's own ranks call {name}()."
        )
    training = process_group or (dist.group.WORLD if dist.is_initialized() else None)
    if training is None or training.size() == 1:
        yield Ranks()
        return
    line = connection.beside(training, purpose)
    line.finish_unfinished()
    ranks = Ranks(line, training)
    advice = "It is collective: every rank must make it, in the same order."
    with ranks.in_step():
        try:
            (_, first), *others = _enter(ranks, line, name)
        except Absent:
            raise EMAError(
                f"{name}() was called on rank {line.rank}, but other ranks have ended or did not "
                f"call it within {line.entry_timeout.total_seconds():g} s. {advice}"
            ) from None
        if others:
            (rank, *_), other = others[0]
            raise EMAError(f"Rank 0 called {first}(), but rank {rank} called {other}(). {advice}")
        yield ranks


class Poll:
    """A question to all ranks at every step, whose answer travels while the next step runs."""

    def __init__(self, name: str, process_group: Group) -> None:
        """Collective."""
        with call(name, process_group, purpose="poll") as self._ranks:
            self._flags = torch.zeros(1, dtype=torch.float64, device="cpu")
            self._wait: Callable[[], None] | None = None

    def any(self, flag: bool) -> bool:
        """Collective. Whether `flag` was set on any rank at an earlier call."""
        line = self._ranks.line
        if line is None:
            return flag
        if self._wait in line.before_next_call:
            line.before_next_call.remove(self._wait)
            self._wait()
        answer = bool(self._flags)
        self._flags = torch.tensor([flag or answer], dtype=torch.float64, device="cpu")
        self._wait = self._ranks.start_reduce(self._flags, dist.ReduceOp.MAX, line.entry_timeout)
        line.before_next_call.append(self._wait)
        return answer


# One thread that runs saves and exports in the order of their calls, while training goes on.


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


# Python closes all thread pools before it waits for them, and a store's client needs one to look up
# a host. These calls run before that, the last one first; those of `atexit` would come too late.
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
            with ranks.in_step():
                work(ranks)
        except Exception as error:
            # Nobody may look at the future until the run is over.
            log.error(f"Writing {path} in the background failed: {error}")
            future.set_exception(error)
        else:
            future.set_result(written)

    _pending.append(_thread.submit(run))
    return future
