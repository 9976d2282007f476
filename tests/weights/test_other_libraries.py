"""`load_weights` takes averages that other libraries really wrote."""

import os

import ema_pytorch
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch_ema
from diffusers.training_utils import EMAModel
from torch.optim import swa_utils

from fsdp_ema import EMA, EMAError, cli, schedules
from manual import run_example
from models import Net, drift, follow, shard, sharded_net, whole
from ranks import on_shared_ranks, rank
from reference import Reference, assert_close, assert_same, averaged_by_default, timm_ema


def by_swa_utils(model):
    peer = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    peer.update_parameters(model)
    return peer, lambda: peer.update_parameters(model)


def by_timm(model):
    peer = timm_ema(model, 0.5)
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
@on_shared_ranks(3)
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
    ema = run_example(
        "docs/migration.md", "Load an average that another library saved", model=model
    )["ema"]
    follow(model, [3], ema)
    drift(plain, 3)
    reference.update(0.999)
    assert ema.step == 5001
    assert_close(ema.weights(), {k: v for k, v in reference.average.items() if "s.1." not in k})


@on_shared_ranks(2)
def test_a_plain_shadow_loads_and_the_schedule_goes_on_from_its_step():
    model, old = sharded_net(), Net(seed=1)
    ema = EMA(model, schedules.Uniform())
    ema.load_weights({"shadow": dict(old.named_parameters()), "decay": 0.9}, step=9)
    assert_same(ema.weights(), averaged_by_default(old))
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


def prefixed(prefix, named, suffix="", dots="."):
    return {prefix + name.replace(".", dots) + suffix: value for name, value in named.items()}


def adams(named):
    return {"state": {name: {"exp_avg": 0 * value, "step": 3} for name, value in named.items()}}


SAVED = {
    "latent diffusion": lambda live, ema: (
        prefixed("model.", live) | prefixed("model_ema.", ema, dots="") | {"model_ema.decay": ONE}
    ),
    "torchtitan, flat": lambda live, ema: (
        live
        | prefixed("ema.state.", ema, ".ema_params.decay_0p999")
        | prefixed("optimizer.state.", live, ".exp_avg")
    ),
    "torchtitan, nested": lambda live, ema: {
        **live,
        "ema": prefixed("state.", ema, ".ema_params.a"),
    },
    "DiT": lambda live, ema: {"model": live, "ema": ema, "opt": adams(live), "args": None},
    "nested twice": lambda live, ema: {
        "state": {"G": live, "G_ema": prefixed("_orig_mod.", ema)},
        "history": [{"loss": ONE}],
    },
    "ema-pytorch in a trainer": lambda live, ema: {
        "model": live,
        "ema": prefixed("online_model.", live) | prefixed("ema_model.", ema) | {"step": ONE},
    },
    "diffusers in a trainer": lambda live, ema: {
        "unet": live,
        "unetEMA": {"shadow_params": list(ema.values()), "decay": 0.9},
    },
    "WeightAveraging": lambda live, ema: {"state_dict": ema, "current_model_state": live},
}
ONE = torch.tensor(1.0)


@pytest.mark.parametrize("layout", SAVED)
def test_the_average_is_found_beside_the_live_weights(layout):
    live, average = (dict(Net(seed).named_parameters()) for seed in (1, 2))
    ema = EMA(Net())
    ema.load_weights(SAVED[layout](live, average), step=5)
    assert_same(ema.weights(), averaged_by_default(Net(2)))


def test_an_average_of_the_network_fits_the_module_around_it():
    live, average = (dict(Net(seed).named_parameters()) for seed in (1, 2))
    ema = EMA(torch.nn.ModuleDict({"model": Net()}))
    ema.load_weights(SAVED["latent diffusion"](live, average), step=5)
    assert torch.equal(ema.weights()["model.gate.bias"], average["gate.bias"])


def test_a_model_may_have_ema_in_names_of_its_own():
    model = torch.nn.ModuleDict({"ema_codebook": torch.nn.Linear(2, 2), "schema": Net()})
    ema, given = EMA(model), {name: 2 * value for name, value in model.state_dict().items()}
    ema.load_weights(given, step=1)
    assert_same(ema.weights(), {name: given[name] for name in ema.weights()})


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda w: {"model": w, "ema": dict(list(w.items())[1:])}, r"does not fit.*ema\.blocks"),
        (lambda w: w | {"ema_weights": torch.zeros(99)}, "does not fit"),
        (lambda w: {"ema": {"fast": w, "slow": whole(Net(2))}}, r"several.*ema\.fast, ema\.slow"),
        (lambda w: {"model": w, "opt": adams(w)}, "Nothing .* is marked"),
        (lambda w: w | prefixed("optimizer.state.", w, ".exp_avg"), "Nothing .* is marked"),
        (lambda w: {"meta": {}, "state_dict": w, "ema_state_dict": w}, "mmengine"),
        (lambda w: {"model": w, "EMA": {"ema_model": w, "ema_weights_active": True}}, "Composer"),
    ],
)
def test_weights_that_may_be_the_live_ones_are_refused(save, words):
    ema = EMA(Net())
    with pytest.raises(EMAError, match=words):
        ema.load_weights(save(dict(Net(1).named_parameters())), step=5)
    assert_same(ema.weights(), averaged_by_default(Net()))


@pytest.mark.parametrize("nested", [False, True])
def test_an_ema_of_one_layer_takes_that_layer_from_a_whole_models_average(nested):
    ema, average = EMA(Net(), include="gate.*"), Net(1).state_dict()
    ema.load_weights({"model": Net(2).state_dict(), "ema": average} if nested else average, step=1)
    assert_same(ema.weights(), {name: average[name] for name in ("gate.weight", "gate.bias")})


@pytest.mark.parametrize("names", [("net", "ema_net"), ("opt", "teacher", "student")])
def test_names_that_fit_the_model_exactly_are_taken_as_they_are(names):
    def make(seed):
        return torch.nn.ModuleDict({name: Net(seed + at) for at, name in enumerate(names)})

    ema = EMA(make(0))
    ema.load_weights(make(5).state_dict(), step=1)
    assert_same(ema.weights(), averaged_by_default(make(5)))


@pytest.mark.parametrize("kind", ["ours", "averages", "teacher"])
@on_shared_ranks(2)
def test_load_weights_and_the_command_find_the_same_average_in_a_dcp_folder(kind, tmp_path):
    follow(model := sharded_net(), range(4), saved := EMA(model, 0.5))
    states = {
        "ours": {"model": model, "ema": saved},
        "averages": {"model": model, "num_updates": 4, "averages": saved.weights()},
        "teacher": {"student": model, "teacher": saved.weights()},
    }
    dcp.save(states[kind], checkpoint_id=tmp_path / "run")
    (ema := EMA(sharded_net(1), 0.5)).load_weights(tmp_path / "run")
    assert_same(ema.weights(), saved.weights())
    assert ema.step == (4 if kind == "ours" else 0)
    out = tmp_path / f"{rank()}.pt"
    assert cli.main(["export", str(tmp_path / "run"), str(out), "--tracked-only"]) == 0
    assert_same(torch.load(out), saved.weights())


def test_weights_from_before_averaging_began_are_passed_over_or_refused():
    ema = EMA(Net(), 0.5, start_step=10)
    ema.load_weights(Net(1).state_dict(), step=4)
    assert ema.step == 4
    assert_same(ema.weights(), averaged_by_default(Net()))
    for waiting in (ema, EMA(Net(), schedules.Window(2, every=9))):
        with pytest.raises(ValueError, match="would never be used"):
            waiting.load_weights(Net(1).state_dict())
