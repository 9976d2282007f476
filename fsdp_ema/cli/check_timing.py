"""The timing of `fsdp-ema check`: how long an update takes, relative to one flat `lerp_`.

A `lerp_` of one float32 tensor with as many values as the model is the best that an update can do.
"""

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

    weight_dtype: torch.dtype
    fused: bool
    phrase: str  # this update's part of the printed sentence


# The updates, by their keys in the JSON report.
_UPDATES = {
    "update_over_lerp": _Update(torch.float32, False, "An update takes {:.2f} times a flat lerp_"),
    "bfloat16_update_over_lerp": _Update(torch.bfloat16, False, "; from bfloat16 weights {:.2f}"),
    "fused_update_over_lerp": _Update(torch.bfloat16, True, ", and with fused=True {:.2f}"),
}
NAMES = tuple(_UPDATES)

_TENSORS = 16  # in the model that is timed
_CALLS_PER_SAMPLE = 5
_SAMPLES = 9


def measure(mesh: DeviceMesh, times: dict[str, float]) -> None:
    """Add to `times` each update's median ratio of its time to that of the `lerp_`, on this rank.

    `times` is filled in place, so that it keeps the earlier ratios if a later update fails.
    """
    device = mesh.device_type
    size = 1 << 20 if device == "cpu" else 1 << 24  # values in each tensor
    shadow, live = torch.rand(2, _TENSORS * size, device=device)
    flat_lerp = partial(shadow.lerp_, live, 0.001)

    def seconds(work: Callable[[], object]) -> float:
        """Return the time of one sample, which is several calls of `work`."""
        began = time.perf_counter()
        for _ in range(_CALLS_PER_SAMPLE):
            work()
        shadow[0].item()  # waits for the device
        return time.perf_counter() - began

    for name, update in _UPDATES.items():
        dtype = update.weight_dtype
        weights = [torch.rand(size, dtype=dtype, device=device) for _ in range(_TENSORS)]
        ema = EMA(nn.ParameterList(weights), 0.999, fused=update.fused)
        seconds(ema.update)  # a warm-up, since the first update compiles
        ratios = [seconds(ema.update) / seconds(flat_lerp) for _ in range(_SAMPLES)]
        times[name] = statistics.median(ratios)


def describe(times: Mapping[str, float]) -> str:
    """Return one sentence about the `times` that could be measured."""
    phrases = [_UPDATES[name].phrase.format(ratio) for name, ratio in times.items()]
    return "".join(phrases) + "."
