"""How time grows with the model, and falls with the world size."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn

from fsdp_ema import EMA, checkpoint

from . import contenders, shapes
from .measure import Row, Setup, interleave, peak_mib, ratio

ABOUT_TEN = 12


def _calls(model: nn.Module, folder: Path) -> dict[str, Callable[[], object]]:
    ema = EMA(model)
    ema.update()

    def swap() -> None:
        with ema.apply_to_model():
            pass

    return {
        "construction": partial(EMA, model),
        "update": ema.update,
        "swap": swap,
        "save": partial(checkpoint.save, {"ema": ema}, folder, step=1),
        "export": partial(ema.export, folder / "ema.safetensors"),
    }


def _all(calls: list[Callable[[], object]]) -> list[object]:
    return [call() for call in calls]


def _tenfold(case: str, make: Callable[[int], nn.Module], size: int, setup: Setup) -> Iterator[Row]:
    """One large model against ten small ones, so that both sides have as much to keep in the
    processor's cache, and give Python's garbage collector as much to do."""
    large = _calls(make(10 * size), setup.folder / "large")
    small = [_calls(make(size), setup.folder / str(index)) for index in range(10)]
    for name in large:
        works = {"small": partial(_all, [calls[name] for calls in small]), "large": large[name]}
        times = interleave(works, 1 + setup.rounds // 5)
        base = times["small"] / 10
        yield ratio(case, name, times["large"], base, "x the time", at_most=ABOUT_TEN)


def tensors(setup: Setup) -> Iterator[Row]:
    make = partial(shapes.linears, width=16, mesh=setup.mesh)
    yield from _tenfold("200 to 2,000 tensors", make, max(200 // setup.shrink, 2), setup)


def values(setup: Setup) -> Iterator[Row]:
    make = partial(shapes.transformer, mesh=setup.mesh)
    yield from _tenfold("10M to 100M values", make, 10**7 // setup.shrink, setup)


def simulated(setup: Setup) -> Iterator[Row]:
    """One rank of a large world, on the fake process group. The update needs no other."""
    case = f"7B shapes, one rank of {setup.mesh.size()} (simulation)"
    model = shapes.seven_b(max(32 // setup.shrink, 1), setup.mesh)
    entrants = {"limit": contenders.flat(model)}

    def create() -> None:
        entrants["ours"] = contenders.ours(model)
        entrants["ours"].update()

    shard = shapes.count(model) * torch.float32.itemsize / 2**20
    yield Row(case, f"memory for a shard of {shard:.0f} MiB", peak_mib(create, setup.device), "MiB")
    times = contenders.race(model, entrants, setup.rounds)
    yield ratio(case, "update", times["ours"], times["limit"], "x flat lerp_")
