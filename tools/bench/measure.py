"""Timers, memory gauges and the rows that they fill."""

import ctypes
import gc
import random
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

MIB = 1 << 20


class Setup(NamedTuple):
    mesh: DeviceMesh
    folder: Path  # empty, and shared by the ranks
    shrink: int  # sizes are divided by this, for a quick trial
    rounds: int

    @property
    def device(self) -> str:
        return self.mesh.device_type


@dataclass
class Row:
    case: str
    what: str
    value: float
    unit: str
    spread: tuple[float, float] | None = None  # the quartiles over the rounds
    ms: float | None = None
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least


def seconds(work: Callable[[], object]) -> float:
    """Until the device has finished it too."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def interleave(
    works: Mapping[str, Callable[[], object]], rounds: int, between: Callable[[], object] = bool
) -> dict[str, np.ndarray]:
    """Seconds of each work in each round. The order is shuffled, alike on all ranks."""
    times: dict[str, list[float]] = {name: [] for name in works}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(works), len(works)):
            between()
            dist.barrier()
            times[name].append(seconds(works[name]))
    return {name: np.array(found) for name, found in times.items()}


def ratio(case: str, what: str, times: np.ndarray, base: np.ndarray, unit: str, **target) -> Row:
    """Each round is compared with itself, so that a drift of the machine cancels."""
    low, median, high = np.percentile(times / base, [25, 50, 75]).tolist()
    return Row(case, what, median, unit, (low, high), 1e3 * float(np.median(times)), **target)


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_mib(work: Callable[[], object], device: str = "cpu") -> float:
    """How far memory rose during `work`: resident on the host, or allocated on a GPU."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / MIB
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory that is reused would not count
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    work()
    return (_status("VmHWM") - before) / MIB


def worst_rank(value: float) -> float:
    values = [0.0] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return max(values)
