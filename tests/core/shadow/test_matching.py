"""Each average stays with its tensor when the model changes in the middle of a run."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from fsdp_ema import EMA, EMAError
from models import averaged_layers, follow, whole
from reference import assert_close, assert_same

X = torch.linspace(-1, 1, 8).view(2, 4)


def test_the_average_follows_pruning_and_is_as_sparse_as_the_model_once_that_is_permanent():
    model, ema, before = averaged_layers()
    prune.l1_unstructured(model[0], "weight", 0.25)
    assert torch.equal(ema.weights()["0.weight_orig"], before["0.weight"])
    ema.update()
    prune.l1_unstructured(model[0], "weight", 0.25)
    ema.update()
    live, mask = model[0].weight_orig.detach().clone(), model[0].weight_mask
    prune.remove(model[0], "weight")
    assert_close(
        {"w": ema.weights()["0.weight"]}, {"w": (before["0.weight"] + 3 * live) / 4 * mask}
    )
    assert (mask == 0).sum() == 7


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


def test_the_average_follows_a_parametrization_and_its_removal():
    model, ema, before = averaged_layers()
    parametrize.register_parametrization(model[1], "weight", Symmetric())
    with ema.apply_to_model():
        assert torch.equal(model[1].weight, before["1.weight"] + before["1.weight"].T)
    parametrize.remove_parametrizations(model[1], "weight", leave_parametrized=False)
    assert_same(ema.weights(), before)


def test_renumbered_layers_keep_their_own_averages():
    model, ema, before = averaged_layers()
    del model[0]
    model.append(new := nn.Linear(4, 4))
    ema.update(decay=1)
    assert torch.equal(ema.weights()["0.weight"], before["1.weight"])
    assert torch.equal(ema.weights()["1.weight"], before["2.weight"])
    assert torch.equal(ema.weights()["2.weight"], new.weight)


def resize(model):
    model[2].weight.data = model[2].weight.data[:1]  # the same address


@pytest.mark.parametrize(
    "change",
    [
        resize,
        lambda model: delattr(model[2], "weight"),
        lambda model: parametrizations.weight_norm(model[2]),
        lambda model: parametrizations.orthogonal(model[2]),
    ],
    ids=["resized", "deleted", "weight_norm", "orthogonal"],
)
def test_a_change_with_no_plain_meaning_leaves_it_readable_and_names_the_way_on(change, tmp_path):
    model, ema, before = averaged_layers()
    change(model)
    for call in (ema.update, ema.apply_shadow, lambda: ema.export(tmp_path / "a.pt")):
        with pytest.raises(EMAError, match=r"2\.weight has .*reset_changed\(\)"):
            call()
    assert_same(ema.weights(), before)
    with pytest.warns(UserWarning, match="will not load"):
        assert_same(ema.state_dict()["shadow"], before)
    assert ema.reset_changed() == ["2.weight"]
    del before["2.weight"]
    assert_same(ema.weights(), whole(dict(model.named_parameters())) | before)
    ema.update()
    assert ema.step == 4


def test_a_tracked_buffer_that_changes_its_shape_starts_again():
    model = nn.Linear(2, 2)
    model.register_buffer("queue", torch.zeros(4))
    follow(model, [0], ema := EMA(model, 0.5, buffers="*"))
    model.queue.resize_(1).fill_(3)
    with pytest.warns(UserWarning, match="queue has changed its shape"):
        ema.update()
    assert ema.weights()["queue"].tolist() == [3]


def test_a_parameter_in_a_slot_that_was_none_joins():
    follow(model := nn.Linear(2, 2, bias=False), [0], ema := EMA(model, 0.5))
    model.bias = nn.Parameter(torch.ones(2))
    ema.update()
    assert ema.weights()["bias"].tolist() == [1, 1]
