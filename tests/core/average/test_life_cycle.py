"""New, reset and never-updated averages, and mistakes that would otherwise pass in silence."""

import gc
import math

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint, cli, schedules
from fsdp_ema.posthoc import PostHocEMA
from models import Net, adam, drift, follow, sharded_net, train, whole
from ranks import on_shared_ranks
from reference import Reference, assert_close, assert_same, averaged_by_default
from spies import no_warnings


@pytest.mark.parametrize("attached", [False, True])
@on_shared_ranks(2)
def test_a_reset_average_starts_from_weights_that_are_loaded_next(attached):
    model, teacher = sharded_net(), sharded_net(1)
    optimizer, ema = adam(model), EMA(model, 0.9, target=teacher)
    updates = [] if attached and ema.attach(optimizer) else [ema.update]
    train(model, optimizer, range(2), *updates)
    ema.reset()
    model.load_state_dict(sharded_net(5).state_dict())
    assert_same(teacher, model)
    reference = Reference(model, 0.9, statistics=False)
    train(model, optimizer, range(2), *updates, reference.update)
    assert_close(ema.weights(), reference.average)


def test_an_average_that_was_never_updated_says_so_also_after_a_resume(tmp_path, capsys):
    ema = EMA(model := Net())
    train(model, adam(model), range(2))
    with pytest.warns(UserWarning, match="never updated"), ema.apply_to_model():
        pass
    with pytest.warns(UserWarning, match="never updated"):
        ema.export(tmp_path / "a.pt")
    checkpoint.save({"model": model, "ema": ema}, tmp_path, step=2)
    checkpoint.resume({"ema": (resumed := EMA(model))}, tmp_path)
    with pytest.warns(UserWarning, match="never updated"):
        resumed.export(tmp_path / "a.pt")
    assert cli.main(["export", str(tmp_path), str(tmp_path / "b.pt")]) == 0
    assert "never updated" in capsys.readouterr().err


def test_evaluating_and_saving_before_the_first_step_is_no_mistake(tmp_path):
    ema = EMA(Net())
    with no_warnings():
        with ema.apply_to_model():
            ema.weights()
        checkpoint.save({"ema": ema}, tmp_path, step=0)


def test_an_export_before_start_step_says_that_it_is_the_live_model(tmp_path):
    follow(model := Net(), range(2), ema := EMA(model, start_step=5))
    with pytest.warns(UserWarning, match="averaging has not begun"):
        ema.export(tmp_path / "a.pt")


def test_an_attached_average_goes_on_writing_its_teacher_with_no_name_left():
    model, teacher = Net(), Net(1)
    optimizer, reference = adam(model), Reference(model, 0.5, statistics=False)
    EMA(model, 0.5, target=teacher).attach(optimizer)
    gc.collect()
    train(model, optimizer, range(2), reference.update)
    assert_close(teacher, reference.state())


@pytest.mark.filterwarnings("ignore:The fit for")
@pytest.mark.parametrize("reset_to", [0, 10, None])
def test_snapshots_from_before_a_reset_are_not_mixed_in(reset_to, tmp_path):
    model = nn.Linear(2, 2, bias=False)
    posthoc = PostHocEMA(model, tmp_path, snapshot_every=5)
    for value, steps in ((100, 40), (1, 20)):
        nn.init.constant_(model.weight, value)
        posthoc.reset(reset_to if value == 1 else 0)
        for _ in range(steps):
            posthoc.update()
    out = tmp_path / "out.safetensors"
    assert cli.main(["posthoc", str(tmp_path), "--sigma-rel", "0.2", "--out", str(out)]) == 0
    assert_close(load_file(out), {"weight": torch.ones(2, 2)})
    assert_close(posthoc.synthesize(0.2).weights(), {"weight": torch.ones(2, 2)})


def test_a_save_does_not_call_a_schedule_that_draws_from_an_iterator():
    momenta = iter([0.1, 0.2])
    ema = EMA(Net(), lambda n: next(momenta))
    ema.update(), ema.state_dict(), ema.update()
    assert ema.last_decay == 0.2


@pytest.mark.parametrize("momenta", [[0.9, 0.99], np.array([0.9, 0.99]), iter([0.9])], ids=type)
def test_a_list_of_momenta_is_refused_with_the_function_to_pass(momenta):
    with pytest.raises(ValueError, match="lambda n: momenta"):
        EMA(Net(), momenta)


def test_no_path_is_refused_with_where_it_may_have_come_from(tmp_path):
    with pytest.raises(ValueError, match=r"latest\(\).*accelerate"):
        checkpoint.load({"ema": EMA(Net())}, checkpoint.latest(tmp_path))


def test_loading_weights_that_are_not_finite_is_refused():
    weights = whole(model := Net())
    weights["gate.bias"].fill_(math.nan)
    with pytest.raises(EMAError, match=r"gate\.bias is not finite"):
        EMA(model).load_weights(weights, step=3)


def test_with_update_every_a_targets_statistics_move_with_its_weights():
    model, teacher = Net(), Net(1)
    optimizer, ema = adam(model), EMA(model, 0.5, update_every=5, target=teacher)
    expected = whole(model)
    for step in range(1, 12):
        train(model, optimizer, [step], ema.update)
        if step % 5 == 0:
            expected = whole(model) | whole(ema.weights())
        assert_same(teacher, expected)


def test_mode_switches_of_a_schedule_free_optimizer_inside_a_swap_come_after_it():
    from schedulefree import AdamWScheduleFree

    def run(with_ema):
        optimizer = AdamWScheduleFree((model := Net()).parameters(), lr=0.05)
        ema = EMA(model, 0.5)
        ema.attach(optimizer)
        for step in range(3):
            optimizer.train()
            train(model, optimizer, [2 * step, 2 * step + 1])
            if with_ema:
                ema.apply_shadow()
            optimizer.eval()
            if with_ema:
                assert_same(averaged_by_default(model), ema.weights())
            ema.restore()
        return model

    assert_same(run(with_ema=True), run(with_ema=False))


def test_a_reset_average_reads_as_a_new_one_does():
    follow(model := Net(), range(2), used := EMA(model, 0.5))
    used.reset(0)
    new = EMA(model, 0.5)
    drift(model, 7)
    with pytest.warns(UserWarning, match="never updated"):
        assert_same(used.weights(), new.weights())
    follow(model, [8], used, new)
    assert_same(used.weights(), new.weights())


@on_shared_ranks(2)
def test_a_partial_load_with_no_average_starts_it_from_the_loaded_weights(tmp_path):
    dcp.save({"model": sharded_net(3)}, checkpoint_id=tmp_path)
    ema = EMA(model := sharded_net(), 0.9)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"model": model, "ema": ema}, checkpoint_id=tmp_path, planner=planner)
    follow(model, [0], ema, reference := Reference(model, 0.9))
    assert_close(ema.weights(), reference.average)


@pytest.mark.parametrize("decay", [0.5, schedules.Window(4, every=8)])
def test_a_run_that_unfroze_a_layer_between_updates_resumes_with_the_same_bits(decay, tmp_path):
    (model := Net()).gate.requires_grad_(False)
    follow(model, range(9), ema := EMA(model, decay, update_every=4))
    model.gate.requires_grad_(True)
    follow(model, [9], ema)
    checkpoint.save({"model": model, "ema": ema}, tmp_path, step=10)
    resumed = EMA(other := Net(1), decay, update_every=4)
    checkpoint.resume({"model": other, "ema": resumed}, tmp_path)
    follow(model, range(10, 16), ema), follow(other, range(10, 16), resumed)
    assert_same(resumed.weights(), ema.weights())


def test_a_refused_update_does_not_end_the_start():
    ema = EMA(model := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), 0.9)
    del model[1]
    with pytest.raises(EMAError, match="reset_changed"):
        ema.update()
    ema.reset_changed()
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    ema.update()
    assert_same(ema.weights(), model)


def test_a_jump_over_start_step_that_ends_between_updates_copies_only_what_was_not_given():
    model, target = (nn.ParameterList([torch.ones(1), torch.ones(1)]) for _ in range(2))
    ema = EMA(model, 0.9, target=target, start_step=1, update_every=4)
    target.load_state_dict({"0": torch.tensor([5.0])}, strict=False)
    model[1].data.fill_(3)
    ema.update(step=3)
    assert [each.item() for each in target] == [5, 3]
    assert_same(ema.weights(), target)


def test_a_renamed_tensor_keeps_its_phase():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    given = {name: value + 1 for name, value in whole(dict(model.named_parameters())).items()}
    (ema := EMA(model, 0.5)).load_weights(given)  # the statistics go on following the model
    model.insert(0, nn.Identity())
    model[2].running_mean.fill_(7)
    assert ema.weights()["2.running_mean"].tolist() == [7, 7]
    assert torch.equal(ema.weights()["1.weight"], given["0.weight"])
