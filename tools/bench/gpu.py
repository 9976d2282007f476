"""What only a GPU shows: the share of its memory bandwidth, and the cost of offload."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn

from fsdp_ema import EMA

from . import contenders, shapes
from .measure import Row, Setup, interleave, ratio

STEPS = 5


def bandwidth(setup: Setup) -> Iterator[Row]:
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    peak = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
    for what, dtype in (("float32", torch.float32), ("bfloat16, fused=True", torch.bfloat16)):
        model = shapes.transformer(10**9 // setup.shrink, setup.mesh, dtype)
        entrant = contenders.ours(model, fused=dtype == torch.bfloat16)
        times = contenders.race(model, {what: entrant}, setup.rounds)[what]
        moved = shapes.count(model) * (dtype.itemsize + 8)  # the shadow is read and written
        row = ratio("1B values", what, 100 * moved / peak / times, 1, "% of peak", at_least=85)
        row.ms = 1e3 * float(np.median(times))
        yield row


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
