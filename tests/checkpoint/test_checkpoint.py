"""Resuming through `checkpoint.save` and `checkpoint.load`."""

import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from fsdp_ema import EMA, EMAError, checkpoint, schedules
from layouts import LAYOUTS
from models import Net, adam, follow, full_state, outputs, shard, sharded_net, train, whole
from ranks import on_shared_ranks, run
from reference import Reference, assert_close, assert_same, files, pick
from spies import no_warnings

OPTIMIZERS = {
    "adamw": adam,
    "fused": lambda model: adam(model, fused=True),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
    "momentum": lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters()),
}


class Run:
    def __init__(self, seed=0, optimizer="adamw", **options):
        self.model = sharded_net(seed)
        self.optimizer = OPTIMIZERS[optimizer](self.model)
        self.lr = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [4, 12], gamma=0.5)
        self.ema = EMA(self.model, schedules.Warmup(), **options)
        self.ema.attach(self.optimizer)
        self.state = {**full_state(self.model, self.optimizer, self.ema), "lr": self.lr}

    def to(self, step):
        train(self.model, self.optimizer, range(self.ema.step, step), self.lr.step)
        return self

    def assert_same(self, other):
        assert_same(self.model, other.model)
        assert_same(self.ema.weights(), other.ema.weights())
        assert self.ema.metrics() == other.ema.metrics()


@pytest.mark.parametrize(
    ("stop", "options"),
    [
        (10, {}),
        (0, {}),
        (3, {"start_step": 5}),
        (8, {"start_step": 5}),
        (10, {"update_every": 3, "buffers": "*"}),
        (10, {"dtype": torch.bfloat16}),
        (10, {"optimizer": "fused"}),
        (10, {"optimizer": "sgd"}),
        (0, {"optimizer": "momentum"}),
        (10, {"optimizer": "adagrad"}),
    ],
    ids=str,
)
@on_shared_ranks(2)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(stop, options, tmp_path):
    first, second = Run(**options).to(stop), Run(seed=1, **options)
    outputs(first.model), outputs(second.model)
    with no_warnings():
        path = checkpoint.save(first.state, tmp_path, step=stop)
        assert checkpoint.load(second.state, checkpoint.latest(tmp_path)) == stop
    assert path == tmp_path / f"step-{stop}"
    second.assert_same(first)
    unbroken = Run(**options).to(20)
    first.to(20).assert_same(unbroken)
    second.to(20).assert_same(unbroken)


@on_shared_ranks(2)
def test_loading_rolls_back_a_run_that_has_gone_on(tmp_path):
    rolled = Run()
    paths = [checkpoint.save(rolled.to(step).state, tmp_path, step=step) for step in (0, 3)]
    unbroken = Run().to(6)
    for path in paths:
        checkpoint.load(rolled.to(6).state, path)
        rolled.to(6).assert_same(unbroken)


def leg(root, until):
    model = sharded_net(seed=until)
    ema = EMA(model, schedules.Power(0.2))
    if path := checkpoint.latest(root):
        checkpoint.load({"model": model, "ema": ema}, path)
    follow(model, range(ema.step, until), ema)
    checkpoint.save({"model": model, "ema": ema}, root, step=until)
    return whole(ema.weights())


def test_resume_at_other_world_sizes_matches_an_unbroken_run(tmp_path):
    for world, until in ((4, 2), (3, 4), (0, 6), (2, 8), (1, 10)):
        resumed = run(world, leg, tmp_path / "a", until)[0]
    assert_same(resumed, leg(tmp_path / "b", 10))


def test_the_step_of_the_last_reset_is_stored(tmp_path):
    first, second = Run().to(3), Run()
    first.ema.reset()
    checkpoint.load(second.state, checkpoint.save(first.to(5).state, tmp_path, step=5))
    second.to(8).assert_same(first.to(8))


@on_shared_ranks(2)
def test_bfloat16_weights_move_a_slow_average_also_across_a_resume(tmp_path):
    model = shard(nn.Linear(3, 3, bias=False, dtype=torch.bfloat16))
    nn.init.constant_(model.weight, 1)
    ema = EMA(model, 0.9999)
    nn.init.constant_(model.weight, 2)
    for step in range(1000):
        if step == 500:
            path, ema = checkpoint.save({"ema": ema}, tmp_path, step=step), EMA(model, 0.9999)
            checkpoint.load({"ema": ema}, path)
        ema.update()
    assert_close(ema.weights(), {"weight": torch.full((3, 3), 1.0952)}, tolerance=3e-5)


@on_shared_ranks(2)
def test_plain_values_come_back_in_place(tmp_path):
    saved = {"epoch": 3, "noise": torch.ones(2), "log": {1: "a", "best": torch.ones(1)}}
    saved |= {"grown": {"a": [torch.ones(3), 2]}, "unset": torch.ones(4)}
    log = {1: None, "best": torch.zeros(1)}
    state = {"epoch": 0, "noise": torch.zeros(2), "log": log, "grown": {}, "unset": None}
    checkpoint.load(state, checkpoint.save(saved, tmp_path, step=0))
    assert str(state) == str(saved) and state["log"] is log


def test_latest_and_keep_go_by_the_order_of_saving(tmp_path):
    assert checkpoint.latest(tmp_path / "absent") is None
    for step in (100, 200, 300):
        checkpoint.save({"step": step}, tmp_path, step=step, keep=2)
    os.utime(checkpoint.save({"step": 210}, tmp_path, step=210, keep=2), (0, 0))
    assert checkpoint.latest(tmp_path) == tmp_path / "step-210"
    assert sorted(os.listdir(tmp_path)) == ["step-200", "step-210", "step-300"]
    checkpoint.save({"step": 310}, tmp_path, step=310, keep=2)  # the run has now passed step 300
    assert sorted(os.listdir(tmp_path)) == ["step-210", "step-310"]


def test_a_step_is_replaced_and_other_folders_are_left_alone(tmp_path):
    shutil.copytree(checkpoint.save({"value": 1}, tmp_path, step=1), tmp_path / "step-1-best")
    shutil.copytree(tmp_path / "step-1", tmp_path / "step-50")
    (tmp_path / "step-7").mkdir()
    (tmp_path / "step-7" / "notes.txt").write_text("mine")
    with pytest.raises(EMAError, match="not written by"):
        checkpoint.save({"value": 7}, tmp_path, step=7)
    for value in (2, 3):
        checkpoint.save({"value": value}, tmp_path, step=2, keep=1)
    state = {"value": 0}
    checkpoint.load(state, checkpoint.latest(tmp_path))
    assert state == {"value": 3}
    assert sorted(os.listdir(tmp_path)) == ["step-1-best", "step-2", "step-50", "step-7"]


@on_shared_ranks(2)
def test_an_ema_can_be_turned_on_in_the_middle_of_a_run(tmp_path):
    path = checkpoint.save({"model": sharded_net(seed=1)}, tmp_path, step=5000)
    model, schedule = sharded_net(), schedules.Rational()
    state = {"ema": EMA(model, schedule), "model": model}
    with pytest.raises(EMAError, match='missing_ema="reset"'):
        checkpoint.load(state, path)
    checkpoint.load(state, path, missing_ema="reset")
    assert state["ema"].step == 5000
    reference = Reference(model, schedule)
    follow(model, range(3), state["ema"], reference)
    assert_close(state["ema"].weights(), reference.average)


@on_shared_ranks(2)
def test_a_checkpoint_of_torchs_own_helpers_can_be_adopted(tmp_path):
    first, second = Run().to(3), Run(seed=1)
    model, optimizer = get_state_dict(first.model, first.optimizer)
    dcp.save({"model": model, "optimizer": optimizer, "lr": first.lr}, checkpoint_id=tmp_path)
    checkpoint.load(second.state, tmp_path, missing_ema="reset")
    second.ema.reset(step=3)
    assert_same(second.to(6).model, first.to(6).model)


def with_frozen_gate(seed=0):
    model = sharded_net(seed)
    model.gate.requires_grad_(False)
    return model, adam(model), EMA(model, 0.5)


@on_shared_ranks(2)
def test_a_layer_unfrozen_before_the_save_comes_back_though_it_is_frozen_at_load(tmp_path):
    first, second = with_frozen_gate(), with_frozen_gate(seed=1)
    train(*first[:2], range(5), first[2].update)
    first[0].gate.requires_grad_(True)
    train(*first[:2], range(5, 8), first[2].update)
    checkpoint.load(full_state(*second), checkpoint.save(full_state(*first), tmp_path, step=8))
    second[0].gate.requires_grad_(True)
    for model, optimizer, ema in (first, second):
        train(model, optimizer, range(8, 10), ema.update)
    assert_same(second[0], first[0])
    assert_same(second[2].weights(), first[2].weights())


@on_shared_ranks(2)
def test_a_layer_unfrozen_since_the_save_starts_from_the_loaded_weights(tmp_path):
    model, optimizer, ema = with_frozen_gate()
    train(model, optimizer, range(3), ema.update)
    path = checkpoint.save(full_state(model, optimizer, ema), tmp_path, step=3)
    later = sharded_net(seed=1)
    state = full_state(later, adam(later), EMA(later, 0.5))
    with pytest.raises(EMAError, match=r"lacks gate\.bias, gate\.weight"):
        checkpoint.load(state, path)
    checkpoint.load(state, path, missing_ema="reset")
    gate = pick(whole(model), ["gate.bias", "gate.weight"])
    assert_same(state["ema"].weights(), whole(ema.weights()) | gate)
    assert state["ema"].num_updates == 3


@on_shared_ranks(2)
def test_several_optimizers_share_one_optimizer_state(tmp_path):
    def start():
        model = sharded_net()
        return model, [adam(model.blocks), torch.optim.SGD(model.gate.parameters(), momentum=0.9)]

    (model, optimizers), (other, loaded) = start(), start()
    for optimizer in optimizers:
        train(model, optimizer, range(2))
    path = checkpoint.save({"o": checkpoint.OptimizerState(model, optimizers)}, tmp_path, step=2)
    checkpoint.load({"o": checkpoint.OptimizerState(other, loaded)}, path)
    for ours, theirs in zip(loaded, optimizers, strict=True):
        for number, state in theirs.state_dict()["state"].items():
            assert_same(ours.state_dict()["state"][number], state)
    with pytest.warns(UserWarning, match=r"gate\..*no place"):
        checkpoint.load({"o": checkpoint.OptimizerState(other, loaded[0])}, path)


def test_bad_arguments_write_nothing(tmp_path):
    run = Run()
    for state, options, words in [
        (run.ema, {"step": 0}, "must be a dict"),
        ({"optimizer": run.optimizer}, {"step": 0}, "OptimizerState"),
        (run.state, {"step": -1}, "step"),
        (run.state, {"step": 0, "keep": 0}, "keep"),
    ]:
        with pytest.raises(ValueError, match=words):
            checkpoint.save(state, tmp_path, **options)
    with pytest.raises(EMAError, match="not in the model"):
        checkpoint.OptimizerState(sharded_net(), run.optimizer).state_dict()
    with pytest.raises(ValueError, match="path is None, and must be a path"):
        checkpoint.load(run.state, checkpoint.latest(tmp_path))
    assert not files(tmp_path)


@pytest.mark.parametrize("layout", ["ddp", "hsdp"])
@on_shared_ranks(4)
def test_replicas_share_the_writing(layout, tmp_path):
    model, loaded = LAYOUTS[layout](Net()), Net(1)
    path = checkpoint.save({"model": model}, tmp_path / layout, step=0)
    sizes = [file.stat().st_size for file in path.glob("*.distcp")]
    assert len(sizes) == 4 and max(sizes) < 0.5 * sum(sizes)
    checkpoint.load({"model": loaded}, path)
    assert_same(loaded, Net())
