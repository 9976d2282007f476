"""Models that change in the middle of a run, share memory, or are part of a larger sharded one."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, parametrize, prune

from fsdp_ema import EMA, EMAError, checkpoint
from fsdp_ema._core.torch import aliasing, overwriting
from models import Net, adam, drift, follow, mesh, sharded_net, train, whole
from ranks import on_shared_ranks
from reference import Reference, assert_close, assert_same

X = torch.linspace(-1, 1, 8).view(2, 4)


def averaged_layers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    follow(model, range(3), ema := EMA(model, 0.5))
    return model, ema, whole(ema.weights())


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
    matrix, register = torch.zeros(4, 4), aliasing.Register()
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


class SelfSupervised(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.student = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
        self.teacher = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
        self.predictor = nn.Linear(3, 3)

    def forward(self, x):
        return self.predictor(self.student(x)) - self.teacher(x)


@on_shared_ranks(2)
def test_a_student_and_a_teacher_whose_parameters_the_root_above_them_owns(tmp_path):
    model, plain = SelfSupervised(), SelfSupervised()
    for module in (model.student[0], model):
        fully_shard(module, mesh=mesh())

    def evaluated():  # which leaves the root unsharded
        with torch.no_grad():
            return model(X)

    evaluated()
    ema, reference = EMA(model.student, 0.5, target=model.teacher), Reference(plain.student, 0.5)
    for step in range(3):
        drift(model.student, step), drift(plain.student, step)
        evaluated()
        ema.update(), reference.update()
    plain.teacher.load_state_dict(reference.state())
    live_output = evaluated()
    torch.testing.assert_close(live_output, plain(X))
    with ema.apply_to_model():
        plain.student.load_state_dict(reference.state())
        torch.testing.assert_close(evaluated(), plain(X))
    assert torch.equal(evaluated(), live_output)
    assert_close(load_file(ema.export(tmp_path / "a.safetensors")), reference.average)
    evaluated()
    path = checkpoint.save({"student": model.student, "ema": ema}, tmp_path, step=3)
    drift(model.student, 9), ema.update(), evaluated()
    checkpoint.load({"student": model.student, "ema": ema}, path)
    assert torch.equal(evaluated(), live_output)


@on_shared_ranks(2)
def test_a_write_drops_the_event_that_the_next_all_gather_would_wait_for_instead():
    model = sharded_net()
    ema = EMA(model, 0.5)
    train(model, adam(model), [0], ema.update)
    context = model._get_fsdp_state()._state_ctx
    state = checkpoint.ModelState(model)
    for write in (ema.apply_shadow, ema.restore, lambda: state.load_state_dict(state.state_dict())):
        model.set_post_optim_event(torch.cpu.Event())
        write()
        assert context.post_optim_event is None
