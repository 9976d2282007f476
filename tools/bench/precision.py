"""The error of each shadow dtype, against float64."""

from collections.abc import Iterator

import torch
from torch import nn

from fsdp_ema import EMA

from .measure import Row, Setup

DECAY = 0.9999


@torch.no_grad()
def rounding(setup: Setup) -> Iterator[Row]:
    """4,096 weights of size 0.02 take a random walk that ends about as far from its start."""
    steps = 20_000 // setup.shrink
    model = nn.Linear(64, 64, bias=False, device=setup.device)
    live = model.weight.normal_(std=0.02)
    emas = {
        name: EMA(model, DECAY, dtype=getattr(torch, name))
        for name in ("float32", "float16", "bfloat16")
    }
    start, exact, nearest = live.double(), live.double(), live.bfloat16()
    for _ in range(steps):
        live.add_(torch.randn_like(live), alpha=0.02 / steps**0.5)
        exact = DECAY * exact + (1 - DECAY) * live.double()
        nearest = nearest.float().lerp(live, 1 - DECAY).bfloat16()
        for ema in emas.values():
            ema.update()
    found = {f"{name} shadow": ema.weights()["weight"] for name, ema in emas.items()}
    found["bfloat16 rounded to nearest, for comparison"] = nearest
    for name, average in found.items():
        error = ((average - exact).norm() / (exact - start).norm()).item()
        yield Row("error, 20,000 steps at decay 0.9999", name, error, "of the distance moved")
