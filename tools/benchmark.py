"""Measure the update, export and checkpoints beside their limits and peers; memory; rounding.

    python tools/benchmark.py --out runs/bench [--cases float32 tiny] [--device cpu]

It needs Linux, the extra `bench`, 16 GiB of memory and 12 GiB of temporary disk space.
"""

import argparse
import pickle
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing import start_processes
from tqdm import tqdm

from bench import counted, gpu, hooks, memory, precision, report, scale, speed, teachers, writing
from bench.measure import Row, Setup

# Each case with its world size. Above 2, one rank runs on the fake process group.
CASES = {
    "float32": (speed.float32, 2),
    "bfloat16": (speed.bfloat16, 2),
    "tiny": (speed.tiny, 2),
    "hooks": (hooks.optimizer_steps, 2),
    "hooks_per_parameter": (hooks.optimizer_for_each_parameter, 1),
    "teacher": (teachers.teacher, 2),
    "frozen": (teachers.mostly_frozen, 2),
    "swap": (teachers.swap, 2),
    "stream": (teachers.stream, 2),
    "memory": (memory.shadow, 2),
    "export": (writing.export, 2),
    "checkpoint": (writing.on_disk, 2),
    "store": (writing.in_store, 2),
    "posthoc": (writing.posthoc, 2),
    "export_memory": (memory.export, 2),
    "cli": (memory.command_line, 2),
    "tensors": (scale.tensors, 2),
    "values": (scale.values, 2),
    "7b_64": (scale.simulated, 64),
    "7b_512": (scale.simulated, 512),
    "launches": (counted.updates, 1),
    "host_waits": (counted.host_waits, 1),
    "collectives": (counted.collectives, 2),
    "planning_8": (counted.planning, 8),
    "planning_1024": (counted.planning, 1024),
    "rounding": (precision.rounding, 1),
    "slow_decays": (precision.slow_decays, 1),
    "bandwidth": (gpu.bandwidth, 1),
    "offload": (gpu.offload, 1),
}
GPU_ONLY = ("bandwidth", "offload")


def rank_main(rank: int, name: str, world: int, folder: Path, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    if args.device == "cuda":
        torch.cuda.set_device(rank)
    backend = "fake" if world > 2 else {"cpu": "gloo", "cuda": "nccl"}[args.device]
    store = dist.FileStore(str(folder / "store"), -1)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    setup = Setup(init_device_mesh(args.device, (world,)), folder, args.shrink, args.rounds)
    rows = list(CASES[name][0](setup))
    if rank == 0:
        (folder / "rows").write_bytes(pickle.dumps(rows))
    dist.destroy_process_group()


def run_case(name: str, args: argparse.Namespace) -> list[Row]:
    """In new processes, so that no case inherits the memory of another."""
    world = CASES[name][1]
    if world == 2 and args.device == "cuda":
        world = min(world, torch.cuda.device_count())
    with tempfile.TemporaryDirectory() as folder:
        given = name, world, Path(folder), args
        start_processes(rank_main, given, 1 if world > 2 else world, start_method="forkserver")
        return pickle.loads(Path(folder, "rows").read_bytes())


def machine(args: argparse.Namespace) -> dict[str, str]:
    cpu = re.search(r"(?:model name|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    device = torch.cuda.get_device_name() if args.device == "cuda" else f"{cpu}, one thread"
    settings = {"rounds": str(args.rounds), "shrink": str(args.shrink)}
    return {"device": device, "torch": torch.__version__, **settings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="for the table, JSON and plot")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="default: all")
    found = "cuda" if torch.cuda.device_count() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=found)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, for a trial")
    args = parser.parse_args()
    names = args.cases or [n for n in CASES if args.device == "cuda" or n not in GPU_ONLY]
    about = machine(args)
    if {"float32", "tiny"} & set(names):
        about |= {peer: version(peer) for peer in ("ema-pytorch", "diffusers")}

    rows: list[Row] = []
    for name in (bar := tqdm(names, unit="case")):
        bar.set_description(name)
        rows += run_case(name, args)
        report.write(rows, about, args.out)
    print(f"{report.table(rows)}\n\nWrote the results to {args.out}")


if __name__ == "__main__":
    torch.multiprocessing.set_forkserver_preload(["fsdp_ema"])
    main()
