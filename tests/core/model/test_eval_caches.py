"""Modules that cache or merge their weights in eval mode, in a swap and as a target."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import LevitConfig, LevitModel

from fsdp_ema import EMA, EMAError
from models import follow, whole
from reference import assert_close, assert_same


class Merging(nn.Module):
    """As loralib does, it adds its adapter into the frozen weight in eval mode."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(1, 2, 3), requires_grad=False)
        self.adapter = nn.Parameter(torch.zeros(3))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
        return super().train(mode)

    def forward(self):
        return self.weight + self.adapter * self.training


def levit():
    torch.manual_seed(0)
    sizes = {"hidden_sizes": [16] * 3, "num_attention_heads": [1] * 3, "key_dim": [4] * 3}
    return LevitModel(LevitConfig(image_size=64, depths=[1] * 3, **sizes))


def in_eval_mode(model):
    """The first attention layer's biases, or the module's output."""
    if isinstance(model, Merging):
        return model.eval()().detach().clone()
    layer = next(each for each in model.eval().modules() if hasattr(each, "attention_biases"))
    return layer.get_attention_biases(torch.device("cpu")).detach().clone()


@pytest.mark.parametrize("make", [levit, Merging])
def test_a_swap_and_a_teacher_derive_again_and_keep_their_mode(make):
    model, teacher, plain = make(), make(), make()
    ema = EMA(model, 0.5, target=teacher)
    for step in range(3):
        in_eval_mode(teacher)
        follow(model, [step], ema)
    plain.load_state_dict(model.state_dict() | ema.weights())
    expected, live = in_eval_mode(plain), in_eval_mode(model)
    with ema.apply_to_model():
        assert not any(each.training for each in (*model.modules(), *teacher.modules()))
        torch.testing.assert_close([in_eval_mode(model), in_eval_mode(teacher)], [expected] * 2)
    assert torch.equal(in_eval_mode(model), live)


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_a_module_that_merges_has_the_bits_that_it_would_have_with_no_swap(before, inside):
    follow(model := Merging(), range(2), ema := EMA(model, 0.5))
    plain = copy.deepcopy(model.train(before)).train(inside)
    with ema.apply_to_model():
        model.train(inside)
    assert model.training == inside
    assert_same(model, plain)


def test_a_merged_peft_adapter_is_refused_before_a_swap_and_unmerged_at_its_end():
    model = get_peft_model(nn.Sequential(nn.Linear(4, 4)), LoraConfig(target_modules=["0"], r=2))
    follow(model, range(2), ema := EMA(model, 0.5))
    before = whole(model)
    with ema.apply_to_model():
        model.merge_adapter()
    assert_close(model, before, 1e-5)
    model.merge_adapter()
    with pytest.raises(EMAError, match=r"unmerge_adapter\(\) first"):
        ema.apply_shadow()
