"""`health`: the distance from the live weights, in any layout."""

import math

import pytest
import torch

from fsdp_ema import EMA
from layouts import LAYOUTS
from models import Net, follow, sharded_net
from ranks import on_ranks, on_shared_ranks, rank
from reference import Reference


@on_shared_ranks(4)
def test_the_distance_counts_each_value_once_in_any_layout_also_inside_a_swap():
    plain = Net()
    follow(plain, range(3), reference := Reference(plain, 0.5))
    live = dict(plain.named_parameters()) | dict(list(plain.named_buffers())[:2])
    apart = torch.cat([(reference.average[name] - live[name]).flatten() for name in live])
    expected = (apart.norm() / torch.cat([p.flatten() for p in live.values()]).norm()).item()
    for layout in ("hsdp", "fsdp_tp", "experts", "some_plain", "ddp"):
        model = LAYOUTS[layout](Net())
        follow(model, range(3), ema := EMA(model, 0.5))
        assert ema.health() == {"ema/distance": pytest.approx(expected, rel=1e-6), "ema/finite": 1}
    with ema.apply_to_model():
        assert ema.health()["ema/distance"] == pytest.approx(expected, rel=1e-6)


@on_ranks(2)
def test_a_bad_value_on_one_rank_shows_on_all_but_a_mask_does_not():
    model = sharded_net()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    follow(model, [0], ema := EMA(model, 0.5, buffers="mask"))
    assert ema.health()["ema/finite"] == 1 and math.isfinite(ema.health()["ema/distance"])
    if rank() == 1:
        ema.weights()["norm.bias"].to_local()[0] = math.inf
    assert ema.health()["ema/finite"] == 0 and not math.isfinite(ema.health()["ema/distance"])
