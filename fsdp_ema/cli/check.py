"""`fsdp-ema check`: joining the ranks, running each path, and printing each result as it comes."""

import faulthandler
import gc
import json
import os
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from socket import gethostname
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .._base import arguments
from .._base.locations import Location
from .._base.messages import cause
from .._storage import filesystem
from .._version import __version__
from ..errors import EMAError
from . import check_cases, check_timing
from .check_referee import Outcome, Referee

_TIMING = "timing"
_REMOVAL_SECONDS = 30.0


def _refuse_a_gpu_that_cannot_be_used() -> None:
    """Raise if torch is built for GPUs and finds none, or a broken driver would pass as a CPU."""
    is_cpu_asked_for = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.backends.cuda.is_built() and not is_cpu_asked_for and not torch.cuda.is_available():
        raise EMAError(
            f"torch {torch.__version__} is built for GPUs, but can use none on {gethostname()}. "
            'Look at nvidia-smi and the driver. To check the CPU, set CUDA_VISIBLE_DEVICES="".'
        )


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
        failed = [name for name, failures in self._failures.items() if failures]
        if self.times:
            self.line(check_timing.describe(self.times))
        total, device = len(self._failures), self._setup["device"]
        if failed:
            self.line(f"{len(failed)} of {total} paths FAILED on {device}.")
        else:
            self.line(f"All {total} paths passed on {device}.")
        if self._as_json and self._is_printed:
            times = dict.fromkeys(check_timing.NAMES) | self.times
            report = {"ok": not failed, **self._setup, "failures": self._failures, **times}
            print(json.dumps(report, indent=2), flush=True)
        # Only one rank of each machine exits with 1, since torchrun prints a paragraph for each.
        is_first_on_its_machine = os.environ.get("LOCAL_RANK", "0") == "0"
        return int(bool(failed) and (self._is_printed or is_first_on_its_machine))


class _Cleaner:
    """Removes the folders that the paths have written, until one removal hangs."""

    def __init__(self, report: _Report) -> None:
        self._report = report
        self._has_hung = False

    def remove(self, folder: Location) -> None:
        """On rank 0, remove `folder`. If that fails or hangs, the check still goes on."""
        if dist.get_rank() != 0 or self._has_hung:
            return
        remover = threading.Thread(target=self._remove, args=[folder], daemon=True)
        remover.start()
        remover.join(_REMOVAL_SECONDS)
        if remover.is_alive():
            self._has_hung = True
            self._report.line(f"Could not remove {folder} within {_REMOVAL_SECONDS:g} s.")

    def _remove(self, folder: Location) -> None:
        try:
            filesystem.storage_for(folder).remove_tree(folder)
        except Exception as error:
            self._report.line(f"Could not remove {folder}: {cause(error)}")


def run_check(args: Namespace) -> tuple[str, int]:
    root = arguments.path("--folder", args.folder or ".")
    filesystem.storage_for(root)  # it refuses a URL that cannot be served
    if isinstance(root, Path) and root.is_file():
        raise EMAError(f"{root} is a file. Give --folder a folder that all ranks share.")
    _refuse_a_gpu_that_cannot_be_used()
    faulthandler.enable(sys.__stderr__ or 2)  # if a rank crashes, its stack names the path
    with _mesh() as mesh, torch.enable_grad():
        referee, report = Referee(), _Report(mesh, args.json)
        top, cleaner = root / f".fsdp-ema-check-{referee.token}", _Cleaner(report)
        report.line(f"It writes in {top}")
        paths = {
            name: partial(case, mesh, top / str(number))
            for number, (name, case) in enumerate(check_cases.CASES.items())
        }
        paths[_TIMING] = partial(check_timing.measure, mesh, report.times)

        def give_up(name: str, outcome: Outcome) -> int:
            report.add(name, outcome)
            report.line("The check stops here, since not every rank has left that path.")
            cleaner.remove(top)
            return report.end()

        try:
            for number, (name, path) in enumerate(paths.items()):
                report.add(name, referee.run(path, partial(give_up, name)))
                cleaner.remove(top / str(number))
                gc.collect()  # FSDP2's models are in reference cycles, and would pile up
        finally:
            cleaner.remove(top)
        status = report.end()
        referee.part()
    return "", status
