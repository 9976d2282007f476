"""Peak memory of the average, the swap, an export and the command line."""

from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO

import torch

from fsdp_ema import EMA, checkpoint, cli

from . import shapes
from .measure import MIB, Row, Setup, peak_mib, worst_rank
from .writing import require_export

SCRATCH_MIB = 64
EXPORT_MIB = 96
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
    """One file, from the run and from the command."""
    out, root = setup.folder / "ema.safetensors", setup.folder / "run"
    for size, tensors in (("512 MiB", 64), ("5 GiB", 640 if setup.shrink == 1 else 64)):
        case = f"memory, export of {size} to one file"
        model = shapes.linears(tensors, 2047 // setup.shrink, setup.mesh)
        ema = EMA(model)
        ema.update()
        peak = worst_rank(peak_mib(partial(ema.export, out)))
        require_export(out, ema)
        yield Row(case, "in the run, worst rank", peak, "MiB", at_most=EXPORT_MIB)
        checkpoint.save({"ema": ema}, root, step=1)
        if setup.mesh.get_rank() == 0:
            out.unlink()
        peak = worst_rank(peak_mib(partial(_command, ["export", str(root), str(out)], setup)))
        require_export(out, ema)
        yield Row(case, "fsdp-ema export", peak, "MiB", at_most=EXPORT_MIB)
        del model, ema


def _command(arguments: list[str], setup: Setup) -> None:
    if setup.mesh.get_rank() == 0:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
            assert cli.main(arguments) == 0, errors.getvalue()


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
        "merge of 2": ["merge", *2 * [str(path)], "--out", *out],
        "merge of 6": ["merge", *6 * [str(path)], "--out", *out],
    }

    for name, arguments in commands.items():
        # 8 tensors of 16 MiB: a float64 sum alone takes the room of two.
        peak = peak_mib(partial(_command, arguments, setup))
        yield Row("memory, fsdp-ema on 2 GiB", name, peak, "MiB", at_most=128)
