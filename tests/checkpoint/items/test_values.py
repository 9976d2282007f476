"""Whatever is no parameter, buffer or optimizer state comes back as it was saved."""

import copy
import os
import tempfile
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint
from models import Net, adam, sharded_net, train
from ranks import on_ranks, on_shared_ranks, rank
from reference import assert_same
from spies import held_writes, no_warnings
from values import Holder, spelled_out

Pair = namedtuple("Pair", "left right")
torch.serialization.add_safe_globals([Pair])


def tensor(shape, dtype):
    return (torch.arange(int(np.prod(shape))).view(shape) + 2.75).to(dtype)


KEYS = st.integers(0, 2) | st.sampled_from(["0", "a", "a.b", "b", "", None, (1, 2), 0.5])
LEAVES = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    st.binary(max_size=3) | st.sets(st.integers(), max_size=2),
    st.builds(np.arange, st.integers(0, 2)),
    st.builds(
        tensor,
        st.sampled_from([(), (0,), (2,), (3,), (2, 2)]),
        st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]),
    ),
)


def containers(inner):
    mappings = st.dictionaries(KEYS, inner, max_size=3)
    lists = st.lists(inner, max_size=3)
    return st.one_of(
        mappings,
        mappings.map(OrderedDict),
        mappings.map(lambda items: defaultdict(list, items)),
        st.dictionaries(KEYS, st.integers(1, 5), max_size=3).map(Counter),
        lists,
        lists.map(tuple),
        lists.map(deque),
        st.builds(Pair, inner, inner),
    )


VALUES = st.recursive(LEAVES, containers, max_leaves=8)


@settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(VALUES, VALUES)
def test_any_nested_value_loads_over_any_other(saved, present):
    def state(value):
        first, second, third = (copy.deepcopy(value) for _ in range(3))
        return {"plain": first, "held": Holder(second), "own": checkpoint.PerRank(third)}

    with tempfile.TemporaryDirectory() as root, no_warnings():
        checkpoint.load(loaded := state(present), checkpoint.save(state(saved), root, step=0))
    for value in (loaded["plain"], loaded["held"].value, loaded["own"].value):
        assert spelled_out(value) == spelled_out(saved)


def test_a_tensor_that_fits_is_filled_in_place_and_one_object_in_two_places_is_not_shared(tmp_path):
    saved = {"a": torch.ones(2), "b": torch.full((2,), 2.0), "factory": defaultdict(lambda: 1, a=2)}
    same = torch.zeros(2)
    state = {"x": {"a": same, "b": same, "factory": defaultdict(lambda: 5)}}
    checkpoint.load(state, checkpoint.save({"x": saved}, tmp_path, step=0))
    assert state["x"]["a"] is same and spelled_out(state["x"]) == spelled_out(saved)
    assert state["x"]["factory"]["new"] == 5


def test_a_modules_own_state_dict_still_loads_into_the_module(tmp_path):
    path, model = checkpoint.save({"m": Net().bfloat16().state_dict()}, tmp_path, step=0), Net(1)
    checkpoint.load({"m": model.state_dict()}, path)
    assert_same(model, Net().bfloat16().float())
    model.gate = nn.Linear(8, 2)
    with pytest.raises(EMAError, match=r"gate\.weight has shape"):
        checkpoint.load({"m": model.state_dict()}, path)


@on_shared_ranks(0, 2)
def test_an_optimizers_own_state_dict_as_a_value_loses_nothing(tmp_path):
    model, other = sharded_net(), sharded_net(1)
    optimizer, fresh = adam(model), adam(other)
    train(model, optimizer, range(2))
    path = checkpoint.save({"net": model, "adam": optimizer.state_dict()}, tmp_path, step=2)
    with no_warnings():
        checkpoint.load(state := {"net": other, "adam": fresh.state_dict()}, path)
    fresh.load_state_dict(state["adam"])
    train(model, optimizer, [2]), train(other, fresh, [2])
    assert_same(other, model)


@on_shared_ranks(2)
def test_a_dtensor_where_it_would_be_pickled_is_refused(tmp_path):
    weight = sharded_net().norm.weight
    for value in ((weight, 1), {"in": deque([weight])}, checkpoint.PerRank([weight])):
        with pytest.raises(EMAError, match="with a DTensor inside"):
            checkpoint.save({"value": value}, tmp_path, step=0)


@on_shared_ranks(2)
def test_format_2_is_an_ordinary_dcp_folder(tmp_path):
    model, other = sharded_net(), sharded_net(1)
    log = {"losses": [torch.ones(2), 3], "epoch": 4}
    path = checkpoint.save(
        {"model": model, "log": log, "own": checkpoint.PerRank(1)}, tmp_path, step=0
    )
    state = {"model": other.state_dict(), "log": {"losses": [torch.zeros(2), 0], "epoch": 0}}
    dcp.load(state, checkpoint_id=path)
    assert_same(other, model)
    assert spelled_out(state["log"]) == spelled_out(log)


def test_an_expanded_buffer_resumes(tmp_path):
    def model(start):
        made = nn.Linear(2, 2)
        made.register_buffer("positions", torch.arange(start, start + 3.0).expand(4, 3))
        return made

    checkpoint.load({"m": (loaded := model(0))}, checkpoint.save({"m": model(5)}, tmp_path, step=0))
    assert loaded.positions.tolist() == 4 * [[5, 6, 7]] and loaded.positions.stride(0) == 0


def untied(offset):
    model = Net()
    model.head.weight = nn.Parameter(model.embed.weight.detach() + offset)
    return model


def test_a_tie_that_would_lose_values_is_refused_and_any_other_change_of_ties_warns(tmp_path):
    paths = [
        checkpoint.save({"model": model}, tmp_path, step=step)
        for step, model in enumerate([untied(1), untied(0), Net()])
    ]
    with pytest.raises(EMAError, match=r"embed\.weight, head\.weight are one tensor.*lost"):
        checkpoint.load({"model": (model := Net(1))}, paths[0])
    assert_same(model, Net(1))
    with pytest.warns(UserWarning, match="now one tensor"):
        checkpoint.load({"model": model}, paths[1])
    with pytest.warns(UserWarning, match="will now train apart"):
        checkpoint.load({"model": untied(1)}, paths[2])


@on_ranks(0)
def test_a_background_save_goes_where_it_was_asked_for_after_a_change_of_directory(tmp_path):
    os.chdir(tmp_path)
    assert str(checkpoint.async_save({"a": 0}, "run", step=0).result()) == "run/step-0"
    gate, future = held_writes(), checkpoint.async_save({"a": 1}, "run", step=1)
    os.chdir("run")
    gate.set()
    assert future.result() == checkpoint.latest(tmp_path / "run") == tmp_path / "run/step-1"


def test_an_export_in_a_checkpoints_folder_outlasts_saving_that_step_again(tmp_path):
    ema = EMA(Net())
    export = ema.export(
        checkpoint.save({"ema": ema}, tmp_path, step=1) / "shipped/model.safetensors"
    )
    data = export.read_bytes()
    checkpoint.save({"ema": ema}, tmp_path, step=1)
    assert export.read_bytes() == data and os.listdir(tmp_path) == ["step-1"]


def test_a_save_leaves_the_warning_filters_alone_and_flushes_whole_files(tmp_path, monkeypatch):
    filters, flushed, fsync = list(warnings.filters), {}, os.fsync

    def recording(descriptor):
        fsync(descriptor)
        flushed[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size

    monkeypatch.setattr(os, "fsync", recording)
    path = checkpoint.save({"model": Net()}, tmp_path, step=0)
    assert all(flushed[file.stat().st_ino] == file.stat().st_size for file in path.iterdir())
    assert warnings.filters == filters


@on_shared_ranks(2)
def test_buffers_that_differ_by_rank_get_no_warning_in_a_wrapper_either(tmp_path):
    model = sharded_net()
    model.norm.running_mean.fill_(rank())
    with no_warnings():
        checkpoint.save({"a": model, "b": Holder(dict(model.state_dict()))}, tmp_path, step=0)


def test_weights_that_are_rounded_on_loading_get_a_warning(tmp_path):
    path = checkpoint.save({"model": Net()}, tmp_path, step=0)
    with no_warnings():
        checkpoint.load({"model": Net().double()}, path)
    with pytest.warns(UserWarning, match=r"rounds model\.embed\.weight \(float32 to bfloat16\)"):
        checkpoint.load({"model": Net().bfloat16()}, path)
