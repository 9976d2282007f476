"""SIGKILL ranks while they save, overwrite, prune and export, and check what is stored.

python tools/kills.py --kills 200 [--folder FOLDER_OR_URL | --moto]
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import fsspec
import torch
import torch.distributed as dist
from safetensors.torch import load
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from tqdm import trange

import s3_server
from fsdp_ema import EMA, EMAError, checkpoint

WORKS = ("save", "overwrite", "prune", "export_file", "export_folder")
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link"}
STORE_EVENTS = re.compile(r"CALL: (put|delete|create|upload|complete|abort)_")
UNFINISHED = re.compile(r"\.(?!metadata|catalog).*|.*\.replaced|new-.*")
CONTEXT = multiprocessing.get_context("forkserver")
# Ranks are forked from a process that has imported these. Otherwise each rank imports them on first
# use, which takes most of the time of a kill.
PRELOADED = ["fsdp_ema.checkpoint", "fsspec", "torch._dynamo", "torch.distributed.fsdp"]
TIMEOUT = 60


class Kill(NamedTuple):
    """A kill after `delay` seconds, or else before the victim's `event`-th change to a file."""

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

    def __init__(self, work: str, folder: Path | str) -> None:
        self.work, self.folder, self.in_store = work, folder, "://" in str(folder)
        self.files, self._root = fsspec.url_to_fs(str(folder), use_listings_cache=False)
        self.model = nn.Sequential(*(nn.Linear(65, 65) for _ in range(3)))
        if dist.is_initialized():
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.ema = EMA(self.model)
        self.state = {"model": checkpoint.ModelState(self.model), "ema": self.ema}

    def _export(self, version: int) -> str:
        if self.work == "export_file":
            return f"{self.folder}/ema.safetensors"
        # A store refuses to replace shards, so there each version has a folder.
        return f"{self.folder}/ema-{version}" if self.in_store else f"{self.folder}/ema"

    def write(self, version: int) -> None:
        self._fill(-version)
        self.ema.reset(version - 1)
        self.ema.update(decay=0)
        self._fill(version)
        if self.work.startswith("export"):
            # Shards replace shards, one file replaces shards, and shards replace one file.
            size = "1GB" if version % 3 == 0 else "20KB"
            self.ema.export(self._export(version), max_shard_size=size)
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
        """The version that is stored, which must be whole and unmixed."""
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

    def is_whole(self, version: int) -> bool:
        names = "model.safetensors", "model.safetensors.index.json"
        return any(self.files.exists(f"{self._export(version)}/{name}") for name in names)

    def _read_export(self) -> dict[str, Tensor]:
        if self.work == "export_file":
            return load(self.files.cat(self._export(0)))
        versions = [int(name.rpartition("-")[2]) for name in self.files.glob(f"{self._root}/ema-*")]
        folder = self._export(max(filter(self.is_whole, versions), default=0))
        if not self.files.exists(index := f"{folder}/model.safetensors.index.json"):
            return load(self.files.cat(f"{folder}/model.safetensors"))
        places = json.loads(self.files.cat(index))["weight_map"]
        shards = {name: load(self.files.cat(f"{folder}/{name}")) for name in set(places.values())}
        return {key: shards[name][key] for key, name in places.items()}

    def leftovers(self) -> list[str]:
        found = self.files.find(self._root, withdirs=True)
        left = [name for name in found if UNFINISHED.fullmatch(name.rpartition("/")[2])]
        # A data file that no manifest names, or an upload that was never finished.
        for name in (name for name in found if name.endswith(".distcp")):
            folder, _, file = name.rpartition("/")
            named = f"{folder}/fsdp_ema.json" in found and self.files.cat(f"{folder}/fsdp_ema.json")
            left += [] if named and file.encode() in named else [name]
        if hasattr(self.files, "list_multipart_uploads"):
            bucket, _, prefix = self._root.partition("/")
            uploads = (upload["Key"] for upload in self.files.list_multipart_uploads(bucket))
            left += [key for key in uploads if key.startswith(prefix)]
        return left


def die_at(event: int, folder: Path | str) -> None:
    count = itertools.count(1)

    def tick() -> None:
        if next(count) == event:
            os.kill(os.getpid(), signal.SIGKILL)

    def hook(name: str, arguments: tuple) -> None:
        changes = name != "open" or (str(folder) in str(arguments[0]) and arguments[1] != "r")
        if name in FILE_EVENTS and changes:
            tick()

    if "://" not in str(folder):
        return sys.addaudithook(hook)
    # s3fs logs each call just before it makes it.
    log = logging.getLogger("s3fs")
    log.setLevel(logging.DEBUG)
    return log.addFilter(lambda record: STORE_EVENTS.match(record.getMessage()) and tick())


def worker(
    rank: int, kill: Kill, folder: Path, out: Path | str, settings: tuple, returned: Connection
) -> None:
    os.environ.update(settings[0])
    fsspec.config.conf.update(settings[1])
    torch.set_num_threads(1)
    store, timeout = f"file://{folder}/store", timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    job = Job(kill.work, out)
    for version in itertools.count(1):
        try:
            job.write(version)
        except (RuntimeError, dist.DistError):
            if version == 1:
                raise
            os._exit(1)  # the other rank is gone
        returned.send(version)
        if version == 1 and kill.event and rank == kill.victim:
            die_at(kill.event, out)


def trial(kill: Kill, folder: Path, url: str | None = None) -> bool:
    """Kill and check. True if the kill left unfinished files, which shows that it hit a write."""
    out, settings = url or folder / "out", (dict(os.environ), dict(fsspec.config.conf))
    ours, theirs = CONTEXT.Pipe(duplex=False)
    given = kill, folder, out, settings, theirs
    ranks = [CONTEXT.Process(target=worker, args=(rank, *given)) for rank in range(2)]
    try:
        for process in ranks:
            process.start()
        assert ours.poll(TIMEOUT), "the first write did not return"
        if kill.delay:
            time.sleep(kill.delay)
            ranks[kill.victim].kill()
        wait([ranks[kill.victim].sentinel], TIMEOUT)
        for process in ranks if kill.everyone else ():
            process.kill()
        for process in ranks:
            process.join(2 * TIMEOUT)
        assert ranks[kill.victim].exitcode == -signal.SIGKILL
        assert not any(process.is_alive() for process in ranks), "the survivor hangs"
    finally:
        for process in ranks:
            process.kill()
    returned = 0
    while ours.poll():
        returned = max(returned, ours.recv())
    return check(Job(kill.work, out), returned)


def check(job: Job, returned: int) -> bool:
    assert job.read() in (returned, returned + 1), f"not version {returned} or the next"
    unfinished = bool(job.leftovers())
    if job.in_store and job.work == "export_folder":
        # A folder is cleared by the next export into it, even one that finds it whole.
        was_whole = job.is_whole(returned + 1)
        try:
            job.write(returned + 1)
        except EMAError as error:
            assert was_whole and "holds an export" in str(error), error
    job.write(1000)
    assert job.read() == 1000 and not job.leftovers(), f"left over: {job.leftovers()}"
    return unfinished


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--folder", help="test this folder's file system, or this s3:// URL")
    where.add_argument("--moto", action="store_true", help="test an S3 server on loopback")
    args = parser.parse_args()
    CONTEXT.set_forkserver_preload(PRELOADED)
    unfinished: Counter[str] = Counter()
    with ExitStack() as stack:
        if args.moto:
            stack.enter_context(s3_server.running()).configure()
            fsspec.filesystem("s3").mkdir("kills")
            args.folder = "s3://kills"
        in_store = "://" in (args.folder or "")
        for seed in trange(args.kills, unit="kill", disable=None):
            kill, url = Kill.draw(seed), f"{args.folder}/{uuid4().hex}" if in_store else None
            with tempfile.TemporaryDirectory(dir=None if in_store else args.folder) as folder:
                try:
                    unfinished[kill.work] += trial(kill, Path(folder).absolute(), url)
                except Exception as error:
                    raise SystemExit(f"Failed at {kill}: {error!r}") from error
            if url:
                fsspec.url_to_fs(url)[0].rm(url, recursive=True)
    print(f"All {args.kills} kills left a whole result, no older than the last call that returned.")
    print(f"{unfinished.total()} left unfinished files, all cleared since: {dict(unfinished)}")


if __name__ == "__main__":
    main()
