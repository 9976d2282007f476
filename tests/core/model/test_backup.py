"""The end of a swap, when the model has changed inside it or a write fails."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from fsdp_ema import EMA, EMAError, EMAWarning
from fsdp_ema._core.torch import overwriting
from models import (
    Net,
    adam,
    averaged_layers,
    follow,
    loss,
    outputs,
    shard,
    sharded_net,
    train,
    whole,
)
from ranks import on_shared_ranks
from reference import assert_close, assert_same
from spies import no_warnings


@pytest.mark.parametrize(
    "change",
    [
        lambda model: delattr(model[0], "weight"),
        lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
        lambda model: setattr(model[0], "weight", None),
        lambda model: model.double(),
    ],
    ids=["deleted", "pruned", "none", "cast"],
)
def test_every_tensor_gets_its_live_value_back_though_the_model_changed_inside_the_swap(change):
    model, ema, _ = averaged_layers()
    parameters = dict(model.named_parameters())
    live = whole(parameters)
    with ema.apply_to_model():
        change(model)
    assert_close(parameters, live, tolerance=0)


def test_a_tensor_that_is_resized_inside_a_swap_keeps_its_backup_and_the_others_are_restored():
    model, ema, _ = averaged_layers()
    live = whole(model)
    with pytest.raises(EMAError, match=r"0\.bias had .* backup is kept"), ema.apply_to_model():
        model[0].bias.data = torch.ones(7)
    assert_same(whole(model), live | {"0.bias": torch.ones(7)})
    with pytest.raises(EMAError, match="averaged weights are applied"):
        ema.update()
    model[0].bias.data = torch.ones(4)
    ema.restore()
    assert_same(model, live)


CASTS = {
    "half": lambda model: model.half(),
    "there and back": lambda model: model.bfloat16().float(),
    "twice": lambda model: model.half().bfloat16(),
    "wider": lambda model: model.double(),
}


@pytest.mark.parametrize("cast", CASTS)
@on_shared_ranks(0, 2)
def test_a_cast_inside_a_swap_ends_with_it_and_training_goes_on_with_the_same_bits(cast):
    def run(casts):
        model = sharded_net()
        model.blocks[1].requires_grad_(False)
        optimizer, ema = adam(model), EMA(model, 0.5)
        ema.attach(optimizer)
        train(model, optimizer, range(2))
        (loss(model, 9) * 1e6).backward()  # these gradients would overflow float16
        model.norm.running_var.fill_(3e6)
        live = whole(model)
        with ema.apply_to_model():
            if casts:
                CASTS[cast](model)
            ema.weights()
        assert_same(model, live)
        train(model, optimizer, range(2, 4))
        return whole(model), whole(ema.weights())

    for found, expected in zip(run(casts=True), run(casts=False), strict=True):
        assert_same(found, expected)


def test_a_cast_inside_a_swap_spares_a_teacher_in_the_model_and_leaves_usable_gradients():
    both = nn.ModuleDict({"student": Net(), "teacher": Net(1)})
    ema = EMA(both, 0.5, target=both.teacher, target_names={"student.": ""})
    follow(both, range(2), ema)
    outputs(both.student), both.student(torch.arange(5)).sum().backward()
    live, average = whole(both), whole(ema.weights())
    with ema.apply_to_model():
        both.half()
        ema.weights()
    assert_same(both, live)
    assert_same(ema.weights(), average)
    assert both.student.gate.weight.grad.dtype == torch.float32


def test_a_frozen_parameter_that_is_written_after_a_cast_keeps_that_write():
    model, _, _ = averaged_layers()
    model[0].requires_grad_(False)
    with EMA(model).apply_to_model():
        model.half()[0].bias.data.fill_(2)
    assert_same({"bias": model[0].bias}, {"bias": torch.full((4,), 2.0)})


def test_a_layer_that_is_replaced_by_its_copy_inside_a_swap_gets_the_live_values():
    model, ema, _ = averaged_layers()
    live = whole(model)
    with ema.apply_to_model():
        model[1] = copy.deepcopy(model[1]).half()
    assert_same(model, live)


def test_a_cast_between_forward_and_backward_changes_no_gradient_and_no_address():
    def gradients(casts):
        model, ema, _ = averaged_layers()
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        result = model(torch.ones(4)).square().sum()
        with ema.apply_to_model():
            model.to(torch.bfloat16 if casts else torch.float32)
        result.backward()
        assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_same(gradients(casts=True), gradients(casts=False))


def test_a_cache_that_is_regrown_in_another_dtype_is_left_to_its_module():
    model, ema, _ = averaged_layers()
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    with ema.apply_to_model():
        model.cache = torch.ones(5, dtype=torch.bfloat16)
    assert model.cache.dtype == torch.bfloat16


def as_int8(layer):
    quantized = copy.deepcopy(layer)
    quantized.weight = nn.Parameter(torch.full((4, 4), 127, dtype=torch.int8), requires_grad=False)
    return quantized


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda layer: nn.utils.parametrizations.weight_norm(copy.deepcopy(layer)),
        as_int8,
        lambda layer: nn.Linear(4, 9),
    ],
    ids=["weight_norm", "quantized", "resized"],
)
def test_a_layer_that_is_rebuilt_from_the_average_keeps_the_swap_open(rebuild):
    model, ema, _ = averaged_layers()
    live = whole(model)
    with pytest.raises(EMAError, match=r"1\.weight\b.* backup is kept"), ema.apply_to_model():
        model[1] = rebuild(model[1])
    model[1] = nn.Linear(4, 4)
    ema.restore()
    assert_same(model, live)


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("unmerges", [False, True])
def test_a_merge_inside_a_swap_leaves_every_bit_of_the_frozen_base(casts, unmerges):
    from peft import LoraConfig, get_peft_model

    base = nn.Sequential(nn.Linear(16, 16)).to(torch.float32 if casts else torch.bfloat16)
    model = get_peft_model(base, LoraConfig(target_modules=["0"]))
    follow(model, range(3), ema := EMA(model, 0.5))
    live = whole(model)
    with ema.apply_to_model():
        (twin := copy.deepcopy(model)).merge_adapter()
        assert twin.base_model.model[0].merged and not base[0].merged
        (model.bfloat16() if casts else model).merge_adapter()
        if unmerges:
            model.unmerge_adapter()
    assert_same(model, live)
    assert not base[0].merged and "merge_adapter" not in vars(model.base_model)


@pytest.mark.parametrize("one_is_merged_first", [False, True])
def test_a_merge_inside_a_swap_is_undone_in_layers_that_are_not_averaged(one_is_merged_first):
    from peft import LoraConfig, get_peft_model

    base = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model = get_peft_model(base, LoraConfig(target_modules=["0", "1"]))
    follow(model, range(3), ema := EMA(model, 0.5, exclude="*.1.*"))
    expected = model(torch.ones(4))
    with ema.apply_to_model():
        if one_is_merged_first:
            base[0].merge()
        model.merge_adapter()
    assert not base[0].merged and not base[1].merged
    torch.testing.assert_close(model(torch.ones(4)), expected)


def cast_through_data(model):
    for tensor in (*model.parameters(), model.level):
        tensor.data = tensor.data.bfloat16()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__setitem__(2, nn.Identity()),
        lambda model: model.insert(0, nn.LayerNorm(4)),
        lambda model: setattr(model[1], "weight", model[0].weight),
        lambda model: model.to(torch.float8_e4m3fn),
        cast_through_data,
    ],
    ids=["identity", "inserted", "tied", "float8", "through .data"],
)
def test_each_original_tensor_has_its_own_live_value_after_a_change_inside_the_swap(change):
    model, _, _ = averaged_layers()
    model.register_buffer("level", torch.rand(2))
    model[0].bias.requires_grad_(False)
    follow(model, range(3, 5), ema := EMA(model, 0.5))
    tensors = model.state_dict(keep_vars=True)
    live = whole(tensors)
    with ema.apply_to_model():
        change(model)
    assert_same(tensors, live)


def test_layers_that_are_renumbered_inside_a_swap_get_their_own_live_values():
    model, ema, _ = averaged_layers()
    expected = whole(nn.Sequential(model[1], model[2]))
    with ema.apply_to_model():
        del model[0]
    assert_same(model, expected)


@on_shared_ranks(2)
def test_a_model_that_is_sharded_inside_a_swap_gets_its_live_values():
    follow(model := Net(), range(2), ema := EMA(model, 0.5))
    live = whole(model)
    with ema.apply_to_model():
        outputs(shard(model))
    assert_same(model, live)


@pytest.mark.parametrize("also_trained", [None, "modules_to_save", "base"])
def test_an_adapter_that_is_merged_and_unloaded_inside_a_swap_stays_merged(also_trained):
    from peft import LoraConfig, get_peft_model

    saved = ["2"] if also_trained == "modules_to_save" else None
    base = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    adapted = get_peft_model(base, LoraConfig(target_modules=["0"], modules_to_save=saved))
    base[0].base_layer.requires_grad_(also_trained == "base")
    both = nn.ModuleDict({"adapted": adapted, "other": nn.Linear(2, 2)})
    follow(both, range(3), ema := EMA(both, 0.5))
    other, inputs = whole(both.other), torch.ones(4)
    warns = pytest.warns(EMAWarning, match="live values are gone")
    with warns if also_trained else no_warnings(), ema.apply_to_model():
        expected = adapted(inputs)
        merged = adapted.merge_and_unload()
    torch.testing.assert_close(merged(inputs), expected)
    assert_same(both.other, other)


def test_a_failed_write_does_not_stop_the_others_and_can_be_made_again(monkeypatch):
    model, ema, averages = averaged_layers()
    live, overwrite = whole(model), overwriting.overwrite

    def fail_once(*args, **kwargs):
        monkeypatch.setattr(overwriting, "overwrite", overwrite)
        raise torch.OutOfMemoryError

    with pytest.raises(EMAError, match=r"call restore\(\)"), ema.apply_to_model():
        monkeypatch.setattr(overwriting, "overwrite", fail_once)
    assert_same(model, live | {"0.weight": averages["0.weight"]})
    ema.restore()
    assert_same(model, live)
