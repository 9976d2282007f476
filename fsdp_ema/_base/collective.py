"""Steps that all ranks take together, so that a failure on one is raised on every one."""

import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from ..errors import EMAError, cause, warn
from . import connection
from .connection import LONG_TIMEOUT, Absent, Connection

T = TypeVar("T")
Group = dist.ProcessGroup | None


class LostContact(EMAError):
    """Another rank ended, or left the call."""


def _pack(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _unpack(data: Tensor) -> Any:
    return pickle.loads(data.numpy().data)


def _number(value: int = 0) -> Tensor:
    return torch.tensor([value], device="cpu")


class Ranks:
    """The ranks of one collective call, fixed when it began. Tensors given to it are on the host.

    With no arguments, it is one process by itself.
    """

    def __init__(
        self,
        line: Connection | None = None,
        training: Group = None,
        device: torch.device | None = None,
    ) -> None:
        """With a `device`, tensors go through it and over the `training` group."""
        self.line, self._training, self._device = line, training, device
        self.rank, self.size = (line.rank, line.size) if line else (0, 1)
        self.any_flagged = False  # whether any rank entered the call with `flag` set

    # Tensors

    def _training_device(self) -> torch.device | None:
        """Set if tensors go over the training group, which may send from one device only."""
        if self._device is None and self.line and self.line.failure:
            return self.line.training_device
        return self._device

    def for_tensors_on(self, device: torch.device) -> tuple["Ranks", torch.device]:
        """These ranks on the quickest way for tensors of `device`, and the device to send from."""
        if self.line and device.type != "cpu" and device.type in self.line.training_device_types:
            return Ranks(self.line, self._training, device), device
        return self, torch.device("cpu")

    def _start(self, begin: Callable[[Any, Tensor], Any], tensor: Tensor) -> Callable[[], None]:
        """Begin to send or to fill `tensor`. Returns the call that waits for the end of that."""
        line, device = self.line, self._training_device()
        assert line
        wire = tensor.to(device) if device else tensor

        def watched(step: Callable[[], Any]) -> Any:
            try:
                return step()
            except RuntimeError as error:
                raise LostContact(
                    "Lost contact with another rank, which ended or was interrupted in the middle "
                    f"of this call ({cause(error)[:200]}). Its own log has the reason."
                ) from None

        def start() -> Any:
            if (group := self._training if device else line.group) is None:
                raise RuntimeError("the connection is closed")
            return begin(group, wire)

        started = [watched(start)]

        def finish() -> None:
            watched(lambda: started.pop().wait(*() if device else [LONG_TIMEOUT]))
            if wire is not tensor:
                tensor.copy_(wire)

        return finish

    def _options(self, options: Any, timeout: timedelta = LONG_TIMEOUT) -> Any:
        if not self._training_device():
            options.timeout = timeout
        return options

    def send(self, tensor: Tensor, to: int) -> Callable[[], None]:
        return self._start(lambda group, wire: group.send([wire], to, 0), tensor)

    def receive(self, tensor: Tensor, source: int) -> Callable[[], None]:
        return self._start(lambda group, wire: group.recv([wire], source, 0), tensor)

    def spread(self, tensor: Tensor, source: int) -> Callable[[], None]:
        """Collective. Begin to fill `tensor` with that of the rank `source`."""
        options = self._options(dist.BroadcastOptions())
        options.rootRank = source
        return self._start(lambda group, wire: group.broadcast([wire], options), tensor)

    def start_reduce(
        self, tensor: Tensor, op: dist.ReduceOp.RedOpType, timeout: timedelta = LONG_TIMEOUT
    ) -> Callable[[], None]:
        options = self._options(dist.AllreduceOptions(), timeout)
        options.reduceOp = op
        return self._start(lambda group, wire: group.allreduce([wire], options), tensor)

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

    # Python values

    def broadcast(self, value: T, source: int = 0) -> T:
        """Collective. The `value` of the rank `source`."""
        if self.size == 1:
            return value
        if self.rank == source:
            data = _pack(value)
            self.spread(_number(len(data)), source)()
            self.spread(data, source)()
            return value
        self.spread(size := _number(), source)()
        self.spread(data := torch.empty(int(size), dtype=torch.uint8, device="cpu"), source)()
        return _unpack(data)

    def _send_value(self, value: Any, to: int) -> None:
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

    def distinct(self, value: T) -> list[tuple[list[int], T]]:
        """Collective. Each different `value`, with the ranks that have it, lowest rank first."""
        return self.compare(value, False, LONG_TIMEOUT)[0]

    def compare(
        self, value: T, flag: bool, timeout: timedelta
    ) -> tuple[list[tuple[list[int], T]], bool]:
        """Collective. `distinct(value)` and `any(flag)`, in one all-reduce if the values are equal.

        Most ranks agree, so they compare digests, and each value travels once.
        """
        digest = xxhash.xxh3_64_intdigest(pickle.dumps(value)) >> 12  # exact in a float64
        highest, negated_lowest, any_flag = self.reduce(
            [digest, -digest, flag], dist.ReduceOp.MAX, timeout
        )
        if highest == -negated_lowest:
            return [(list(range(self.size)), value)], bool(any_flag)
        holders: dict[int, list[int]] = {}
        for rank, found in enumerate(self.broadcast(self.gather(digest))):
            holders.setdefault(found, []).append(rank)
        values = [(ranks, self.broadcast(value, ranks[0])) for ranks in holders.values()]
        return values, bool(any_flag)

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
        raise kind(message + ("" if all_failed else f" (on rank {first})")) from failure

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
            shared = isinstance(error, EMAError | ValueError) and not isinstance(error, LostContact)
            if self.line and not shared:
                self.line.close(will_return=not isinstance(error, LostContact))
            raise

    def for_the_background(self) -> "Ranks":
        """Collective. The same ranks, on a connection that only the background thread uses."""
        if self.line is None or self._training is None:
            return self
        line = connection.beside(self._training, "background")
        if not self.line.failure and self.any(line.group is None):
            line.open()
        if failure := self.line.failure or line.failure:
            raise EMAError(
                f"Background work needs a gloo group, and gloo cannot connect the ranks. {failure} "
                "Or use the blocking call."
            )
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
        if line and not was_over:
            with suppress(LostContact):
                has_left = torch.ones(1, dtype=torch.float64, device="cpu")
                line.before_next_call.append(self._ranks.start_reduce(has_left, dist.ReduceOp.MAX))


def _enter(ranks: Ranks, line: Connection, name: str, flag: bool) -> list[tuple[list[int], str]]:
    """The calls that the ranks have entered."""
    while True:
        if line.group is None and not line.failure:
            line.open()
            if line.failure:
                warn(
                    "gloo cannot connect the ranks, so fsdp_ema uses the training group, whose "
                    f"timeout a slow write may trip. {line.failure}"
                )
        began = time.monotonic()
        try:
            calls, ranks.any_flagged = ranks.compare(name, flag, line.entry_timeout)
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
def call(name: str, process_group: Group, flag: bool = False) -> Iterator[Ranks]:
    """Enter the collective call `name`, once every rank of the group has."""
    if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
        raise ValueError(
            f"process_group must be None or a group that this rank is in, not {process_group!r}. "
            f"Only the group's own ranks call {name}()."
        )
    training = process_group or (dist.group.WORLD if dist.is_initialized() else None)
    if training is None or training.size() == 1:
        alone = Ranks()
        alone.any_flagged = flag
        yield alone
        return
    line = connection.beside(training, "foreground")
    while line.before_next_call:
        with suppress(LostContact):  # entering the call finds that out too
            line.before_next_call.pop(0)()
    ranks = Ranks(line, training)
    advice = "It is collective: every rank must make it, in the same order."
    with ranks.in_step():
        try:
            (_, first), *others = _enter(ranks, line, name, flag)
        except Absent:
            raise EMAError(
                f"{name}() was called on rank {line.rank}, but other ranks have ended or did not "
                f"call it within {line.entry_timeout.total_seconds():g} s. {advice}"
            ) from None
        if others:
            (rank, *_), other = others[0]
            raise EMAError(f"Rank 0 called {first}(), but rank {rank} called {other}(). {advice}")
        yield ranks
