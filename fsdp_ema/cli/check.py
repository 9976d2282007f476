"""`fsdp-ema check`: joining the ranks, running each path, and printing each result as it comes."""

import faulthandler
import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .._base import arguments
from .._base.locations import Location
from .._base.messages import cause
from .._storage import filesystem
from .._version import __version__
from . import check_cases, check_timing
from .check_referee import Outcome, Referee

_TIMING = "timing"


@contextmanager
def _mesh() -> Iterator[DeviceMesh]:
    """A mesh over the ranks that torchrun has started, or else over this process alone."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator else "cpu"
    with ExitStack() as stack:
        if not dist.is_initialized():
            if accelerator:
                torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
            alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            backend = dist.get_default_backend_for_device(kind)
            dist.init_process_group(backend, **{} if "RANK" in os.environ else alone)
            stack.callback(dist.destroy_process_group)
        yield init_device_mesh(kind, (dist.get_world_size(),))


class _Report:
    """What rank 0 prints. With `--json`, the lines go to stderr, and the JSON comes at the end."""

    def __init__(self, mesh: DeviceMesh, as_json: bool) -> None:
        self._as_json, self._is_printed = as_json, dist.get_rank() == 0
        self._failures: dict[str, dict[int, str]] = {}
        self.times: dict[str, float] = {}
        kind = mesh.device_type
        self._setup = {
            "fsdp_ema": __version__,
            "torch": str(torch.__version__),
            "device": torch.cuda.get_device_name() if kind == "cuda" else kind,
            "backend": str(dist.get_backend()),
            "ranks": str(mesh.size()),
        }
        self.line(", ".join(f"{name} {value}" for name, value in self._setup.items()))

    def line(self, text: str) -> None:
        if self._is_printed:
            print(text, file=sys.stderr if self._as_json else sys.stdout, flush=True)

    def add(self, name: str, outcome: Outcome) -> None:
        self._failures[name] = outcome.failures
        for rank, text in outcome.failures.items():
            self.line(f"FAILED  {name}, on rank {rank}: {text}")
        if not outcome.failures:
            self.line(f"ok      {name}")

    def end(self) -> int:
        """Print the end of the report, and return this rank's exit status."""
        if not self._is_printed:
            return 0  # at another rank's failure, torchrun would end rank 0 before it has printed
        has_failed = any(self._failures.values())
        if self.times:
            self.line(check_timing.describe(self.times))
        if self._as_json:
            times = dict.fromkeys(check_timing.NAMES) | self.times
            report = {"ok": not has_failed, **self._setup, "failures": self._failures, **times}
            print(json.dumps(report, indent=2), flush=True)
        return int(has_failed)


def _clear(folder: Location, report: _Report) -> None:
    """On rank 0, remove what a path has written. A failure must not hide the path's own."""
    if dist.get_rank() == 0:
        try:
            filesystem.storage_for(folder).remove_tree(folder)
        except Exception as error:
            report.line(f"Could not remove {folder}: {cause(error)}")


def run_check(args: Namespace) -> tuple[str, int]:
    root = arguments.path("--folder", args.folder or ".")
    filesystem.storage_for(root)  # it refuses a URL that cannot be served
    faulthandler.enable(sys.__stderr__ or 2)  # if a rank crashes, its stack names the path
    with _mesh() as mesh, torch.enable_grad():
        referee, report = Referee(), _Report(mesh, args.json)
        top = root / f".fsdp-ema-check-{referee.token}"
        paths = {
            name: partial(case, mesh, top / str(number))
            for number, (name, case) in enumerate(check_cases.CASES.items())
        }
        paths[_TIMING] = partial(check_timing.measure, mesh, report.times)

        def give_up(name: str, outcome: Outcome) -> int:
            report.add(name, outcome)
            report.line(f"The check stops here, since {outcome.describe_unfinished()}.")
            _clear(top, report)
            return report.end()

        for number, (name, path) in enumerate(paths.items()):
            report.add(name, referee.run(path, partial(give_up, name)))
            _clear(top / str(number), report)
        _clear(top, report)
        status = report.end()
        referee.part()
    return "", status
