"""Tensors that share memory: as a tie in the model, and as a fault in a target."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint
from fsdp_ema._core.torch import aliasing
from models import Net, follow, sharded_net
from ranks import on_shared_ranks
from reference import assert_same

X = torch.linspace(-1, 1, 8).view(2, 4)


def test_parameters_over_one_memory_are_one_tie(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    separate = checkpoint.save({"model": model}, tmp_path, step=0)
    model[1].weight.data = model[0].weight.data
    model[0].weight.requires_grad_(False)
    follow(model, range(2), ema := EMA(model, 0.5))
    exported = load_file(ema.export(tmp_path / "a.safetensors"))
    assert_same(exported, dict.fromkeys(exported, ema.weights()["1.weight"]))
    with pytest.raises(EMAError, match="one tensor in the model"):
        checkpoint.load({"model": model}, separate)


def test_which_views_overlap():
    matrix, register = torch.zeros(4, 4), aliasing.MemoryIndex()
    for label, view in {"column": matrix[:, 0], "corner": matrix[3, 2:], "other": X}.items():
        register.add(view, label)
    assert register.overlapping(matrix[3, 1]) == []
    assert register.overlapping(matrix[0].view(torch.int8)) == ["column"]
    assert register.overlapping(matrix.detach().T) == ["column", "corner"]
    assert register.overlapping(matrix.clone()) == []


@on_shared_ranks(0, 2)
def test_a_target_over_the_models_own_memory_is_refused():
    student, teacher = sharded_net(), sharded_net(1)
    teacher.load_state_dict(student.state_dict(), assign=True)
    with pytest.raises(EMAError, match="shares its memory"):
        EMA(student, target=teacher)


def test_a_target_that_comes_to_share_memory_is_refused_at_the_next_update():
    student, teacher = Net(), Net(1)
    teacher.gate = student.gate.requires_grad_(False)
    follow(student, range(2), ema := EMA(student, 0.5, target=teacher))
    student.gate.requires_grad_(True)
    with pytest.raises(EMAError, match=r"gate\.weight shares its memory"):
        ema.update()
    student.gate.requires_grad_(False)
    teacher.blocks[0].up.bias.data = student.blocks[1].up.bias.data
    with pytest.raises(EMAError, match=r"with the model's blocks\.1\.up\.bias"):
        ema.update()
    assert ema.step == 2
