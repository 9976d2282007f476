"""Averages that were replaced, dropped or left idle do not get in the way of an optimizer."""

import sys
import weakref

import pytest
import torch
from torch import nn

from fsdp_ema import EMA, EMAError, EMAWarning
from fsdp_ema.posthoc import PostHocEMA
from models import Net, adam, outputs, sharded_net, train, whole
from ranks import on_shared_ranks
from reference import Reference, assert_close, assert_same
from spies import no_automatic_collection, no_warnings


@pytest.fixture(autouse=True)
def collector_is_off():
    with no_automatic_collection():
        yield


def attached(model, **options):
    optimizer, ema = torch.optim.SGD(model.parameters()), EMA(model, 0.5, **options)
    ema.attach(optimizer)
    return optimizer, ema


def step(optimizer, times):
    for _ in range(times):
        optimizer.step()


@pytest.mark.parametrize("with_target", [False, True])
def test_a_notebook_cell_can_be_run_again(with_target):
    model, target = nn.Linear(2, 2), nn.Linear(2, 2) if with_target else None
    with no_warnings():
        for _ in range(3):
            optimizer, ema = attached(model, target=target)
            step(optimizer, 150)
            assert ema.step == 150


def test_an_average_that_was_dropped_with_its_optimizer_refuses_nothing():
    model = nn.Linear(2, 2)
    dropped = weakref.ref(attached(model)[1]._average)
    assert dropped()
    with no_warnings():
        step(torch.optim.SGD(model.parameters()), 150)
    assert dropped() is None


def test_an_older_average_that_a_newer_one_has_replaced_warns_once():
    model = nn.Linear(2, 2)
    (_, older), (optimizer, newer) = attached(model), attached(model)
    with pytest.warns(EMAWarning, match="attached earlier, which stands still at step 0") as caught:
        step(optimizer, 350)
    assert len(caught) == 1 and (older.step, newer.step) == (0, 350)
    newer.detach()
    with pytest.raises(EMAError, match="Call detach"):
        optimizer.step()


def test_a_newer_average_on_an_optimizer_that_never_steps_is_still_a_mistake():
    model = nn.Linear(2, 2)
    (optimizer, _), (_, standing) = attached(model), attached(model)
    with pytest.raises(EMAError, match="100 times"):
        step(optimizer, 101)
    standing.detach()
    step(optimizer, 101)


def test_an_average_made_again_for_one_target_and_one_optimizer_takes_the_place_of_the_first():
    model, teacher = Net(), Net(1)
    optimizer = adam(model)
    EMA(model, 0.9, target=teacher).attach(optimizer)
    train(model, optimizer, [0])
    with pytest.warns(EMAWarning, match="now detached"):
        EMA(model, 0.5, target=teacher).attach(optimizer)
    reference = Reference(model, 0.5, statistics=False)
    train(model, optimizer, range(2), reference.update)
    assert_close(teacher, reference.state())


def test_a_dropped_average_that_was_never_attached_stops_writing_its_target_at_once():
    model, teacher = Net(), Net(1)
    EMA(model, target=teacher)
    before = whole(teacher)
    model.load_state_dict(Net(2).state_dict())
    train(model, adam(model), [0])
    assert_same(teacher, before)


def test_detach_does_what_remove_does(tmp_path):
    optimizer = torch.optim.SGD((model := nn.Linear(2, 2)).parameters())
    for average in (EMA(model), PostHocEMA(model, tmp_path, snapshot_every=500)):
        average.detach()
        handle = average.attach(optimizer)
        step(optimizer, 2)
        average.detach()
        step(optimizer, 150)
        average.update()
        average.attach(optimizer)
        handle.remove()  # it is the handle of the earlier attach()
        step(optimizer, 1)
        assert average.step == 4
        average.detach()


def test_an_optimizer_that_gets_master_copies_after_attach_is_refused_at_its_first_step():
    optimizer, ema = attached(model := nn.Linear(2, 2))
    optimizer.param_groups[0]["params"] = [p.detach().clone() for p in model.parameters()]
    with pytest.raises(ValueError, match=r"holds none .* update\(\) after"):
        optimizer.step()
    assert ema.step == 0


def test_an_optimizer_that_gains_averaged_parameters_later_is_noticed():
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    kept, stranger = attached(model), torch.optim.SGD(other.parameters())
    step(stranger, 150)
    stranger.add_param_group({"params": model.parameters()})
    with pytest.raises(EMAError, match="100 times"):
        step(stranger, 101)
    assert kept[1].step == 0


@on_shared_ranks(2)
def test_an_optimizer_is_known_although_its_first_step_finds_the_root_unsharded():
    model = sharded_net()
    optimizer, ema = torch.optim.SGD(model.gate.parameters()), EMA(model, 0.5)
    model.gate.weight.to_local().data.fill_(3)
    outputs(model)
    optimizer.step()
    ema.update()
    assert (whole(ema.weights())["gate.weight"] == 3).all()


@pytest.mark.parametrize("how", ["replaced", "unfrozen"])
def test_an_optimizer_of_a_layer_that_is_not_tracked_yet_still_marks_the_start(how):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].requires_grad_(how == "replaced")
    ema = EMA(model, 0.9)
    model[0].weight.data.fill_(5)  # as a bare dcp.load does
    model[1] = nn.Linear(2, 2) if how == "replaced" else model[1].requires_grad_(True)
    ema.attach(optimizer := torch.optim.SGD(model[1].parameters()))
    optimizer.step()
    assert_same(ema.weights(), model)


def test_an_optimizer_is_looked_at_again_once_its_layer_has_replaced_a_tracked_one():
    model, head = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), nn.Linear(2, 2)
    (first, ema), other = attached(model), torch.optim.SGD(head.parameters())
    first.step(), other.step()
    model[1] = head
    first.step()
    with pytest.raises(EMAError, match="100 times"):
        step(other, 101)
    assert ema.step == 2


def count_python_lines(work):
    """The lines of Python that `work` runs. Unlike a time, this is the same on every machine."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return lines


class Empty(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1})

    def step(self):
        pass


def lines_of_a_step(situation, size):
    model, target = (nn.ParameterList(torch.zeros(2) for _ in range(size)) for _ in range(2))
    optimizers = [Empty([p]) for p in model] if "each" in situation else [Empty(model.parameters())]
    options = {"skipped": {"update_every": 100}, "waiting": {"start_step": 100}}.get(situation, {})
    ema = EMA(model, 0.5, target=target if "target" in situation else None, **options)
    if "loaded" in situation:
        ema.load_weights(model.state_dict(), step=5)
    if situation in ("attached", "skipped", "one for each parameter"):
        ema.attach(optimizers)

    def step_all():
        for optimizer in optimizers:
            optimizer.step()

    step_all(), step_all()
    lines = count_python_lines(step_all)
    ema.detach()
    return lines


@pytest.mark.parametrize(
    "situation", ["attached", "skipped", "waiting", "loaded", "with a target", "loaded, a target"]
)
def test_the_python_work_of_a_step_does_not_grow_with_the_model(situation):
    assert lines_of_a_step(situation, 100) == lines_of_a_step(situation, 10)


def test_an_optimizer_for_each_parameter_costs_linear_work():
    situation = "one for each parameter"
    assert lines_of_a_step(situation, 100) <= 10 * lines_of_a_step(situation, 10)
