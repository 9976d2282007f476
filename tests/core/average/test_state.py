"""`state_dict` and `load_state_dict`, with plain DCP and with `torch.save`."""

import copy
import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint, schedules
from fsdp_ema._core.average import loading
from fsdp_ema._core.average.holder import average_of
from models import Net, adam, follow, full_state, sharded_net, train, whole
from ranks import barrier, on_shared_ranks, rank
from reference import Reference, assert_close, assert_same
from spies import Operations, no_warnings


@pytest.mark.parametrize("stop", [0, 3])
@on_shared_ranks(3)
def test_plain_dcp_resumes_with_the_bits_of_an_unbroken_run(stop, tmp_path):
    def start(seed):
        model = sharded_net(seed)
        optimizer, ema = adam(model), EMA(model, schedules.Warmup())
        ema.attach(optimizer)
        return model, optimizer, ema

    model, optimizer, ema = start(0)
    train(model, optimizer, range(stop))
    dcp.save(full_state(model, optimizer, ema), checkpoint_id=tmp_path)
    train(model, optimizer, range(stop, 6))
    resumed = start(1)
    dcp.load(full_state(*resumed), checkpoint_id=tmp_path)
    train(*resumed[:2], range(stop, 6))
    assert_same(resumed[0], model)
    assert_same(resumed[2].weights(), ema.weights())
    assert resumed[2].metrics() == ema.metrics()


@on_shared_ranks(2)
def test_plain_dcp_async_save_takes_an_ema_and_load_takes_its_folder(tmp_path):
    model = sharded_net()
    ema, loaded = EMA(model, 0.5), EMA(model, 0.5)
    follow(model, range(3), ema)
    dcp.async_save({"ema": ema}, checkpoint_id=tmp_path).result()
    assert checkpoint.load({"ema": loaded}, tmp_path) is None
    assert_same(loaded.weights(), ema.weights())


@on_shared_ranks(2)
def test_local_shard_readers_neither_copy_nor_communicate():
    ema = EMA(sharded_net())
    ema.update()
    with Operations() as operations:
        weights, state = ema.weights(), ema.state_dict()
    operations.assert_local()
    assert list(state) == ["shadow", "step", "num_updates", "meta"]
    assert all(state["shadow"][name] is tensor for name, tensor in weights.items())


@on_shared_ranks(3)
def test_full_mode_gives_whole_tensors_that_torch_save_can_carry(tmp_path):
    model = sharded_net()
    ema, reference = EMA(model, 0.5, mode="full"), Reference(model, 0.5)
    follow(model, range(3), ema, reference)
    state = ema.state_dict()
    assert all(type(tensor) is torch.Tensor for tensor in ema.weights().values())
    if rank() == 0:
        torch.save(state, tmp_path / "ema.pt")
    barrier()
    follow(model, [9], ema)
    assert_close(state["shadow"], reference.average)
    for other in (sharded_net(1), Net(1)):
        loaded = EMA(other, 0.5)
        loaded.load_state_dict(torch.load(tmp_path / "ema.pt", weights_only=True))
        assert_same(loaded.weights(), state["shadow"])
        assert (loaded.step, loaded.num_updates, loaded.last_decay) == (3, 3, 0.5)


@pytest.mark.parametrize("modes", [("full", "local_shard"), ("local_shard", "full")])
@on_shared_ranks(2)
def test_a_checkpoint_of_either_mode_opens_in_the_other(modes, tmp_path):
    model = sharded_net()
    ema = EMA(model, 0.5, mode=modes[0])
    follow(model, range(3), ema)
    path = checkpoint.save({"ema": ema}, tmp_path, step=3)
    for load in (checkpoint.load, lambda state, path: dcp.load(state, checkpoint_id=path)):
        loaded = EMA(model, 0.5, mode=modes[1])
        with no_warnings():
            load({"ema": loaded}, path)
        assert_same(loaded.weights(), ema.weights())


@on_shared_ranks(2)
def test_one_ranks_pickled_shards_are_not_taken_for_anothers():
    model = sharded_net()
    ema = EMA(model)
    states = [pickle.dumps(ema.state_dict())]
    torch.distributed.broadcast_object_list(states)
    if rank() == 1:
        with pytest.raises(EMAError, match="another rank's shard"):
            ema.load_state_dict(pickle.loads(states[0]))


@on_shared_ranks(2)
def test_pickling_and_nesting_are_refused_with_the_fix(tmp_path):
    ema = EMA(sharded_net())
    for call in (pickle.dumps, copy.deepcopy):
        with pytest.raises(EMAError, match="top-level"):
            call(ema)
    for nested in ({"ema": ema, "epoch": 1}, [ema]):
        with pytest.raises(EMAError, match="top-level"):
            checkpoint.save({"extra": nested}, tmp_path, step=0)


def test_other_settings_give_one_warning_that_shows_both():
    model = Net()
    ema = EMA(model, 0.5)
    with pytest.warns(UserWarning, match=r"decay=0\.75.*decay=0\.5") as caught:
        ema.load_state_dict(EMA(model, 0.75).state_dict())
    ema.update()
    assert (len(caught), ema.last_decay) == (1, 0.5)


def newer(state):
    return {"meta": json.dumps({**json.loads(state["meta"]), "format": 2})}


def with_shadow(state, **changes):
    shadow = {**state["shadow"], **{k.replace("_", "."): v for k, v in changes.items()}}
    return {**state, "shadow": {k: v for k, v in shadow.items() if v is not None}}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (newer, "format 2.*Upgrade"),
        (lambda state: {**state, "meta": "{"}, "damaged"),
        (lambda state: state["shadow"], "load_weights"),
        (lambda state: with_shadow(state, gate_bias=None), r"lacks gate\.bias"),
        (lambda state: with_shadow(state, other=torch.ones(1)), "has other"),
        (lambda state: with_shadow(state, gate_bias=torch.ones(2)), r"gate\.bias has shape \(2,\)"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(spoil, words):
    model = Net()
    ema, other = EMA(model, 0.5), EMA(Net(1), 0.5)
    follow(model, range(2), ema)
    before = whole(ema.weights())
    with pytest.raises(EMAError, match=words):
        ema.load_state_dict(spoil(other.state_dict()))
    assert_same(ema.weights(), before)
    assert ema.step == 2


def test_separate_averages_do_not_load_into_a_tie():
    untied = Net()
    untied.head.weight = nn.Parameter(torch.ones(5, 8))
    with pytest.raises(EMAError, match="one tensor in the model"):
        EMA(Net()).load_state_dict(EMA(untied).state_dict())


def loaders(saved, tmp_path):
    """Each way in. They share one set of rules."""
    path, state = checkpoint.save({"ema": saved}, tmp_path, step=0), saved.state_dict()
    return [
        lambda ema: checkpoint.load({"ema": ema}, path),
        lambda ema: ema.load_state_dict(state),
        lambda ema: loading.plan_state(average_of(ema), state, reset_missing=True)(),  # Lightning's
    ]


def test_every_way_to_load_takes_a_new_tied_name_and_a_layer_that_is_frozen_now(tmp_path):
    follow(source := Net(), range(2), saved := EMA(source, 0.5))
    for load in loaders(saved, tmp_path):
        model = Net(1)
        model.first = model.gate.weight  # the model lists it before the saved name
        model.norm.requires_grad_(False)
        load(ema := EMA(model, 0.5))
        assert_same(ema.weights(), saved.weights() | {"first": saved.weights()["gate.weight"]})


def test_every_way_to_load_refuses_what_the_filters_would_lose_and_warns_of_a_cut_tie(tmp_path):
    for load in loaders(EMA(Net()), tmp_path):
        with pytest.raises(EMAError, match=r"gate\.bias.* does not track"):
            load(EMA(Net(), exclude="gate.bias"))
        untied = Net()
        untied.head.weight = nn.Parameter(torch.ones(5, 8))
        with pytest.warns(UserWarning, match="had one saved average"):
            load(EMA(untied))
