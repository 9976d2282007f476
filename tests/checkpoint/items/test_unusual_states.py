"""States and optimizers that are not quite the usual ones come back as they were saved."""

import math
import os
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from accelerator import on_an_accelerator
from fsdp_ema import EMA, EMAError, checkpoint, cli
from models import Net, adam, follow, sharded_net, train, whole
from ranks import on_shared_ranks
from reference import assert_same


def state_of(model, optimizer):
    return {"model": model, "optimizer": checkpoint.OptimizerState(model, optimizer)}


class Wrapper(torch.optim.Optimizer):
    """As timm's Lookahead has it: the real optimizer is inside, and does the stepping."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self._inner, self.param_groups, self.counts = inner, inner.param_groups, [0]

    def step(self, closure=None):
        self.counts[0] += 1
        self._inner.step()

    def state_dict(self):
        return {**self._inner.state_dict(), "counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state.pop("counts")
        self._inner.load_state_dict(state)
        self.param_groups = self._inner.param_groups


def test_a_save_at_step_0_does_not_step_the_optimizer_inside_a_wrapper(tmp_path):
    def run(saves):
        optimizer = Wrapper(adam(model := Net()))
        if saves:
            checkpoint.save(state_of(model, optimizer), tmp_path, step=0)
        train(model, optimizer, range(2))
        assert optimizer.counts == [2]
        return model

    assert_same(run(saves=True), run(saves=False))


def test_a_further_key_of_an_optimizers_state_dict_comes_back(tmp_path):
    train(model := Net(), optimizer := Wrapper(adam(model)), range(3))
    path = checkpoint.save(state_of(model, optimizer), tmp_path, step=3)
    checkpoint.load(state_of(other := Net(1), loaded := Wrapper(adam(other))), path)
    assert loaded.counts == [3]


@pytest.mark.parametrize(("moment", "resumed"), [("exp_avg", 1), ("exp_avg_sq", 2)])
@pytest.mark.filterwarnings("ignore:.*not finite")
def test_an_optimizer_that_cannot_go_on_does_not_displace_one_that_can(moment, resumed, tmp_path):
    train(model := Net(), optimizer := adam(model), [0])
    state = state_of(model, optimizer)
    checkpoint.save(state, tmp_path, step=1, keep=1)
    optimizer.state[model.gate.bias][moment].fill_(math.inf)
    checkpoint.save(state, tmp_path, step=2, keep=1)
    assert checkpoint.resume(state, tmp_path) == resumed
    train(model, optimizer, range(2))
    assert model.gate.bias.isfinite().all()


def test_the_runs_own_choice_of_implementation_stays(tmp_path):
    train(model := Net(), optimizer := adam(model, foreach=False), [0])
    path = checkpoint.save(state_of(model, optimizer), tmp_path, step=1)
    checkpoint.load(state_of(other := Net(1), fused := adam(other, fused=True)), path)
    assert fused.param_groups[0]["fused"] and not fused.param_groups[0]["foreach"]
    train(model, optimizer, [1]), train(other, fused, [1])
    torch.testing.assert_close(other.gate.weight, model.gate.weight)


@pytest.mark.parametrize(
    "placeholders",
    [
        lambda memory: (memory[:2],) * 2,
        lambda memory: (memory[:2], memory[:2].detach()),
        lambda memory: (memory[:2], memory[1:3]),
        lambda memory: (nn.Parameter(memory[:2]),) * 2,
    ],
)
def test_placeholders_over_one_memory_each_get_their_own_value(placeholders, tmp_path):
    saved = {"a": torch.tensor([1.0, 2]), "b": torch.tensor([3.0, 4])}
    path = checkpoint.save({**saved, "inner": saved}, tmp_path, step=0)
    state = dict(zip("ab", placeholders(torch.zeros(4)), strict=True))
    state["inner"] = dict(state)
    checkpoint.load(state, path)
    assert_same(state.pop("inner"), saved)
    assert_same(state, saved)


def test_a_placeholder_over_a_weight_stays_tied_only_if_it_was_saved_so(tmp_path):
    model = nn.Linear(2, 2)
    bias = model.bias.detach().clone()
    path = checkpoint.save({"model": model, "best": bias + 1, "same": bias}, tmp_path, step=0)
    state = {"model": model, "best": model.bias.detach(), "same": model.bias}
    checkpoint.load(state, path)
    assert torch.equal(model.bias, bias) and torch.equal(state["best"], bias + 1)
    assert state["same"] is model.bias


def test_keys_that_would_be_stored_as_one_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"state\['a'\] and state\['a\.b'\]"):
        checkpoint.save({"a.b": torch.tensor(1.0), "a": {"b": torch.tensor(2.0)}}, tmp_path, step=0)
    assert not os.listdir(tmp_path)


@on_an_accelerator
def test_a_tensor_inside_a_tuple_comes_back_to_its_device(kind, tmp_path):
    def state(value):
        pair = torch.tensor(value).to(kind), 2
        return {"pair": pair, "own": checkpoint.PerRank({"pair": pair})}

    checkpoint.load(loaded := state(0.0), checkpoint.save(state(1.0), tmp_path, step=0))
    for tensor, _ in (loaded["pair"], loaded["own"].value["pair"]):
        assert (tensor.item(), tensor.device.type) == (1, kind)


@on_shared_ranks(2)
def test_a_dict_of_averages_is_one_entry_of_the_state(tmp_path):
    model = sharded_net()
    saved, loaded = ({decay: EMA(model, decay) for decay in (0.5, 0.9)} for _ in range(2))
    follow(model, range(2), *saved.values())
    checkpoint.load({"emas": loaded}, checkpoint.save({"emas": saved}, tmp_path, step=2))
    for decay, ema in saved.items():
        assert_same(loaded[decay].weights(), ema.weights())


@pytest.mark.parametrize("place", ["beside", "inside", "absent"])
def test_the_command_takes_frozen_layers_from_the_averages_own_model(place, tmp_path):
    own, other = Net(0), Net(1)
    own.gate.requires_grad_(False)
    follow(own, range(2), ema := EMA(own, 0.5))
    state = {"beside": {"second": own}, "inside": {"all": nn.ModuleList([own])}}.get(place, {})
    checkpoint.save({"model": other, "ema": ema, **state}, tmp_path, step=2)
    status = cli.main(["export", str(tmp_path), str(out := tmp_path / "a.safetensors")])
    assert status == (place == "absent")
    if not status:
        assert_same(load_file(out), whole(own) | ema.weights())


def test_the_work_of_a_resume_grows_in_step_with_the_number_of_keys(tmp_path):
    def calls(count):
        state, counted = {f"key{n}": n for n in range(count)}, [0]
        checkpoint.save(state, tmp_path / str(count), step=0)
        sys.setprofile(lambda *_: counted.__setitem__(0, counted[0] + 1))
        checkpoint.resume(state, tmp_path / str(count))
        sys.setprofile(None)
        return counted[0]

    assert calls(600) < 10.5 * calls(60)


def test_load_weights_finds_a_students_average_and_a_teacher():
    average, live = whole(Net(1)), whole(Net(2))
    for weights in (
        {"student_ema": average, "ema_started": True},
        {"student": live, "student_ema": average},
        {"student": live, "teacher": average, "epoch": 3},
    ):
        ema = EMA(Net())
        ema.load_weights(weights, step=5)
        assert_same(ema.weights(), {name: average[name] for name in ema.weights()})
    with pytest.raises(EMAError, match="Nothing in the weights is marked"):
        ema.load_weights({"teacher": average, "epoch": 3}, step=5)
