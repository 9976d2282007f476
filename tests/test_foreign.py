"""`load_weights` takes averages that other libraries really wrote."""

import os
import runpy
from importlib.util import find_spec
from pathlib import Path

import ema_pytorch
import pytest
import torch
import torch_ema
from diffusers.training_utils import EMAModel
from torch.optim import swa_utils

from fsdp_ema import EMA, EMAError, schedules
from manual import run_example
from models import Net, drift, follow, shard, sharded_net, whole
from ranks import on_ranks, rank
from reference import Reference, assert_close, assert_same


def by_swa_utils(model):
    peer = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    peer.update_parameters(model)
    return peer, lambda: peer.update_parameters(model)


def by_timm(model):
    # Importing timm as a package would need torchvision.
    file = Path(find_spec("timm").origin).parent / "utils/model_ema.py"
    peer = runpy.run_path(file)["ModelEmaV3"](model, 0.5)
    return peer, lambda: peer.update(model)


def by_ema_pytorch(model):
    peer = ema_pytorch.EMA(model, beta=0.5, update_after_step=0, update_every=1, min_value=0.5)
    peer.copy_params_from_model_to_ema()
    return peer, lambda: peer.update_moving_average(peer.ema_model, model, 0.5)


def by_diffusers(model):
    peer = EMAModel(model.parameters(), decay=0.5, min_decay=0.5)
    peer.optimization_step = 10
    return peer, lambda: peer.step(model.parameters())


def by_torch_ema(model):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    peer = torch_ema.ExponentialMovingAverage(trainable, 0.5, use_num_updates=False)
    return peer, peer.update


def partly_frozen(seed, by):
    model = Net(seed)
    if by is by_timm:  # it would update a tied tensor twice a step
        model.head = torch.nn.Linear(8, 5, bias=False)
    model.blocks[1].requires_grad_(False)
    return model


@pytest.mark.parametrize("by", [by_swa_utils, by_timm, by_ema_pytorch, by_diffusers, by_torch_ema])
@on_ranks(3)
def test_a_peers_average_goes_on_in_a_sharded_ema(by, tmp_path):
    plain = partly_frozen(0, by)
    reference, (peer, update) = Reference(plain, 0.5), by(plain)
    for step in range(3):
        drift(plain, step)
        update()
        reference.update()
    (folder := tmp_path / str(rank())).mkdir()
    os.chdir(folder)
    torch.save(peer.state_dict(), "old_ema.pt")

    model = shard(partly_frozen(1, by))
    ema = run_example("docs/migration.md", "Bring your average along", model=model)["ema"]
    follow(model, [3], ema)
    drift(plain, 3)
    reference.update(0.9)
    assert ema.step == 5001
    assert_close(ema.weights(), {k: v for k, v in reference.average.items() if "s.1." not in k})


@on_ranks(2)
def test_a_plain_shadow_loads_and_the_schedule_goes_on_from_its_step():
    model, old = sharded_net(), Net(seed=1)
    ema = EMA(model, schedules.Uniform())
    ema.load_weights({"shadow": dict(old.named_parameters()), "decay": 0.9}, step=9)
    assert_same(ema.weights(), dict(old.named_parameters(remove_duplicate=False)))
    ema.update()
    assert ema.last_decay == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda named: list(named.values())[:-1], "fits neither"),
        (lambda named: list(named.values())[::-1], "fits neither"),
        (lambda named: named | {"gate.bias": torch.zeros(2)}, "gate.bias"),
        (lambda named: named | {"more.weight": torch.zeros(2)}, "more.weight"),
        (lambda named: dict(list(named.items())[:-1]), "lack gate.bias"),
        (lambda named: {f"{p}.{k}": v for p in "ab" for k, v in named.items()}, "several prefixes"),
    ],
)
def test_weights_that_do_not_fit_are_refused_and_nothing_changes(spoil, message):
    ema = EMA(Net())
    before = whole(ema.weights())
    with pytest.raises(EMAError, match=message):
        ema.load_weights(spoil(dict(Net(seed=1).named_parameters())), step=5)
    assert ema.step == 0
    assert_same(ema.weights(), before)
