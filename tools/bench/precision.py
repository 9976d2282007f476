"""The error of each shadow dtype, against float64."""

from collections.abc import Iterator

import torch
from torch import nn

from fsdp_ema import EMA, schedules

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


@torch.no_grad()
def slow_decays(setup: Setup) -> Iterator[Row]:
    """256 gains near 1 drift by 0.002 over a million steps, and jitter ever less as they go."""
    steps = 1_000_000 // setup.shrink
    model = nn.LayerNorm(256, bias=False, device=setup.device)
    start = model.weight.uniform_(0.5, 2).clone()
    drift = 0.002 * torch.randn_like(start)
    decays = {
        "0.9999, for comparison": schedules.Constant(0.9999),
        "0.99999": schedules.Constant(0.99999),
        "Power(sigma_rel=0.1)": schedules.Power(sigma_rel=0.1),
        "Uniform()": schedules.Uniform(),
        "one Window": schedules.Window(steps),
    }
    emas = [EMA(model, decay) for decay in decays.values()]
    exact = start.double().repeat(len(emas), 1)
    for n in range(1, steps + 1):
        torch.add(start, drift, alpha=n / steps, out=model.weight)
        model.weight.add_(torch.randn_like(start), alpha=1e-4 * (1 - n / steps))
        weights = exact.new_tensor([[1 - decay(n)] for decay in decays.values()])
        exact.lerp_(model.weight.double(), weights)
        for ema in emas:
            ema.update()
    for name, ema, wanted in zip(decays, emas, exact, strict=True):
        error = (ema.weights()["weight"] / wanted - 1).abs().max().item()
        target = None if "comparison" in name else 1e-4
        yield Row(f"largest error, {steps:,} steps", name, error, "of the value", at_most=target)
