"""The time of an export, a save and a load, beside torch's own ways."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import fsspec
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import s3_server
from fsdp_ema import EMA, checkpoint, cli
from fsdp_ema.posthoc import PostHocEMA

from . import shapes
from .measure import MIB, Row, Setup, interleave, ratio

TORCHS = "x torch's way"


def require_export(file: Path, ema: EMA) -> None:
    with safe_open(file, "pt") as opened:
        assert set(opened.keys()) == ema.weights().keys()
        for name, tensor in ema.weights().items():
            assert torch.equal(opened.get_tensor(name), tensor.full_tensor().cpu()), name


def _rounds(setup: Setup) -> int:
    return 1 + setup.rounds // 4


def _until_all_end(work: Callable[[], object]) -> Callable[[], object]:
    return lambda: (work(), dist.barrier())


def _race(works: dict[str, Callable[[], object]], setup: Setup, tidy=None) -> dict[str, np.ndarray]:
    """Before each work, `tidy` runs on rank 0 and the disk settles, so none pays for another."""

    def settle() -> None:
        if dist.get_rank() == 0:
            if tidy:
                tidy()
            os.sync()

    works = {name: _until_all_end(work) for name, work in works.items()}
    times = interleave(works, 1 + _rounds(setup), settle)
    return {name: found[1:] for name, found in times.items()}  # the first round warms up


def export(setup: Setup) -> Iterator[Row]:
    width, small = 2047 // setup.shrink, max(1000 // setup.shrink, 20)
    for case, tensors, size, target in (
        ("export of 256 MiB in 16 MiB tensors", 32, width, 0.8),
        ("export of 512 MiB in 16 MiB tensors", 64, width, 0.8),
        ("export of 1,000 small tensors", small, 16, 0.33),
    ):
        yield from _export(case, shapes.linears(tensors, size, setup.mesh), target, setup)


def _export(case: str, model: torch.nn.Module, target: float, setup: Setup) -> Iterator[Row]:
    ema, out = EMA(model), setup.folder / "out.safetensors"
    ema.update()
    size = sum(parameter.numel() * parameter.itemsize for parameter in model.parameters())
    block = memoryview(os.urandom(min(size, 8 * MIB)))

    def torchs() -> None:
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        state = get_model_state_dict(model, options=options)
        if dist.get_rank() == 0:
            save_file(state, out)

    def plain_write() -> None:
        if dist.get_rank() == 0:
            with out.open("wb") as file:
                for at in range(0, size, len(block)):
                    file.write(block[: size - at])
                file.flush()
                os.fsync(file.fileno())

    works = {"fsdp_ema": lambda: ema.export(out), "torch": torchs, "limit": plain_write}
    times = _race(works, setup, lambda: out.unlink(missing_ok=True))
    require_export(ema.export(out), ema)
    yield ratio(case, "fsdp_ema", times["fsdp_ema"], times["torch"], TORCHS, at_most=target)
    yield ratio(case, "a plain write and fsync", times["limit"], times["torch"], TORCHS)
    yield ratio(case, "get_model_state_dict, save_file", times["torch"], times["torch"], TORCHS)


def _state(setup: Setup, tensors: int) -> dict:
    """A model, Adam's two moments and an average: four times the model."""
    model = shapes.linears(tensors, 2047 // setup.shrink, setup.mesh)
    optimizer, ema = torch.optim.AdamW(model.parameters()), EMA(model)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step(), optimizer.zero_grad(), ema.update()
    held = checkpoint.OptimizerState(model, optimizer)
    return {"model": checkpoint.ModelState(model), "optimizer": held, "ema": ema}


def _save_and_load(
    case: str, state: dict, root: str, setup: Setup, writer, reader, targets=(None, None)
) -> Iterator[Row]:
    files, path = fsspec.url_to_fs(root, use_listings_cache=False)
    works = {
        "ours": lambda: checkpoint.save(state, f"{root}/ours", step=1),
        "dcp": lambda: dcp.save(state, storage_writer=writer(f"{root}/dcp")),
    }
    times = _race(works, setup, lambda: files.exists(path) and files.rm(path, recursive=True))
    yield ratio(case, "save", times["ours"], times["dcp"], "x dcp.save", at_most=targets[0])

    dist.barrier()
    if dist.get_rank() == 0:
        files.rm(path, recursive=True)
    dist.barrier()
    saved = works["ours"](), works["dcp"]()
    expected = [shard.clone() for shard in shapes.local(state["ema"].weights().values())]
    works = {
        "ours": lambda: checkpoint.load(state, saved[0]),
        "dcp": lambda: dcp.load(state, storage_reader=reader(f"{root}/dcp")),
    }
    times = _race(works, setup)
    for shard in (shards := shapes.local(state["ema"].weights().values())):
        shard.zero_()
    works["ours"]()
    assert all(map(torch.equal, shards, expected))
    yield ratio(case, "load", times["ours"], times["dcp"], "x dcp.load", at_most=targets[1])


def on_disk(setup: Setup) -> Iterator[Row]:
    case, state, root = "checkpoint of 512 MiB", _state(setup, 16), f"{setup.folder}/run"
    yield from _save_and_load(
        case, state, root, setup, dcp.FileSystemWriter, dcp.FileSystemReader, (1.15, 1.5)
    )
    group, steps = dist.new_group(backend="gloo"), itertools.count(2)
    starts = {
        "ours": lambda: checkpoint.async_save(state, root, step=next(steps), keep=1),
        "dcp": lambda: dcp.async_save(state, checkpoint_id=f"{root}/dcp", process_group=group),
    }
    stalls: dict[str, list[float]] = {name: [] for name in starts}
    for _, name in itertools.product(range(1 + _rounds(setup)), starts):
        dist.barrier()
        began, future = time.perf_counter(), starts[name]()
        stalls[name].append(time.perf_counter() - began)
        future.result()
    ours, theirs = (np.array(found[1:]) for found in stalls.values())
    yield ratio(case, "stall of async_save", ours, theirs, "x dcp.async_save's")


def in_store(setup: Setup) -> Iterator[Row]:
    with ExitStack() as stack:
        servers = [stack.enter_context(s3_server.running()) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(servers)
        servers[0].configure()
        if dist.get_rank() == 0:
            fsspec.filesystem("s3").mkdir("bench")
        case, few = "checkpoint of 128 MiB, moto's S3 on loopback", setup._replace(rounds=16)
        yield from _save_and_load(
            case, _state(setup, 4), "s3://bench/run", few, FsspecWriter, FsspecReader
        )
        dist.barrier()


def posthoc(setup: Setup) -> Iterator[Row]:
    """The command reads the snapshots once, however many lengths it makes."""
    model, folder = shapes.linears(8, 2047 // setup.shrink, setup.mesh), setup.folder / "snapshots"
    averages = PostHocEMA(model, folder, snapshot_every=8)
    for _ in range(128):
        averages.update()

    def command(widths: str) -> None:
        out = f"--out={setup.folder}/{{sigma_rel}}.safetensors"
        if dist.get_rank() == 0:
            with redirect_stdout(None):
                assert cli.main(["posthoc", str(folder), f"--sigma-rel={widths}", out]) == 0

    works = {"one": lambda: command("0.075"), "four": lambda: command("0.06,0.07,0.08,0.09")}
    times = _race(works, setup._replace(rounds=16))
    case = "fsdp-ema posthoc, 16 snapshots of a 64 MiB model"
    yield ratio(case, "four lengths", times["four"], times["one"], "x one length", at_most=2)
