"""The time of one update, beside its limit and beside the peers."""

from collections.abc import Iterator

import numpy as np
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_ema import EMA, schedules

from . import contenders, shapes
from .measure import Row, Setup, ratio

VALUES = 100_000_000
SLOW = "fsdp_ema at a decay of 0.99999"  # the case "slow_decays" checks its values
FLAT = "x flat lerp_"


def float32(setup: Setup) -> Iterator[Row]:
    case, model = "100M float32 values", shapes.transformer(VALUES // setup.shrink, setup.mesh)
    peers = contenders.peers(model)
    entrants = {"limit": contenders.flat(model), "fsdp_ema": contenders.ours(model), **peers}
    entrants[SLOW] = contenders.Contender(EMA(model, 0.99999).update, None)
    times = contenders.race(model, entrants, setup.rounds)
    yield ratio(case, "fsdp_ema", times["fsdp_ema"], times["limit"], FLAT, at_most=1.15)
    yield ratio(case, SLOW, times[SLOW], times["limit"], FLAT, at_most=2)
    for name in peers:
        yield ratio(case, name, times[name], times["limit"], FLAT)
    best = min(peers, key=lambda name: np.median(times[name]))
    yield ratio(case, "fsdp_ema", times["fsdp_ema"], times[best], "x fastest peer", at_most=1)


def bfloat16(setup: Setup) -> Iterator[Row]:
    case = "100M bfloat16 weights"
    model = shapes.transformer(VALUES // setup.shrink, setup.mesh, torch.bfloat16)
    entrants = {
        "limit": contenders.flat(model),
        "float32 shadow": contenders.ours(model),
        "float32 shadow, fused=True": contenders.ours(model, fused=True),
        "bfloat16 shadow": contenders.ours(model, 0.2, dtype=torch.bfloat16),
        "float16 shadow": contenders.ours(model, 0.03, dtype=torch.float16),
    }
    times = contenders.race(model, entrants, setup.rounds)
    limit, targets = times.pop("limit"), {"float32 shadow": 1.5, "float32 shadow, fused=True": 1}
    for name, found in times.items():
        yield ratio(case, name, found, limit, FLAT, at_most=targets.get(name))

    before = counters["stats"]["unique_graphs"]
    changing = EMA(model, schedules.Rational(), fused=True)
    for _ in range(10 if setup.mesh.get_rank() == 0 else 0):
        changing.update()
    compiled = counters["stats"]["unique_graphs"] - before
    yield Row(case, "fused=True, 10 other decays", compiled, "recompiles", at_most=0)


class _Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def tiny(setup: Setup) -> Iterator[Row]:
    case, model = (
        "2,000 tiny tensors",
        shapes.linears(max(2000 // setup.shrink, 20), 16, setup.mesh),
    )
    peers = {name: peer for name, peer in contenders.peers(model).items() if not peer.collective}
    entrants = {"limit": contenders.bare_foreach(model), "fsdp_ema": contenders.ours(model)}
    times = contenders.race(model, entrants | peers, 5 * setup.rounds)
    limit = times.pop("limit")
    for name, found in times.items():
        target = None if name in peers else 1.5
        yield ratio(case, name, found, limit, "x _foreach_lerp_", at_most=target)

    sparse = EMA(model, update_every=2)
    with _Operations() as operations:
        sparse.update()
    yield Row(case, "a step that update_every skips", operations.count, "operations", at_most=0)
