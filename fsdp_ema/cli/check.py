"""`fsdp-ema check`: starting the ranks, running each case, and printing the results."""

import json
import os
import statistics
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .._base import arguments
from .._base.messages import cause
from .._storage import filesystem
from .._version import __version__
from ..ema import EMA
from . import check_cases

_TIMEOUT = timedelta(minutes=2)


def _time_over_lerp(mesh: DeviceMesh) -> float:
    """The median time of an update of this rank's shards, over that of one flat `lerp_`."""
    size = 1 << (20 if mesh.device_type == "cpu" else 24)
    with torch.device(mesh.device_type):
        ema = EMA(nn.ParameterList(torch.rand(size) for _ in range(16)), 0.999)
        shadow, live = torch.rand(2, 16 * size)

    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        for _ in range(5):
            work()
        shadow[0].item()  # waits for the device
        return time.perf_counter() - began

    return statistics.median(
        seconds(ema.update) / seconds(partial(shadow.lerp_, live, 0.001)) for _ in range(9)
    )


@contextmanager
def _mesh() -> Iterator[DeviceMesh]:
    """Over the ranks that torchrun has started, or else over this process alone."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator else "cpu"
    with ExitStack() as stack:
        if not dist.is_initialized():
            if accelerator:
                torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
            alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            backend = dist.get_default_backend_for_device(kind)
            dist.init_process_group(
                backend, timeout=_TIMEOUT, **{} if "RANK" in os.environ else alone
            )
            stack.callback(dist.destroy_process_group)
        yield init_device_mesh(kind, (dist.get_world_size(),))


def _failures(path: Callable[[], None]) -> dict[int, str]:
    """Collective. What has gone wrong, by the lowest rank on which it has."""
    failure = ""
    try:
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")  # three steps make a poor average, and it says so
            path()
    except Exception as error:
        failure = str(error) if isinstance(error, AssertionError) else cause(error)
    outcomes = [""] * dist.get_world_size()
    dist.all_gather_object(outcomes, failure)
    return {outcomes.index(each): each for each in dict.fromkeys(outcomes) if each}


def run_check(args: Namespace) -> tuple[str, int]:
    root = arguments.path("--folder", args.folder or ".")
    with _mesh() as mesh:
        names = [f".fsdp-ema-check-{uuid4().hex[:8]}"]
        dist.broadcast_object_list(names)
        folder, is_first = root / names[0], dist.get_rank() == 0
        try:
            failures = {
                name: _failures(partial(path, mesh, folder / str(number)))
                for number, (name, path) in enumerate(check_cases.CASES.items())
            }
        finally:
            if is_first:
                filesystem.storage_for(folder).remove_tree(folder)
        speed = _time_over_lerp(mesh)
        device = torch.cuda.get_device_name() if mesh.device_type == "cuda" else mesh.device_type
        setup = {"fsdp_ema": __version__, "torch": str(torch.__version__), "device": device}
        setup |= {"backend": str(dist.get_backend()), "ranks": str(mesh.size())}
    status = int(any(failures.values()))
    if not is_first:
        return "", 0  # at another rank's failure, torchrun would end rank 0 before it has printed
    if args.json:
        report = {"ok": not status, **setup, "failures": failures, "update_over_lerp": speed}
        return json.dumps(report, indent=2), status
    lines = [", ".join(f"{name} {value}" for name, value in setup.items())]
    for name, found in failures.items():
        failed = [f"FAILED  {name}, on rank {rank}: {text}" for rank, text in found.items()]
        lines += failed or [f"ok      {name}"]
    return "\n".join([*lines, f"An update takes {speed:.2f} times a flat lerp_."]), status
