"""The step rule, and what an update may cost."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor

from fsdp_ema import EMA, EMAError, schedules
from models import Net, adam, drift, follow, outputs, shard, sharded_net, train, whole
from ranks import on_shared_ranks, run
from reference import Reference, assert_close, assert_same, pick
from spies import Operations


@on_shared_ranks(0, 1, 2, 3, 4)
def test_the_average_follows_the_reference_through_real_training():
    model = sharded_net()
    optimizer, schedule = adam(model), schedules.Warmup(0.9)
    outputs(model)
    ema, reference = EMA(model, schedule), Reference(model, schedule)
    train(model, optimizer, range(6), lambda: outputs(model), ema.update, reference.update)
    assert_close(ema.weights(), reference.average)
    counts = {"ema/step": 6, "ema/update_count": 6}
    assert ema.metrics() == counts | {"ema/decay": schedule(6), "ema/start_share": 0}


@on_shared_ranks(3)
def test_the_shadow_is_sharded_as_the_model_and_float32():
    model = shard(Net().bfloat16())
    ema = EMA(model)
    for name, parameter in model.named_parameters():
        held = ema.weights()[name]
        assert isinstance(held, DTensor) and held.dtype == torch.float32
        assert (held.placements, held.device_mesh) == (parameter.placements, parameter.device_mesh)
        assert (held.shape, held.to_local().shape) == (parameter.shape, parameter.to_local().shape)
    size = 2 * 8 * 4 + sum(4 * parameter.to_local().numel() for parameter in model.parameters())
    assert f"19 tensors, {size:,} bytes on this rank, on cpu" in repr(ema)
    assert "Rational(max_decay=0.9999), mode='local_shard'" in repr(ema)


def average_of_drift(dtype):
    model = shard(Net().to(dtype))
    ema = EMA(model, schedules.Power(0.2))
    follow(model, range(9), ema)
    return whole(ema.weights())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_average_has_the_same_bits_at_every_world_size(dtype):
    (alone,) = run(0, average_of_drift, dtype)
    for world in (2, 3):
        assert_same(run(world, average_of_drift, dtype)[0], alone)


def test_start_step_copies_and_update_every_multiplies_decays():
    model, schedule = Net(), schedules.Rational()
    ema = EMA(model, schedule, start_step=3, update_every=2)
    for step in (1, 2, 3):
        follow(model, [step], ema)
        assert_same(ema.weights(), pick(whole(model), ema.weights()))
    reference = Reference(model, None)
    for n in (2, 4):
        follow(model, [10 + n], ema)
        assert_close(ema.weights(), reference.average)
        follow(model, [20 + n], ema)
        reference.update(schedule(n - 1) * schedule(n))
        assert_close(ema.weights(), reference.average)
    assert (ema.step, ema.num_updates, ema.last_decay) == (7, 2, schedule(3) * schedule(4))


def test_the_callers_step_may_repeat_or_jump_but_not_go_back():
    model = Net()
    ema = EMA(model, 0.5, start_step=4, update_every=3)
    drift(model, 1)
    ema.update(model, step=5)
    reference = Reference(model, None)
    drift(model, 2)
    ema.update(step=5)
    ema.update(step=6)
    assert_close(ema.weights(), reference.average)
    ema.update(step=20, decay=0.25)
    reference.update(0.25)
    with pytest.raises(ValueError, match=r"reset\(step=7\)"):
        ema.update(step=7)
    assert_close(ema.weights(), reference.average)
    assert (ema.step, ema.num_updates) == (20, 1)


def test_reset_starts_the_average_and_its_schedule_again():
    model, schedule = Net(), schedules.Rational()
    ema = EMA(model, schedule)
    follow(model, range(5), ema)
    for step, expected in ((None, 5), (2, 2)):
        ema.reset(step)
        assert (ema.step, ema.num_updates, ema.last_decay) == (expected, 0, None)
        reference = Reference(model, schedule)
        follow(model, range(3), ema, reference)
        assert_close(ema.weights(), reference.average)


def test_a_decay_of_0_clears_nan_and_a_decay_of_1_lets_none_in():
    model = nn.Linear(2, 2)
    ema, before = EMA(model, 0.5), whole(model)
    nn.init.constant_(model.weight, math.nan)
    ema.update(decay=1)
    assert_same(ema.weights(), before)
    ema.update()
    drift(model, 0)
    ema.update(decay=0)
    assert_same(ema.weights(), model)


def test_reading_before_the_first_update_gives_live_weights_and_changes_nothing():
    model = Net()
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    drift(model, 0)
    assert_same(ema.weights(), pick(whole(model), reference.average))
    follow(model, [1], ema, reference)
    assert_close(ema.weights(), reference.average)


def test_a_schedule_out_of_range_is_refused_and_nothing_moves():
    ema = EMA(Net(), lambda n: 0.6 * n)
    ema.update()
    with pytest.raises(EMAError, match="n=2"):
        ema.update()
    assert ema.step == 1


@pytest.mark.parametrize(
    "options",
    [
        {"decay": -0.1},
        {"decay": schedules.Uniform},
        {"mode": "sharded"},
        {"dtype": torch.int32},
        {"device": "tpu"},
        {"start_step": -1},
        {"update_every": 0},
        {"include": 3},
        {"target_buffers": "copy"},
        {"fused": "yes"},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EMA(Net(), **options)


def test_another_model_is_refused_and_a_wrapper_of_the_same_is_not():
    model = Net()
    ema = EMA(model)
    ema.update(torch.compile(model, backend="eager"))
    with pytest.raises(ValueError, match="not the model"):
        ema.update(Net())
    with pytest.raises(ValueError, match="not its parameters"):
        EMA(model.parameters())
    assert ema.step == 1


@on_shared_ranks(2)
def test_an_update_is_as_many_operations_for_1000_parameters_as_for_10():
    seen = []
    for count in (10, 1000):
        ema = EMA(shard(nn.ParameterList(torch.randn(3) for _ in range(count))))
        ema.update()
        with Operations() as operations:
            ema.update()
        operations.assert_local()
        seen.append(operations.names)
    assert seen == [["aten._foreach_lerp_.Scalar"]] * 2


@on_shared_ranks(2)
def test_a_step_that_is_skipped_does_no_tensor_work():
    ema = EMA(sharded_net(), start_step=2, update_every=2)
    busy = []
    for _ in range(6):
        with Operations() as operations:
            ema.update()
        operations.assert_local()
        busy.append(bool(operations.names))
    assert busy == [False, True, False, True, False, True]


def test_an_update_is_one_named_range_in_the_profiler():
    ema = EMA(Net())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ema.update()
    assert [e.name for e in profile.events() if e.cpu_parent is None] == ["fsdp_ema.update"]


@pytest.mark.parametrize("how", ["whole", "part", "assign"])
@on_shared_ranks(0, 2)
def test_weights_loaded_before_the_first_update_by_hand_are_where_it_starts(how):
    model, pretrained = (shard(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))) for _ in range(2))
    ema = EMA(model, 0.9)
    if how == "part":
        model[0].load_state_dict(pretrained[0].state_dict())
    else:
        model.load_state_dict(pretrained.state_dict(), assign=how == "assign")
    reference = Reference(model, 0.9)
    follow(model, range(2), ema, reference)
    model.load_state_dict(pretrained.state_dict())  # now it is a step like any other
    ema.update(), reference.update()
    assert_close(ema.weights(), reference.average)


def test_a_watched_model_can_be_copied_and_pickled_without_this_package():
    model = Net()
    ema, data = EMA(model, 0.9), pickle.dumps(model)
    assert b"fsdp_ema" not in data
    reference = Reference(model, 0.9)
    for other in (pickle.loads(data), copy.deepcopy(model)):
        other.load_state_dict(Net(1).state_dict())
    follow(model, [0], ema, reference)
    assert_close(ema.weights(), reference.average)


def test_plain_dcp_may_load_the_model_after_it_has_filled_the_average(tmp_path):
    model, other = Net(), Net(1)
    saved, loaded = EMA(model, 0.5), EMA(other, 0.5)
    follow(model, range(2), saved)
    dcp.save({"app": model, "ema": saved}, checkpoint_id=tmp_path)
    dcp.load({"app": other, "ema": loaded}, checkpoint_id=tmp_path)
    assert_same(loaded.weights(), saved.weights())

    fresh = EMA(other, 0.5)
    fresh.state_dict()
    other.load_state_dict(Net(2).state_dict())
    fresh.update()
    assert_same(fresh.weights(), pick(whole(Net(2)), fresh.weights()))
