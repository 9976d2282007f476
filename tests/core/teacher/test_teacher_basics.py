"""`target=`: what may be a teacher, and that it equals the average after each update."""

import pytest
import torch
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint, schedules
from models import Net, adam, follow, outputs, plain_outputs, shard, sharded_net, train, whole
from ranks import on_shared_ranks
from reference import Reference, assert_close, assert_same, pick
from spies import Operations, no_warnings


@pytest.mark.parametrize("options", [{}, {"start_step": 2, "update_every": 2}], ids=str)
@on_shared_ranks(0, 3)
def test_a_teacher_equals_the_average_after_every_update(options):
    model, teacher = sharded_net(), sharded_net(1)
    optimizer = adam(model)
    ema = EMA(model, schedules.Cosine(0.5, 1, 10), target=teacher, **options)
    assert teacher.training and not any(p.requires_grad for p in teacher.parameters())
    for step in range(6):
        if step <= 2 or step % options.get("update_every", 1) == 0:  # its statistics move then
            expected = plain_outputs(whole(model) | whole(ema.weights()))
        assert torch.equal(outputs(teacher), expected)
        train(model, optimizer, [step])
        with Operations() as operations:
            ema.update()
        operations.assert_local()


@on_shared_ranks(2)
def test_a_gather_that_the_teacher_began_before_an_update_does_not_bring_back_old_weights():
    model, teacher = sharded_net(), sharded_net(1)
    ema, reference = EMA(model, 0.5, target=teacher), Reference(model, 0.5)
    teacher.unshard(async_op=True)
    follow(model, [0], ema, reference)
    torch.testing.assert_close(outputs(teacher), plain_outputs(reference.state()))


@on_shared_ranks(2)
def test_a_target_may_be_narrower_lack_parts_and_own_its_buffers(tmp_path):
    def start(seed):
        model, teacher = sharded_net(seed), Net(seed + 1, blocks=2).bfloat16()
        return model, teacher, EMA(model, 0.999, target=shard(teacher), target_buffers="own")

    model, teacher, ema = start(0)
    reference = Reference(model, 0.999, statistics=False)
    train(model, adam(model), range(3), ema.update, reference.update)
    assert_close(ema.weights(), reference.average)
    parameters = dict(teacher.named_parameters())
    narrow = {name: value.bfloat16() for name, value in whole(ema.weights()).items()}
    assert_same(parameters, pick(narrow, parameters))
    assert teacher.norm.num_batches_tracked == 0

    other, loaded, ema_loaded = start(5)
    path = checkpoint.save({"model": model, "ema": ema}, tmp_path, step=3)
    checkpoint.load({"ema": ema_loaded, "model": other}, path)
    assert_same(loaded, teacher)


@pytest.mark.parametrize("how", ["whole", "part", "assign"])
@on_shared_ranks(0, 2)
def test_weights_loaded_before_the_first_step_reach_the_target_at_once(how):
    model, teacher, pretrained = sharded_net(), sharded_net(1), sharded_net(2)
    train(pretrained, adam(pretrained), [0])  # so that its buffers differ too
    model.gate.requires_grad_(False)
    ema = EMA(model, 0.5, target=teacher)
    outputs(teacher)  # leaves its root unsharded
    if how == "part":
        model.blocks[1].load_state_dict(pretrained.blocks[1].state_dict())
    else:
        model.load_state_dict(pretrained.state_dict(), assign=how == "assign")
        model.head.weight = model.embed.weight  # assigning unties them
    assert_same(teacher, model)
    assert torch.equal(outputs(teacher), plain_outputs(whole(model)))

    follow(model, [0], ema)
    before = whole(teacher)
    model.load_state_dict(pretrained.state_dict())  # now the target is the average's alone
    assert_same(teacher, before)


def test_a_reset_reaches_the_target():
    model, teacher = Net(), Net(1)
    ema = EMA(model, 0.9, target=teacher)
    follow(model, range(2), ema)
    ema.reset()
    assert_same(teacher, model)


@on_shared_ranks(2)
def test_a_target_that_does_not_fit_is_refused_and_left_as_it_was():
    model, wider = sharded_net(), Net()
    wider.gate = nn.Linear(8, 2)
    for target, words in [
        (Net(1), "Shard the target"),
        (shard(Net(1, blocks=4)), r"blocks\.3.*model lacks"),
        (shard(wider), r"gate\.weight with shape"),
        (model, "shares"),
    ]:
        before = whole(target)
        with pytest.raises(EMAError, match=words):
            EMA(model, target=target)
        assert_same(target, before)
        assert all(parameter.requires_grad for parameter in target.parameters())


@pytest.mark.parametrize("stored", [False, True])
def test_an_old_policy_stands_still_until_its_first_update(stored):
    model, old = (nn.ParameterList([torch.zeros(1)]) for _ in range(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    ema = EMA(model, 0.5, target=old, store_in_target=stored)
    for after_update in (2.5, 7.5):
        start, model[0].grad = old[0].item(), -torch.ones(1)
        for _ in range(5):
            optimizer.step()
            model.load_state_dict(model.state_dict())
            assert old[0].item() == start
        ema.update()
        assert old[0].item() == after_update
        ema.reset()


@pytest.mark.parametrize(("step", "expected"), [(5001, 4.6), (2, 4.6)])
def test_a_loaded_target_outlasts_a_jump_over_start_step(step, expected):
    model, target = (nn.ParameterList([torch.ones(1), torch.ones(1)]) for _ in range(2))
    ema = EMA(model, 0.9, target=target, start_step=1)
    target.load_state_dict({"0": torch.tensor([5.0])}, strict=False)
    model[1].data.fill_(3)  # this one was given nothing, so it starts as a copy
    with no_warnings():
        ema.update(step=step)
    assert [each.item() for each in target] == pytest.approx([expected, 3])
    plain = EMA(model, 0.9, start_step=1)  # as on a rank that has nothing loaded
    plain.update(step=step)
    assert ema.metrics() == plain.metrics()


def test_load_weights_leaves_the_buffers_that_were_loaded_into_a_target():
    (teacher := Net(1)).norm.running_mean.fill_(20)
    before, ema = whole(teacher), EMA(Net(), target=teacher, start_from="target")
    ema.load_weights(ema.weights(), step=7)
    assert_same(teacher, before)


def test_a_layer_that_is_added_to_a_target_is_frozen_too():
    model, teacher = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    ema = EMA(model, target=teacher)
    model.append(nn.Linear(2, 2)), teacher.append(nn.Linear(2, 2))
    ema.update()
    assert_same(teacher, model)
    assert not teacher[1].weight.requires_grad


def test_start_from_target_needs_a_target_and_comes_from_a_config_too():
    with pytest.raises(ValueError, match="Pass target= too"):
        EMA(Net(), start_from="target")
    ema = EMA.from_config(Net(), {"start_from": "Target"}, target=(teacher := Net(1)))
    assert_same(teacher, Net(1))
    assert_same(ema.weights(), pick(whole(teacher), ema.weights()))
