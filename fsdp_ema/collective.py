"""Steps that all ranks take together, so that a failure on one is raised on every one."""

import pickle
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import EMAError, cause

T = TypeVar("T")
Group = dist.ProcessGroup | None


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def exchange(work: Callable[[], T], doing: str, group: Group = None) -> list[T]:
    """Collective. Run `work` and return every rank's result, or raise on every rank.

    A `ValueError` stays one. Anything else becomes an `EMAError` that says what we were `doing`.
    """
    result = report = failure = None
    try:
        result = work()
    except Exception as error:
        failure = error
        if type(error) is ValueError or isinstance(error, EMAError):
            report = type(error), str(error)
        else:
            report = EMAError, f"Could not {doing}: {cause(error)}"
    outcomes: list[Any] = [(result, report)] * world_size()
    if world_size() > 1:
        dist.all_gather_object(outcomes, (result, report), group=group)
    failed = [index for index, (_, report) in enumerate(outcomes) if report]
    if failed:
        kind, message = outcomes[failed[0]][1]
        where = "" if len(failed) == len(outcomes) else f" (on rank {failed[0]})"
        raise kind(message + where) from failure
    return [result for result, _ in outcomes]


def together(work: Callable[[], T], doing: str, group: Group = None) -> T:
    """Collective. As `exchange`, but each rank keeps its result to itself."""
    kept: list[T] = []
    exchange(lambda: kept.append(work()), doing, group)
    return kept.pop()


def on_rank_zero(work: Callable[[], T], doing: str, group: Group = None) -> T:
    """Collective. Run `work` on rank 0 alone, and give its result or its failure to all."""
    results: list[Any] = exchange(lambda: work() if rank() == 0 else None, doing, group)
    return results[0]


def distinct(value: T) -> list[tuple[int, T]]:
    """Collective. Each different `value` among the ranks, with the lowest rank that has it.

    Most ranks agree, so they compare digests first, and the traffic does not grow with them.
    """
    digests = exchange(lambda: blake2b(pickle.dumps(value)).digest(), "compare the ranks")
    first = sorted({digest: index for index, digest in reversed([*enumerate(digests)])}.values())
    values: list[Any] = exchange(lambda: value if rank() in first else None, "compare the ranks")
    return [(index, values[index]) for index in first]


def require_same(**arguments: object) -> None:
    """Collective. Refuse an argument that differs between ranks."""
    by_rank = exchange(lambda: arguments, "compare the arguments")
    for index, other in enumerate(by_rank):
        for name, value in by_rank[0].items():
            if other.get(name) != value:
                raise ValueError(
                    f"{name} is {value} on rank 0 but {other.get(name)} on rank {index}. "
                    "This call is collective: make it with the same arguments on every rank."
                )


def _wire() -> torch.device:
    """A device whose tensors the default process group can send."""
    return torch.device(dist.get_backend_config().partition(":")[0])


def send_to_rank_zero(tensor: Tensor) -> None:
    dist.send(tensor.contiguous().view(-1).view(torch.uint8).to(_wire()), dst=0)


def receive(source: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=_wire())
    dist.recv(tensor.view(-1).view(torch.uint8), src=source)
    return tensor
