"""The ranks of one collective call: they exchange values, and a failure on one raises on all.

[Note: failing together]
This note continues [Note: a collective call], and adds two words:

- A *shared failure* is an error that `Ranks.together` raises on every rank.
- A *refusal* is any other `ValueError` or `EMAError` inside a call, except `LostContact`. Most are
  raised by every rank, because all have checked the same exchanged values.

If one rank simply raised in the middle of a call, the others would wait for it in their next
exchange. Two mechanisms prevent that.

First, a step that may fail on only some ranks runs inside `Ranks.together`. After the step, an
all-reduce finds the lowest rank that failed. That rank broadcasts its error, and all ranks raise
it. They have all made the same exchanges, so the connection stays open.

Second, the whole call runs inside `Ranks.disconnecting_on_error`, which sees each error that leaves
the call. It keeps the connection open only if every rank is known to be raising:

    a shared failure           The connection stays open.
    a refusal                  The ranks count themselves through the store. The connection stays
                               open if all report within `REFUSAL_TIMEOUT`. Otherwise this rank
                               closes it, and promises to return.
    `LostContact`              Another rank has gone. This rank closes too, and promises nothing.
    any other, such as Ctrl-C  This rank closes the connection, and promises to return.

Closing makes the ranks that wait for this rank raise `LostContact`. They close in turn, so the
failure reaches all who wait. [Note: the connection] explains the promise, and how the next call
reconnects.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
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
from .connection import LONG_TIMEOUT, MESSAGE_TAG, Connection, Wait, connection_for

T = TypeVar("T")


class LostContact(EMAError):
    """Another rank has ended or left the call, or an exchange has timed out."""


@contextmanager
def _noticing_lost_contact() -> Iterator[None]:
    """Turn the `RuntimeError` of a failed gloo operation into `LostContact`."""
    try:
        yield
    except RuntimeError as error:
        raise LostContact(
            "Lost contact with another rank, which ended or was interrupted in the middle of this "
            f"call ({cause(error)[:200]}). Its own log has the reason."
        ) from None


def _pack(value: object) -> Tensor:
    """Return the pickle of `value` as a tensor of bytes."""
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _unpack(data: Tensor) -> Any:
    """Return the value that another rank gave to `_pack`."""
    return pickle.loads(data.numpy().data)


def _length_tensor(length: int = 0) -> Tensor:
    """Return the message that goes ahead of a pickle, to say how many bytes it has."""
    return torch.tensor([length], device="cpu")


def _type_and_message(error: Exception, doing: str) -> tuple[type[Exception], str]:
    """Return the type and the message of the error that all ranks raise in place of `error`."""
    if type(error) is ValueError or isinstance(error, EMAError):
        return type(error), str(error)
    return EMAError, f"Could not {doing}: {cause(error)}"


class Ranks:
    """The ranks of one collective call, fixed when it began, and the exchanges between them.

    `Ranks()` with no arguments is one process by itself, whose collective methods need no exchange.
    All tensors that are given to the methods must be on the host.

    Attributes:
        rank: This rank's number in the training group.
        size: The number of ranks.
        connection: The connection for the exchanges, or None for a process by itself.
        training: The training group. It is None for a process by itself, and in the background.
    """

    def __init__(self, connection: Connection | None = None, training: Group = None) -> None:
        self.connection = connection
        self.training = training
        self.rank = 0 if connection is None else connection.rank
        self.size = 1 if connection is None else connection.size
        # The message of the last error that `together` raised on all ranks.
        self._shared_failure: str | None = None

    def device_to_send_from(self, device: torch.device) -> torch.device:
        """Return the device on which to put tensors for a collective of the training group.

        That is `device` if the group can send from there, and else a device that the group can use.
        """
        if self.connection is None:
            return device
        device_types = self.connection.training_device_types
        if device.type in device_types:
            return device
        # An empty tensor tells the index of the current device of that type.
        return torch.empty(0, device=device_types[0]).device

    def for_the_background(self) -> "Ranks":
        """Collective. Return the same ranks, on the connection of the background thread."""
        if self.connection is None or self.training is None:
            return self
        connection = connection_for(self.training, "background")
        # Opening takes all ranks, and a failed job may have closed the connection on only some.
        if self.any(connection.group is None):
            connection.open()
        return Ranks(connection)

    # Exchanging tensors. The connection joins only rank 0 with each other rank, a ring and a tree.
    # So every send and receive has rank 0 at one end, and every broadcast starts there.

    def _start(self, begin: Callable[[dist.ProcessGroup], dist.Work]) -> Wait:
        """Begin an exchange by calling `begin` with our group. Return the wait for its end."""
        assert self.connection
        with _noticing_lost_contact():
            if self.connection.group is None:
                raise RuntimeError("the connection is closed")
            # `wait` takes the work out of this list, and so does not keep it alive afterwards.
            started = [begin(self.connection.group)]

        def wait(timeout: timedelta = LONG_TIMEOUT) -> None:
            with _noticing_lost_contact():
                started.pop().wait(timeout)

        return wait

    def send(self, tensor: Tensor, to: int) -> Wait:
        """Begin to send `tensor` to the rank `to`. Call the result to wait for the end."""
        return self._start(lambda group: group.send([tensor], to, MESSAGE_TAG))

    def receive(self, tensor: Tensor, source: int) -> Wait:
        """Begin to fill `tensor` from the rank `source`. Call the result to wait for the end."""
        return self._start(lambda group: group.recv([tensor], source, MESSAGE_TAG))

    def _broadcast_tensor(self, tensor: Tensor) -> None:
        """Collective. Fill `tensor` on every rank with the values of rank 0."""
        options = dist.BroadcastOptions()
        options.rootRank = 0
        options.timeout = LONG_TIMEOUT
        wait = self._start(lambda group: group.broadcast([tensor], options))
        wait()

    def start_reduce(
        self, tensor: Tensor, op: dist.ReduceOp.RedOpType, timeout: timedelta = LONG_TIMEOUT
    ) -> Wait:
        """Collective. Begin to all-reduce `tensor` in place. Call the result to wait for it."""
        options: Any = dist.AllreduceOptions()  # torch's stubs do not allow a `RedOpType` here
        options.reduceOp = op
        options.timeout = timeout
        return self._start(lambda group: group.allreduce([tensor], options))

    def reduce(
        self,
        numbers: Sequence[float],
        op: dist.ReduceOp.RedOpType,
        timeout: timedelta = LONG_TIMEOUT,
    ) -> list[float]:
        """Collective. Return each of `numbers`, combined over the ranks by `op` in float64."""
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.size > 1:
            wait = self.start_reduce(tensor, op, timeout)
            wait()
        return tensor.tolist()

    def any(self, flag: bool) -> bool:
        """Collective. Return whether `flag` is set on any rank."""
        (highest,) = self.reduce([flag], dist.ReduceOp.MAX)
        return bool(highest)

    # Exchanging Python values. Each travels as two messages: the length of its pickle, and the
    # pickle. We cannot use torch's send_object_list, which refuses a group that is not registered.

    def _send_value(self, value: object, to: int) -> None:
        """Send `value` to the rank `to`, and wait until it is sent."""
        data = _pack(value)
        for message in (_length_tensor(len(data)), data):
            wait = self.send(message, to)
            wait()

    def _receive_value(self, source: int) -> Any:
        """Wait for the value that the rank `source` sends, and return it."""
        length = _length_tensor()
        wait = self.receive(length, source)
        wait()
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        wait = self.receive(data, source)
        wait()
        return _unpack(data)

    def broadcast(self, value: T, source: int = 0) -> T:
        """Collective. Return the `value` of the rank `source`."""
        if self.size == 1:
            return value
        # A broadcast starts at rank 0, so another source first hands its value to rank 0.
        if source != 0:
            if self.rank == source:
                self._send_value(value, 0)
            elif self.rank == 0:
                value = self._receive_value(source)

        if self.rank == 0:
            data = _pack(value)
            self._broadcast_tensor(_length_tensor(len(data)))
            self._broadcast_tensor(data)
            return value
        length = _length_tensor()
        self._broadcast_tensor(length)
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self._broadcast_tensor(data)
        return _unpack(data)

    def gather(self, value: T) -> list[T]:
        """Collective. Return every rank's `value` on rank 0, and an empty list on the others."""
        if self.rank != 0:
            self._send_value(value, 0)
            return []
        values = [value]
        for rank in range(1, self.size):
            values.append(self._receive_value(rank))
        return values

    def scatter(self, values: Sequence[T]) -> T:
        """Collective. Return this rank's item of rank 0's `values`. The others' are ignored."""
        if self.rank != 0:
            return self._receive_value(0)
        for rank in range(1, self.size):
            self._send_value(values[rank], rank)
        return values[0]

    def distinct(self, value: T, timeout: timedelta = LONG_TIMEOUT) -> list[tuple[list[int], T]]:
        """Collective. Return `(holders, value)` for each different `value` that the ranks have.

        `holders` lists the ranks that have the value, in order. The pairs are sorted by their
        lowest holder, so rank 0's value comes first. Values are the same if their pickles are.

        Most ranks agree, so they compare digests, and each different value travels only once.
        `timeout` is for the first exchange, which is the only one if all ranks agree.
        """
        # Keep 52 bits of the hash, which the float64 of `reduce` holds exactly.
        digest = xxhash.xxh3_64_intdigest(pickle.dumps(value)) >> 12
        # One all-reduce finds both the highest and the lowest digest.
        highest, negated_lowest = self.reduce([digest, -digest], dist.ReduceOp.MAX, timeout)
        if highest == -negated_lowest:
            return [(list(range(self.size)), value)]

        all_digests = self.broadcast(self.gather(digest))
        holders_by_digest: dict[int, list[int]] = {}
        for rank, digest_of_rank in enumerate(all_digests):
            holders_by_digest.setdefault(digest_of_rank, []).append(rank)
        found = []
        for holders in holders_by_digest.values():
            found.append((holders, self.broadcast(value, source=holders[0])))
        return found

    # Failing together. See [Note: failing together].

    def together(self, work: Callable[[], T], doing: str) -> T:
        """Collective. Run `work` and return its result, or raise on every rank if it fails on any.

        All ranks raise the error of the lowest rank that failed. An `EMAError` or a plain
        `ValueError` keeps its type. Any other becomes an `EMAError` that says "Could not {doing}".
        """
        local_error = None
        report = None
        try:
            result = work()
        except LostContact:
            raise  # the connection is broken, so nothing can be shared
        except Exception as error:
            local_error = error
            report = _type_and_message(error, doing)

        # One all-reduce finds the lowest rank that failed, and whether all did. A rank that
        # succeeded gives `size`, which is above every rank.
        has_failed = report is not None
        rank_if_failed = self.rank if has_failed else self.size
        minima = self.reduce([rank_if_failed, int(has_failed)], dist.ReduceOp.MIN)
        first_failed_rank, all_failed = map(int, minima)
        if first_failed_rank == self.size:
            return result

        report = self.broadcast(report, source=first_failed_rank)
        assert report is not None
        error_type, message = report
        if not all_failed:
            message += f" (on rank {first_failed_rank})"
        self._shared_failure = message
        raise error_type(message) from local_error

    def on_rank_zero(self, work: Callable[[], T], doing: str) -> T:
        """Collective. Run `work` on rank 0 alone, and give its result or its failure to all."""
        # The other ranks have None here, until the broadcast.
        result: Any = self.together(lambda: work() if self.rank == 0 else None, doing)
        return self.broadcast(result)

    def clean_up_after(self, error: EMAError, work: Callable[[], object]) -> None:
        """Collective. Run the clean-up `work` on rank 0, after an `error` that all ranks raised.

        No rank goes on until `work` is done. If `work` raises an `EMAError`, it has found the real
        cause, and all ranks raise that. Otherwise the caller should raise `error` again.

        After `LostContact` there can be no exchange, so rank 0 only runs `work`.
        """
        real_cause = None
        if self.rank == 0:
            try:
                work()
            except OSError:
                pass  # `error` says more, and the next write clears up what is left
            except EMAError as found:
                real_cause = str(found)
        if isinstance(error, LostContact):
            return
        real_cause = self.broadcast(real_cause)
        if real_cause:
            raise EMAError(real_cause) from error

    def agree_on(self, read: Callable[[], Mapping[str, object]]) -> ValuesView[Any]:
        """Collective. Return the values of a call's arguments, or raise if they differ by rank.

        `read` checks this rank's arguments, and returns them by name. The values keep that order.
        """
        arguments = self.together(read, "read the arguments")
        (_, arguments_of_rank_0), *others = self.distinct(arguments)
        for holders, other_arguments in others:
            for name, value in arguments_of_rank_0.items():
                if other_arguments[name] != value:
                    raise ValueError(
                        f"{name} is {value} on rank 0 but {other_arguments[name]} on rank "
                        f"{holders[0]}. This call is collective: make it with the same arguments "
                        "on every rank."
                    )
        return arguments.values()

    @contextmanager
    def disconnecting_on_error(self) -> Iterator[None]:
        """Close the connection if this rank raises alone, so that the others do not wait for it."""
        try:
            yield
        except BaseException as error:
            if self.connection and not self._is_raised_on_all(self.connection, error):
                self.connection.close(will_return=not isinstance(error, LostContact))
            raise

    def _is_raised_on_all(self, connection: Connection, error: BaseException) -> bool:
        """Return whether every rank is known to raise. A refusal waits for the others to report."""
        if isinstance(error, LostContact) or not isinstance(error, EMAError | ValueError):
            return False
        if str(error) == self._shared_failure:
            return True
        return connection.have_all_raised()
