"""The ranks of one collective call: they exchange values, and a failure on one raises on all."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from .._base.arguments import Group
from .._base.messages import cause
from ..errors import EMAError
from .connection import LONG_TIMEOUT, Connection, Wait, side_group_for

T = TypeVar("T")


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

    def __init__(self, connection: Connection | None = None, training: Group = None) -> None:
        self.connection, self.training = connection, training
        self._shared_failure: str | None = None  # the last one that `together` raised on all ranks
        self.rank, self.size = (connection.rank, connection.size) if connection else (0, 1)

    def device_to_send_from(self, device: torch.device) -> torch.device:
        """For a collective on the training group: `device`, if that group can send from there."""
        kinds = self.connection.training_device_types if self.connection else [device.type]
        return device if device.type in kinds else torch.empty(0, device=kinds[0]).device

    # Tensors. The connection is only made between rank 0 and each other rank, and for a ring and a
    # tree, so nothing else is offered.

    def _start(self, begin: Callable[[Any], Any]) -> Wait:
        """Begin an operation on our own group. Returns the call that waits for its end."""
        assert self.connection
        with _noticing_lost_contact():
            if self.connection.group is None:
                raise RuntimeError("the connection is closed")
            started = [begin(self.connection.group)]

        def finish(timeout: timedelta = LONG_TIMEOUT) -> None:
            with _noticing_lost_contact():
                started.pop().wait(timeout)

        return finish

    def send(self, tensor: Tensor, to: int) -> Wait:
        return self._start(lambda group: group.send([tensor], to, 0))

    def receive(self, tensor: Tensor, source: int) -> Wait:
        return self._start(lambda group: group.recv([tensor], source, 0))

    def _broadcast_tensor(self, tensor: Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, LONG_TIMEOUT
        self._start(lambda group: group.broadcast([tensor], options))()

    def start_reduce(
        self, tensor: Tensor, op: dist.ReduceOp.RedOpType, timeout: timedelta = LONG_TIMEOUT
    ) -> Wait:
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

    def clean_up_after(self, error: EMAError, work: Callable[[], object]) -> None:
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
    def disconnecting_on_error(self) -> Iterator[None]:
        """If this rank leaves the block by itself, the others fail and do not wait for it."""
        try:
            yield
        except BaseException as error:
            if self.connection and not self._is_raised_on_all(self.connection, error):
                self.connection.close(will_return=not isinstance(error, LostContact))
            raise

    def _is_raised_on_all(self, connection: Connection, error: BaseException) -> bool:
        if isinstance(error, LostContact) or not isinstance(error, EMAError | ValueError):
            return False
        return str(error) == self._shared_failure or connection.have_all_raised()

    def for_the_background(self) -> "Ranks":
        """Collective. The same ranks, on a connection that only the background thread uses."""
        if self.connection is None or self.training is None:
            return self
        connection = side_group_for(self.training, "background")
        if self.any(connection.group is None):
            connection.open()
        return Ranks(connection)
