"""What only a GPU shows: the share of its memory bandwidth, and the cost of offload."""

import gc
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fsdp_ema import EMA

from . import contenders, shapes
from .measure import Row, Setup, interleave, ratio

STEPS = 5
_BYTES_FOR_A_LAYER = 700 << 20  # so that a GPU of under 24 GB gets fewer
SINGLE, BRAIN = torch.float32, torch.bfloat16


class Update(NamedTuple):
    """One kind of update."""

    weights: torch.dtype
    shadow: torch.dtype = SINGLE
    teacher: torch.dtype | None = None
    decay: float = contenders.DECAY
    tolerance: float = 1e-4  # of how far the average should have moved

    def bytes_for_each_value(self) -> int:
        """The least: read the weights, read and write the shadow, and write a teacher's copy."""
        has_copy = self.teacher not in (None, self.shadow)
        return self.weights.itemsize + 2 * self.shadow.itemsize + has_copy * BRAIN.itemsize


UPDATES = {
    "float32": Update(SINGLE),
    "float32 at a decay of 0.99999": Update(SINGLE, decay=0.99999, tolerance=0.01),
    "from bfloat16": Update(BRAIN),
    "from bfloat16 at a decay of 0.99999": Update(BRAIN, decay=0.99999, tolerance=0.01),
    "a float32 teacher": Update(SINGLE, teacher=SINGLE),
    "a bfloat16 teacher with a float32 shadow": Update(BRAIN, teacher=BRAIN),
    "a bfloat16 shadow": Update(BRAIN, BRAIN, tolerance=0.2),
    "a float16 shadow": Update(BRAIN, torch.float16, tolerance=0.03),
}


def _seconds_of_an_update(setup: Setup, update: Update) -> tuple[dict[str, np.ndarray], int]:
    """The times of plain torch and of the Triton kernel, and the number of values.

    Updates run back to back, so the host queues each while the last one runs, as in training.
    """
    gc.collect()  # the last update's models
    memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    layers = max(min(32, memory // _BYTES_FOR_A_LAYER) // setup.shrink, 1)
    model = shapes.shard_of_seven_b(layers, setup.mesh, update.weights)

    def contender(fused: bool) -> contenders.Contender:
        teacher = None
        if update.teacher is not None:
            teacher = shapes.shard_of_seven_b(layers, setup.mesh, update.teacher)
        ema = EMA(model, update.decay, dtype=update.shadow, target=teacher, fused=fused)

        def updates() -> None:
            for _ in range(STEPS):
                ema.update()

        return contenders.Contender(
            updates, lambda: ema.weights().values(), tolerance=update.tolerance
        )

    entrants = {"plain": contender(False), "fused": contender(True)}
    times = contenders.race(model, entrants, 1 + setup.rounds // 4, update.decay**STEPS)
    return {name: found / STEPS for name, found in times.items()}, shapes.count(model)


def bandwidth(setup: Setup) -> Iterator[Row]:
    """The least bytes that each update must move, over its time and the data sheet's bandwidth."""
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    peak = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
    case = f"a rank's shards of 7B on 8, at a peak of {peak / 1e9:,.0f} GB/s"

    def row(what: str, nbytes: int, times: np.ndarray, target: int | None = None) -> Row:
        found = ratio(case, what, 100 * nbytes / peak / times, 1, "% of peak", at_least=target)
        found.ms = 1e3 * float(np.median(times))
        return found

    for what, update in UPDATES.items():
        times, values = _seconds_of_an_update(setup, update)
        nbytes = values * update.bytes_for_each_value()
        yield row(what, nbytes, times["plain"])
        yield row(f"{what}, fused=True", nbytes, times["fused"], target=85)
    # Each of the models above has had this many values.
    shadow, live = torch.rand(2, values, device=setup.device)
    works = {"limit": lambda: [shadow.lerp_(live, 0.01) for _ in range(STEPS)]}
    yield row("one flat lerp_", 12 * values, interleave(works, setup.rounds)["limit"] / STEPS)


def _training(setup: Setup, overlap: bool = False, **options) -> Callable[[], None]:
    """Several steps at a time, because an overlapped update ends in the next one."""
    model = shapes.transformer(200_000_000 // setup.shrink, setup.mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if options:
        EMA(model, **options).attach(optimizer, overlap=overlap)
    size = max(512 // setup.shrink, 2), 16, model[0].linear1.in_features
    tokens = torch.randn(size, device=setup.device)

    def steps() -> None:
        for _ in range(STEPS):
            with torch.autocast(setup.device, torch.bfloat16):
                loss = nn.functional.mse_loss(model(tokens), tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    steps()
    return steps


def offload(setup: Setup) -> Iterator[Row]:
    works = {
        "none": _training(setup),
        "shadow on the device": _training(setup, device=None),
        "shadow on the host": _training(setup, device="cpu"),
        "shadow on the host, overlap=True": _training(setup, overlap=True, device="cpu"),
    }
    times = interleave(works, 1 + setup.rounds // 5)
    base = times.pop("none") / STEPS
    for name, found in times.items():
        yield ratio("training step, 200M values", name, found / STEPS, base, "x with no average")
