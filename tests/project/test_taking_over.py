"""The manual's recipes for taking over a running job, each against the job that ran on."""

import copy
import math
import os

import pytest
import torch
from torch import nn

from fsdp_ema import EMA, EMAWarning, schedules
from manual import run_example
from models import Net, drift, follow, local, shard, sharded_net, whole
from ranks import on_shared_ranks
from reference import Reference, assert_close, assert_same, pick, timm_ema
from spies import no_warnings

PAGE = "docs/migration.md"


def drifting_optimizer(model, first_step):
    """Each step sets the weights, to the same values at every world size."""

    class Drifting(torch.optim.Optimizer):
        def step(self):
            drift(model, next(steps))

    steps = iter(range(first_step, 10**6))
    return Drifting(model.parameters(), {"lr": 1})


def test_a_timm_job_goes_on_as_timm_would():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    theirs = timm_ema(model, decay=0.9999, use_warmup=True)

    def train_step(step):
        drift(model, step)
        theirs.update(model, step=step)

    for step in range(1, 51):
        train_step(step)
    saved = {"state_dict_ema": whole(theirs.module)}
    given = {"model": model, "saved": saved, "num_updates": 50, "batches": range(51, 56)}
    heading = "Take over a job that counts its own steps"
    with no_warnings():
        ema = run_example(PAGE, heading, train_step=train_step, **given)["ema"]
    assert_close(ema.weights(), theirs.module)


@on_shared_ranks(0, 2)
def test_a_teacher_in_a_projects_own_checkpoint_keeps_its_weights_and_its_momentum():
    student, teacher = sharded_net(), sharded_net(1)
    saved = {"student": sharded_net(2).state_dict(), "teacher": sharded_net(3).state_dict()}
    optimizer = drifting_optimizer(student, 0)
    given = {"student": student, "teacher": teacher, "optimizer": optimizer}
    with no_warnings():
        run_example(PAGE, "Take over a teacher", saved=saved | {"step": 50_000}, **given)
        assert_same(teacher, Net(3))
        reference = Reference(student, None, statistics=False)
        reference.average = Reference(Net(3), None, statistics=False).average
        for step in range(50_000, 50_003):
            optimizer.step()
            reference.update(1 - 0.004 * (math.cos(math.pi * step / 100_000) + 1) / 2)
    assert_close(teacher, reference.state())


def test_a_reset_that_would_lose_a_loaded_teacher_says_what_to_do():
    ema = EMA(model := Net(), target=(teacher := Net(1)), start_from="target")
    with pytest.warns(EMAWarning, match=r"load_weights\(ema.weights\(\), step=step\)"):
        ema.reset(step=7)
    assert_same(teacher, model)
    with no_warnings():
        ema.reset(step=9)


@pytest.mark.parametrize("reset_at", [None, 20])
@on_shared_ranks(2)
def test_a_run_goes_on_from_its_export_with_the_bits_of_an_unbroken_one(reset_at, tmp_path):
    os.chdir(tmp_path)
    unbroken = EMA(model := sharded_net(), schedules.Power(sigma_rel=0.1))
    for step in range(1, 31):
        follow(model, [step], unbroken)
        if step == reset_at:
            unbroken.reset()
    unbroken.export("ema.safetensors")
    optimizer = drifting_optimizer(model, 31)
    resumed = run_example(PAGE, "Go on from an export", model=model, optimizer=optimizer)["ema"]
    for _ in range(3):
        optimizer.step(), unbroken.update()
    assert (resumed.step, resumed.num_updates) == (33, unbroken.num_updates)
    assert_same(resumed.weights(), unbroken.weights())


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.randn(4, 4), requires_grad=False)
        self.down, self.up = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.zeros(4, 2))


@pytest.mark.parametrize("stored", [False, True])
@on_shared_ranks(0, 2)
def test_a_reset_after_a_merge_in_mid_run_puts_the_average_and_the_target_right(stored):
    def merge_and_restart_adapter(model):
        values = whole(model)
        merged = copy.deepcopy(plain)
        merged.base.data = values["base"] + values["up"] @ values["down"]
        for name, tensor in shard(merged).named_parameters():
            local(getattr(model, name)).data.copy_(local(tensor))

    torch.manual_seed(0)
    plain, model, target = Adapted(), shard(Adapted()), shard(Adapted())
    follow(model, range(3), ema := EMA(model, 0.5, target=target, store_in_target=stored))
    given = {"model": model, "ema": ema, "merge_and_restart_adapter": merge_and_restart_adapter}
    run_example("docs/teachers.md", "Merging an adapter in mid-run", **given)
    assert_same(target, model)
    follow(model, range(3, 5), ema, reference := Reference(model, 0.5))
    assert_close(target, reference.state())
    assert_close(ema.weights(), pick(reference.average, ["down", "up"]))
