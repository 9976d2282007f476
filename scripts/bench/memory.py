"""Peak memory of the average, the swap, an export and the command line."""

from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO

import torch
from safetensors import safe_open

from fsdp_ema import EMA, checkpoint, cli

from . import shapes
from .measure import MIB, Row, Setup, peak_mib, worst_rank

SCRATCH_MIB = 64
# Python objects, and pages of torch's own code that run for the first time.
SLACK_MIB = 8


def shadow(setup: Setup) -> Iterator[Row]:
    case = "memory, 100M bfloat16 weights"
    model = shapes.transformer(100_000_000 // setup.shrink, setup.mesh, torch.bfloat16)
    kept = []

    def extra(work, value_bytes: int) -> float:
        return worst_rank(peak_mib(work, setup.device) - shapes.count(model) * value_bytes / MIB)

    def create(dtype: torch.dtype) -> None:
        kept.append(EMA(model, dtype=dtype))
        kept[-1].update()

    def swap() -> None:
        with kept[0].apply_to_model():
            pass

    for name in ("float32", "bfloat16"):
        dtype = getattr(torch, name)
        found = extra(partial(create, dtype), dtype.itemsize)
        yield Row(case, f"{name} shadow, updated", found, "MiB over the shard", at_most=SCRATCH_MIB)
    yield Row(case, "swap", extra(swap, 2), "MiB over one backup", at_most=SLACK_MIB)


def export(setup: Setup) -> Iterator[Row]:
    model = shapes.linears(64, 2047 // setup.shrink, setup.mesh)
    ema, out = EMA(model), setup.folder / "export"
    ema.update()
    peak = worst_rank(peak_mib(partial(ema.export, out, max_shard_size=32 * MIB)))
    whole = {name: tensor.full_tensor().cpu() for name, tensor in ema.weights().items()}
    for file in out.glob("*.safetensors"):
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118
                torch.testing.assert_close(opened.get_tensor(name), whole.pop(name), rtol=0, atol=0)
    assert not whole, f"the export lacks {list(whole)}"
    yield Row("memory, export of 512 MiB", "32 MiB files, worst rank", peak, "MiB", at_most=160)


def command_line(setup: Setup) -> Iterator[Row]:
    model = shapes.linears(256, 2047 // setup.shrink, setup.mesh)
    state = {"model": checkpoint.ModelState(model), "ema": EMA(model)}
    state["ema"].update()
    path = checkpoint.save(state, setup.folder / "run", step=1)
    if setup.mesh.get_rank():
        return
    out = [str(setup.folder / "out"), "--max-shard-size", str(256 * MIB)]
    commands = {
        "inspect": ["inspect", str(path)],
        "export": ["export", str(path), *out],
        "merge of 2": ["merge", *2 * [str(path)], "--out", *out],
        "merge of 6": ["merge", *6 * [str(path)], "--out", *out],
    }

    def run(arguments: list[str]) -> None:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
            assert cli.main(arguments) == 0, errors.getvalue()

    for name, arguments in commands.items():
        # One output file, and 8 tensors of 16 MiB: a float64 sum alone takes the room of two.
        limit = 128 if name == "inspect" else 256 + 128
        peak = peak_mib(partial(run, arguments))
        yield Row("memory, fsdp-ema on 2 GiB in 256 MiB files", name, peak, "MiB", at_most=limit)
