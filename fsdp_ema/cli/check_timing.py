"""The timing of `fsdp-ema check`: an update beside its limit, which is one flat `lerp_`."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..ema import EMA


class _Update(NamedTuple):
    """One kind of update that is timed."""

    weights: torch.dtype
    fused: bool
    phrase: str  # its part of the printed sentence


# By the key in the JSON report.
_UPDATES = {
    "update_over_lerp": _Update(torch.float32, False, "An update takes {:.2f} times a flat lerp_"),
    "bfloat16_update_over_lerp": _Update(torch.bfloat16, False, "; from bfloat16 weights {:.2f}"),
    "fused_update_over_lerp": _Update(torch.bfloat16, True, ", and with fused=True {:.2f}"),
}
NAMES = tuple(_UPDATES)
_TENSORS = 16


def measure(mesh: DeviceMesh, times: dict[str, float]) -> None:
    """Add to `times` the median time of each update on this rank, over that of the `lerp_`."""
    kind = mesh.device_type
    size = 1 << (20 if kind == "cpu" else 24)
    shadow, live = torch.rand(2, _TENSORS * size, device=kind)
    flat_lerp = partial(shadow.lerp_, live, 0.001)

    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        for _ in range(5):
            work()
        shadow[0].item()  # waits for the device
        return time.perf_counter() - began

    for name, update in _UPDATES.items():
        weights = [torch.rand(size, dtype=update.weights, device=kind) for _ in range(_TENSORS)]
        ema = EMA(nn.ParameterList(weights), 0.999, fused=update.fused)
        seconds(ema.update)  # the first update compiles
        times[name] = statistics.median(seconds(ema.update) / seconds(flat_lerp) for _ in range(9))


def describe(times: Mapping[str, float]) -> str:
    """One sentence on the `times` that could be measured."""
    return "".join(_UPDATES[name].phrase.format(ratio) for name, ratio in times.items()) + "."
