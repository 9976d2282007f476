"""`fsdp-ema check`: joining the ranks, running each path, and printing each result as it comes.

A *path* is one code path of the package that the check tries, such as "update" or "export". The
paths are in `check_cases`, and `check_referee` runs each one on all ranks.
"""

import faulthandler
import gc
import json
import os
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from socket import gethostname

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
from .result import Result

_TIMING = "timing"  # the name of the last path
_REMOVAL_SECONDS = 30.0  # a folder's removal that takes longer counts as hung


def _refuse_unusable_gpu() -> None:
    """Raise if torch is built for GPUs and finds none, unless the user has hidden them.

    Otherwise a machine with a broken driver would pass the check on its CPU.
    """
    is_cpu_asked_for = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.backends.cuda.is_built() and not is_cpu_asked_for and not torch.cuda.is_available():
        raise EMAError(
            f"torch {torch.__version__} is built for GPUs, but can use none on {gethostname()}. "
            'Look at nvidia-smi and the driver. To check the CPU, set CUDA_VISIBLE_DEVICES="".'
        )


@contextmanager
def _world_mesh() -> Iterator[DeviceMesh]:
    """Yield a mesh over the ranks that torchrun has started, or else over this process alone.

    If there is no process group yet, this makes one, and destroys it at the end.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_type = accelerator.type if accelerator else "cpu"
    with ExitStack() as stack:
        if not dist.is_initialized():
            if accelerator:
                torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
            backend = dist.get_default_backend_for_device(device_type)
            if "RANK" in os.environ:
                dist.init_process_group(backend)
            else:
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        yield init_device_mesh(device_type, (dist.get_world_size(),))


@contextmanager
def _stdout_sent_to_stderr() -> Iterator[None]:
    """Send all that the process prints to stderr. In torch 2.8 and 2.9, gloo prints to stdout."""
    real_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(real_stdout, 1)
        os.close(real_stdout)


class _Report:
    """The results of the check. Every rank keeps them, and rank 0 prints them.

    With `--json`, the lines go to stderr, and one JSON report goes to stdout at the end.
    Just before printing it, `end()` calls `free_stdout`, which undoes `_stdout_sent_to_stderr`.

    Attributes:
        times: The ratios that `check_timing.measure` has measured so far.
    """

    def __init__(self, mesh: DeviceMesh, as_json: bool, free_stdout: Callable[[], None]) -> None:
        self._free_stdout = free_stdout
        self._as_json = as_json
        self._is_rank_0 = dist.get_rank() == 0
        self._failures: dict[str, dict[int, str]] = {}  # for each path, the cause by rank
        self.times: dict[str, float] = {}
        device_type = mesh.device_type
        self._setup = {
            "fsdp_ema": __version__,
            "torch": str(torch.__version__),
            "device": torch.cuda.get_device_name() if device_type == "cuda" else device_type,
            "backend": str(dist.get_backend()),
            "ranks": str(mesh.size()),
        }
        self.print_line(", ".join(f"{name} {value}" for name, value in self._setup.items()))

    def print_line(self, text: str) -> None:
        if self._is_rank_0:
            print(text, file=sys.stderr if self._as_json else sys.stdout, flush=True)

    def add(self, name: str, outcome: Outcome) -> None:
        """Record and print the outcome of the path `name`."""
        self._failures[name] = outcome.failures
        for rank, text in outcome.failures.items():
            self.print_line(f"FAILED  {name}, on rank {rank}: {text}")
        if not outcome.failures:
            self.print_line(f"ok      {name}")

    def end(self) -> int:
        """Print the end of the report, and return this rank's exit status."""
        failed = [name for name, failures in self._failures.items() if failures]
        if self.times:
            self.print_line(check_timing.describe(self.times))
        total = len(self._failures)
        device = self._setup["device"]
        if failed:
            self.print_line(f"{len(failed)} of {total} paths FAILED on {device}.")
        else:
            self.print_line(f"All {total} paths passed on {device}.")
        if self._as_json and self._is_rank_0:
            times = {name: self.times.get(name) for name in check_timing.NAMES}
            report = {"ok": not failed, **self._setup, "failures": self._failures, **times}
            self._free_stdout()
            print(json.dumps(report, indent=2), flush=True)
        # Only one rank of each machine exits with 1, since torchrun prints a paragraph for each.
        is_first_on_its_machine = os.environ.get("LOCAL_RANK", "0") == "0"
        if failed and (self._is_rank_0 or is_first_on_its_machine):
            return 1
        return 0


class _Cleaner:
    """Removes the folders that the paths have written, and stops once a removal has hung."""

    def __init__(self, report: _Report) -> None:
        self._report = report
        self._has_hung = False

    def remove(self, folder: Location) -> None:
        """Remove `folder` on rank 0. If that fails or hangs, print a line and return."""
        if dist.get_rank() != 0 or self._has_hung:
            return
        remover = threading.Thread(target=self._remove, args=[folder], daemon=True)
        remover.start()
        remover.join(_REMOVAL_SECONDS)
        if remover.is_alive():
            self._has_hung = True
            self._report.print_line(f"Could not remove {folder} within {_REMOVAL_SECONDS:g} s.")

    def _remove(self, folder: Location) -> None:
        try:
            filesystem.storage_for(folder).remove_tree(folder)
        except Exception as error:
            self._report.print_line(f"Could not remove {folder}: {cause(error)}")


def _run_paths(mesh: DeviceMesh, referee: Referee, report: _Report, work_folder: Location) -> None:
    """Collective. Run each path, and add its outcome to `report`.

    The n-th path may write in `work_folder/n`, which is removed after that path.
    """
    cleaner = _Cleaner(report)
    paths: dict[str, Callable[[], None]] = {}
    for number, (name, case) in enumerate(check_cases.CASES.items()):
        paths[name] = partial(case, mesh, work_folder / str(number))
    paths[_TIMING] = partial(check_timing.measure, mesh, report.times)

    def give_up(name: str, outcome: Outcome) -> int:
        """End the report at a path in which a rank is stuck, and return the exit status."""
        report.add(name, outcome)
        report.print_line("The check stops here, since not every rank has left that path.")
        cleaner.remove(work_folder)
        return report.end()

    try:
        for number, (name, path) in enumerate(paths.items()):
            outcome = referee.run(path, partial(give_up, name))
            report.add(name, outcome)
            cleaner.remove(work_folder / str(number))
            gc.collect()  # FSDP2's models are in reference cycles, and would pile up
    finally:
        cleaner.remove(work_folder)


def run_check(args: Namespace) -> Result:
    """Collective. Run the check. It prints as it goes, so the result has only the exit status."""
    folder = arguments.path("--folder", args.folder or ".")
    filesystem.storage_for(folder)  # raises for a URL that no storage can serve
    if isinstance(folder, Path) and folder.is_file():
        raise EMAError(f"{folder} is a file. Give --folder a folder that all ranks share.")
    _refuse_unusable_gpu()
    # If a rank crashes, its stack names the path. 2 is the file descriptor of stderr.
    faulthandler.enable(sys.__stderr__ or 2)
    redirection = ExitStack()
    if args.json:
        redirection.enter_context(_stdout_sent_to_stderr())
    with redirection, _world_mesh() as mesh, torch.enable_grad():
        referee = Referee()
        report = _Report(mesh, args.json, free_stdout=redirection.close)
        work_folder = folder / f".fsdp-ema-check-{referee.token}"
        report.print_line(f"It writes in {work_folder}")
        _run_paths(mesh, referee, report, work_folder)
        status = report.end()
        referee.leave_together()
    return Result("", status)
