"""SIGKILL ranks while they save, overwrite, prune and export, and check what is on the disk.

python scripts/kills.py --kills 200
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from tqdm import trange

from fsdp_ema import EMA, checkpoint

WORKS = ("save", "overwrite", "prune", "export_file", "export_folder")
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link"}
CONTEXT = multiprocessing.get_context("forkserver")
PATIENCE = 60


class Kill(NamedTuple):
    """A kill after `delay` seconds, or else just before the victim's `event`-th file operation."""

    work: str
    victim: int
    everyone: bool
    delay: float = 0
    event: int = 0

    @classmethod
    def draw(cls, seed: int) -> "Kill":
        rng = random.Random(seed)
        work, everyone = WORKS[seed % len(WORKS)], rng.random() < 0.5
        if rng.random() < 0.5:
            return cls(work, rng.randrange(2), everyone, delay=rng.uniform(0.001, 0.2))
        # A clock would hardly ever hit the microseconds between two renames.
        return cls(work, 0, everyone, event=rng.randint(1, 60))


class Job:
    """Writes numbered versions, in which every weight is the number and every average minus it."""

    def __init__(self, work: str, folder: Path) -> None:
        self.work, self.folder = work, folder
        self.model = nn.Sequential(*(nn.Linear(65, 65) for _ in range(3)))
        if dist.is_initialized():
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.ema = EMA(self.model)
        self.state = {"model": checkpoint.ModelState(self.model), "ema": self.ema}
        self.export = folder / ("ema.safetensors" if work == "export_file" else "ema")

    def write(self, version: int) -> None:
        self._fill(-version)
        self.ema.reset(version)
        self._fill(version)
        if self.work.startswith("export"):
            # Shards replace shards, one file replaces shards, and shards replace one file.
            self.ema.export(self.export, max_shard_size="1GB" if version % 3 == 0 else "20KB")
        else:
            step = 1 if self.work == "overwrite" else version
            checkpoint.save(
                self.state, self.folder, step=step, keep=1 if self.work == "prune" else None
            )

    @torch.no_grad()
    def _fill(self, value: int) -> None:
        for parameter in self.model.parameters():
            parameter.fill_(value)

    def read(self) -> int:
        """The version on the disk, which must be whole and unmixed."""
        if self.work.startswith("export"):
            self.model.load_state_dict(self._read_export(), strict=True)
            found = [-parameter for parameter in self.model.parameters()]
        else:
            path = checkpoint.latest(self.folder)
            assert path, "no checkpoint is left"
            checkpoint.load(self.state, path)
            found = [*self.model.parameters(), *(-each for each in self.ema.weights().values())]
            found.append(torch.tensor(float(self.ema.step)))
        versions = torch.cat([tensor.flatten() for tensor in found]).unique().tolist()
        assert len(versions) == 1, f"a mix of the versions {versions}"
        return int(versions[0])

    def _read_export(self) -> dict[str, Tensor]:
        index = self.export / "model.safetensors.index.json"
        if not index.exists():
            return load_file(
                self.export / "model.safetensors" if self.export.is_dir() else self.export
            )
        places = json.loads(index.read_text())["weight_map"]
        return {key: load_file(self.export / name)[key] for key, name in places.items()}

    def leftovers(self) -> list[Path]:
        found = (path for name in (".*", "*.replaced", "new-*") for path in self.folder.rglob(name))
        return [path for path in found if path.name != ".metadata"]


def die_at(event: int, folder: Path) -> None:
    count = itertools.count(1)

    def hook(name: str, arguments: tuple) -> None:
        changes = name != "open" or (str(folder) in str(arguments[0]) and arguments[1] != "r")
        if name in FILE_EVENTS and changes and next(count) == event:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def worker(rank: int, kill: Kill, folder: Path, returned: Connection) -> None:
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    job = Job(kill.work, folder / "out")
    for version in itertools.count(1):
        try:
            job.write(version)
        except (RuntimeError, dist.DistError):
            if version == 1:
                raise
            os._exit(1)  # the other rank is gone
        returned.send(version)
        if version == 1 and kill.event and rank == kill.victim:
            die_at(kill.event, folder / "out")


def trial(kill: Kill, folder: Path) -> bool:
    """Kill and check. True if the kill left unfinished files, which shows that it hit a write."""
    ours, theirs = CONTEXT.Pipe(duplex=False)
    ranks = [CONTEXT.Process(target=worker, args=(r, kill, folder, theirs)) for r in range(2)]
    try:
        for process in ranks:
            process.start()
        assert ours.poll(PATIENCE), "the first write did not return"
        if kill.delay:
            time.sleep(kill.delay)
            ranks[kill.victim].kill()
        wait([ranks[kill.victim].sentinel], PATIENCE)
        for process in ranks if kill.everyone else ():
            process.kill()
        for process in ranks:
            process.join(2 * PATIENCE)
        assert ranks[kill.victim].exitcode == -signal.SIGKILL
        assert not any(process.is_alive() for process in ranks), "the survivor hangs"
    finally:
        for process in ranks:
            process.kill()
    returned = 0
    while ours.poll():
        returned = max(returned, ours.recv())
    return check(Job(kill.work, folder / "out"), returned)


def check(job: Job, returned: int) -> bool:
    assert job.read() in (returned, returned + 1), f"not version {returned} or the next"
    unfinished = bool(job.leftovers())
    job.write(1000)
    assert job.read() == 1000 and not job.leftovers(), f"left over: {job.leftovers()}"
    return unfinished


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument(
        "--folder", help="test this folder's file system, and not the temporary one"
    )
    args = parser.parse_args()
    CONTEXT.set_forkserver_preload(["fsdp_ema.checkpoint"])
    unfinished: Counter[str] = Counter()
    for seed in trange(args.kills, unit="kill"):
        kill = Kill.draw(seed)
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            try:
                unfinished[kill.work] += trial(kill, Path(folder).absolute())
            except Exception as error:
                raise SystemExit(f"Failed at {kill}: {error!r}") from error
    print(f"All {args.kills} kills left a whole result, no older than the last call that returned.")
    print(f"{unfinished.total()} left unfinished files, all cleared since: {dict(unfinished)}")


if __name__ == "__main__":
    main()
