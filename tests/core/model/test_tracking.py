"""Which tensors are averaged, and under which names."""

import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from fsdp_ema import EMA, EMAError
from models import Net, adam, drift, follow, shard, sharded_net, train, whole
from ranks import on_ranks, on_shared_ranks
from reference import Reference, assert_close, assert_same, pick


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"include": "gate.*"}, {"gate.weight", "gate.bias"}),
        (
            {"include": ["gate.*", "norm.*"], "exclude": ["*.weight", "*.running_*"]},
            {"gate.bias", "norm.bias"},
        ),
        ({"include": "head.*"}, {"embed.weight", "head.weight"}),
        ({"include": lambda name, tensor: len(tensor) == 1}, {"gate.weight", "gate.bias"}),
        (
            {"include": "gate.bias", "buffers": "*"},
            {"gate.bias", "norm.running_mean", "norm.running_var"},
        ),
    ],
)
def test_filters_pick_the_tensors(options, names):
    assert EMA(Net(), **options).weights().keys() == names


@pytest.mark.parametrize("argument", ["include", "exclude", "buffers"])
def test_a_glob_that_matches_nothing_is_refused(argument):
    with pytest.raises(ValueError, match=f"{argument}='block' matches no"):
        EMA(Net(), **{argument: "block"})


def test_a_model_with_nothing_to_average_is_refused():
    frozen = Net().requires_grad_(False)
    with pytest.raises(ValueError, match="nothing to average"):
        EMA(frozen)
    assert EMA(frozen, include="*").weights().keys() == Reference(frozen, 0).average.keys()
    with pytest.raises(EMAError, match=r"embed\.weight is on the meta device"):
        EMA(Net().to("meta"))
    with pytest.raises(EMAError, match="lazy"):
        EMA(nn.LazyLinear(2))
    with pytest.raises(ValueError, match="ModuleDict"):
        EMA([Net(), Net()])


@on_shared_ranks(2)
def test_fsdp1_and_zero3_are_refused_by_name():
    wrapped = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
    for model in (wrapped, wrapped.module):
        with pytest.raises(EMAError, match="FSDP1"):
            EMA(model)
    model = nn.Linear(4, 4)
    model.weight.ds_id = 0  # ZeRO-3 marks a parameter so, and empties it
    model.weight.data = torch.empty(0)
    with pytest.raises(EMAError, match="ZeRO-3"):
        EMA(model)


def test_a_tied_tensor_has_one_shadow():
    weights = EMA(Net()).weights()
    assert weights["head.weight"] is weights["embed.weight"]


@on_shared_ranks(2)
def test_a_frozen_middle_layer_shifts_no_average(tmp_path):
    model = sharded_net()
    model.blocks[1].requires_grad_(False)
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    train(model, adam(model), range(3), ema.update, reference.update)
    assert not [name for name in ema.weights() if name.startswith("blocks.1")]
    plain = Net(seed=1)
    plain.load_state_dict(load_file(ema.export(tmp_path / "ema.safetensors")), strict=True)
    assert_close(plain, reference.state())


@on_shared_ranks(2)
def test_a_layer_unfrozen_later_joins_as_a_copy_and_one_frozen_later_stays():
    model = sharded_net()
    model.gate.requires_grad_(False)
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    follow(model, range(2), ema, reference)
    model.gate.requires_grad_(True)
    model.norm.requires_grad_(False)
    follow(model, [2], ema, reference)
    reference.average |= pick(whole(model), ["gate.weight", "gate.bias"])
    follow(model, [3, 4], ema, reference)
    assert_close(ema.weights(), reference.average)


@pytest.mark.parametrize("compile_first", [False, True])
def test_compiling_changes_no_name(compile_first):
    model = Net()
    ema = None if compile_first else EMA(model, 0.5)
    model.blocks[0] = torch.compile(model.blocks[0], backend="eager")
    compiled = torch.compile(model, backend="eager")
    ema = ema or EMA(compiled, 0.5)

    def read(model):
        return {key.replace("_orig_mod.", ""): value for key, value in whole(model).items()}

    reference = Reference(model, 0.5, read)
    follow(compiled, range(3), ema, reference)
    assert_close(ema.weights(), reference.average)


def test_a_child_named_module_keeps_its_name():
    model = nn.ModuleDict({"module": nn.Linear(1, 1, bias=False)})
    assert list(EMA(model).weights()) == ["module.weight"]


@pytest.mark.parametrize("how", ["to", "to_empty", "assign", "data", "child"])
@on_shared_ranks(0, 2)
def test_replaced_parameters_are_followed_by_name(how):
    model = shard(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1)))
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    follow(model, range(2), ema, reference)
    if how == "to":
        model.to(torch.bfloat16)
    elif how == "to_empty":
        model.to_empty(device="cpu")
    elif how == "assign":
        model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    elif how == "data":
        model[0].weight.data = model[0].weight.data.clone()
    else:
        model[1] = shard(nn.Linear(5, 1))
    follow(model, range(2, 4), ema, reference)
    assert_close(ema.weights(), reference.average)


@on_shared_ranks(2)
def test_an_ema_made_before_fully_shard_is_refused_at_its_next_call():
    model = Net()
    ema = EMA(model)
    ema.update()
    shard(model)
    for call in (ema.update, ema.weights, ema.apply_shadow, ema.state_dict):
        with pytest.raises(EMAError, match=r"embed\.weight .* after fully_shard"):
            call()
    assert ema.step == 1


def test_buffers_are_averaged_on_request():
    model = nn.BatchNorm1d(2)
    ema = EMA(model, 0.75, buffers="running_*")
    model.running_mean.fill_(4)
    ema.update()
    assert ema.weights()["running_mean"].tolist() == [1, 1]


@on_ranks(2)
def test_integer_bool_and_infinite_buffers_come_out_exact(tmp_path):
    model = nn.Linear(3, 3)
    exact = {
        "count": torch.tensor(2**24 + 1),
        "flags": torch.tensor([True, False]),
        "mask": torch.tensor([0, -math.inf]),
    }
    for name, value in exact.items():
        model.register_buffer(name, value.clone())
    ema = EMA(shard(model), 0.9, buffers="*")
    follow(model, range(3), ema)
    with ema.apply_to_model():
        assert_same(dict(model.named_buffers()), exact)
    assert_same(pick(load_file(ema.export(tmp_path / "ema.safetensors")), exact), exact)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_wide_and_complex_parameters_keep_their_dtype(dtype):
    model = nn.Linear(2, 2, dtype=dtype)
    ema, before = EMA(model, 0.5), whole(model)
    drift(model, 0)
    ema.update()
    expected = {name: (value + before[name]) / 2 for name, value in whole(model).items()}
    torch.testing.assert_close(ema.weights(), expected)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norms_vectors_are_never_averaged(wrap):
    torch.manual_seed(0)
    model = wrap(nn.Linear(6, 6))
    ema = EMA(model, 0.5, buffers="*")
    assert ema.weights().keys() == dict(model.named_parameters()).keys()


ADDITIONS = {
    "heads.new.weight": lambda model: model.heads.update({"new": nn.Linear(2, 2, bias=False)}),
    "scales.new": lambda model: model.scales.update({"new": nn.Parameter(torch.ones(2))}),
    "body.new.weight": lambda model: model.body.add_module("new", nn.Linear(2, 2, bias=False)),
    "gain": lambda model: model.register_parameter("gain", nn.Parameter(torch.ones(2))),
    "body.level": lambda model: model.body.register_buffer("level", torch.ones(2)),
    "unset": lambda model: setattr(model, "unset", torch.ones(2)),
}


@pytest.mark.parametrize("name", ADDITIONS)
def test_a_tensor_that_is_added_where_there_was_none_is_averaged(name):
    model = nn.Module()
    model.body, model.heads, model.scales = nn.Linear(2, 2), nn.ModuleDict(), nn.ParameterDict()
    model.register_buffer("unset", None)
    ema = EMA(model, 0.5, buffers=lambda name, tensor: True)
    ema.update()
    ADDITIONS[name](model)
    for value in (2, 4):
        model.state_dict()[name].fill_(value)
        ema.update()
    assert (ema.weights()[name] == 3).all()
