"""Optimizers of all kinds resume, and state that does not fit is never taken silently."""

import pytest
import torch
from schedulefree import AdamWScheduleFree
from torch.optim import SGD, Adafactor, Adam, AdamW

from fsdp_ema import EMAError, checkpoint
from models import Net, loss, sharded_net, train, whole
from ranks import on_shared_ranks
from reference import assert_same, files
from spies import no_warnings


def state(model, optimizer):
    return {"model": model, "optimizer": checkpoint.OptimizerState(model, optimizer)}


class WithMasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    @torch.no_grad()
    def step(self, closure=None):
        closure and torch.enable_grad()(closure)()
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.double())
            parameter.copy_(master.sub_(parameter.grad, alpha=self.param_groups[0]["lr"]))


KINDS = {
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=3),
    "schedule_free": AdamWScheduleFree,
    "adafactor": Adafactor,
    "master_weights": WithMasterWeights,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", [0, 2])
@on_shared_ranks(2)
def test_it_resumes_with_the_bits_of_an_unbroken_run(kind, stop, tmp_path):
    def start(seed):
        model = Net(seed) if kind in ("lbfgs", "adafactor") else sharded_net(seed)
        return model, KINDS[kind](model.parameters())

    def go(model, optimizer, steps):
        getattr(optimizer, "train", bool)()
        for step in steps:

            def closure(step=step):
                optimizer.zero_grad()
                (value := loss(model, step)).backward()
                return value

            optimizer.step(closure)
        getattr(optimizer, "eval", bool)()

    first, second = start(0), start(1)
    go(*first, range(stop))
    with no_warnings():
        checkpoint.load(state(*second), checkpoint.save(state(*first), tmp_path, step=stop))
    go(*first, range(stop, 4)), go(*second, range(stop, 4))
    assert_same(second[0], first[0])


def two_groups(model, decays=(0.1, 0)):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    rest = [p for p in model.parameters() if p.ndim == 1]
    groups = zip((matrices, rest), decays, strict=True)
    return AdamW([{"params": some, "weight_decay": decay} for some, decay in groups])


def one_group(model):
    return AdamW(model.parameters(), weight_decay=0.1)


def test_joining_groups_whose_options_differ_is_refused(tmp_path):
    model, other = Net(), Net(1)
    train(model, optimizer := two_groups(model), range(2))
    path = checkpoint.save(state(model, optimizer), tmp_path, step=2)
    with pytest.raises(EMAError, match=r"weight_decay=0, but is now in one group.*decay=0\.1"):
        checkpoint.load(state(other, one_group(other)), path)
    assert torch.equal(other.gate.weight, Net(1).gate.weight)


def test_a_related_optimizer_gets_a_warning_that_shows_both(tmp_path):
    model, other = Net(), Net(1)
    optimizer, loaded = one_group(model), Adam(other.parameters())
    train(model, optimizer, range(2))
    path = checkpoint.save(state(model, optimizer), tmp_path, step=2)
    with no_warnings():
        checkpoint.load(state(other, one_group(other)), path)
    with pytest.warns(UserWarning, match="AdamW is loaded into Adam"):
        checkpoint.load(state(other, loaded), path)
    train(model, optimizer, [2]), train(other, loaded, [2])
    assert torch.equal(other.gate.weight, model.gate.weight)


def test_another_kind_of_optimizer_is_refused_with_both_sides(tmp_path):
    model, other = Net(), Net(1)
    train(model, optimizer := one_group(model), range(2))
    path = checkpoint.save(state(model, optimizer), tmp_path, step=2)
    with pytest.raises(EMAError, match=r"another optimizer's: it has betas=.*SGD has momentum=0"):
        checkpoint.load(state(other, SGD(other.parameters())), path)
    assert_same(other, Net(1))


@on_shared_ranks(2)
def test_state_that_is_plain_local_shards_is_refused_at_the_save(tmp_path):
    model = sharded_net()
    optimizer, before = SGD(model.parameters()), whole(model)
    for parameter in (model.blocks[0].up.weight, model.embed.weight):  # even shards, and uneven
        optimizer.state.clear()
        optimizer.state[parameter]["momentum"] = parameter.to_local().detach().clone()
        with pytest.raises(EMAError, match=r"different values.*optimizer\.state\..*DTensors"):
            checkpoint.save(state(model, optimizer), tmp_path, step=0)
    assert not files(tmp_path)
    assert_same(model, before)
