"""The end of a swap, when the model has changed inside it or a write fails."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from fsdp_ema import EMAError
from fsdp_ema._core.torch import overwriting
from models import averaged_layers, whole
from reference import assert_close, assert_same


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


def test_a_tensor_that_is_resized_inside_a_swap_is_named_and_the_others_are_restored():
    model, ema, _ = averaged_layers()
    live = whole(model)
    with pytest.raises(EMAError, match=r"0\.bias got another shape"), ema.apply_to_model():
        model[0].bias = nn.Parameter(torch.ones(7))
    assert_same(whole(model), live | {"0.bias": torch.ones(7)})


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
