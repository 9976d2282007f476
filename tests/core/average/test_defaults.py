"""With no options, the average is a good model, and what is exported is what was evaluated."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.swa_utils import update_bn

from fsdp_ema import EMA, checkpoint, cli, schedules
from fsdp_ema.posthoc import PostHocEMA
from models import Net, adam, follow, shard, train, whole
from ranks import on_shared_ranks
from reference import assert_close, assert_same
from spies import no_warnings

STATISTICS = {"norm.running_mean", "norm.running_var"}


def test_a_batch_norm_net_is_within_a_point_of_the_best_recipe_by_hand():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    torch.manual_seed(0)
    order = torch.randperm(len(images))
    images, labels = images[order].float() / 16, labels[order]
    hidden = [(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()) for _ in range(3)]
    model = nn.Sequential(*sum(hidden, ()), nn.Linear(64, 10))
    optimizer, ema = torch.optim.SGD(model.parameters(), lr=0.1), EMA(model)
    ema.attach(optimizer)
    by_hand = {decay: copy.deepcopy(model).requires_grad_(False) for decay in (0.9, 0.99, 0.995)}
    for _ in range(1500):
        picked = torch.randint(1200, (8,))
        nn.functional.cross_entropy(model(images[picked]), labels[picked]).backward()
        optimizer.step(), optimizer.zero_grad()
        for decay, other in by_hand.items():
            live = [each.detach() for each in model.parameters()]
            torch._foreach_lerp_(list(other.parameters()), live, 1 - decay)

    def accuracy(net):
        return (net.eval()(images[1200:]).argmax(1) == labels[1200:]).float().mean().item()

    for other in by_hand.values():
        update_bn([images[:1200]], other)
    with no_warnings(), ema.apply_to_model():
        assert accuracy(model) >= max(map(accuracy, by_hand.values())) - 0.01


def test_the_default_decay_forgets_the_start_unless_weights_were_given():
    model = Net()
    assert EMA(model).decay == EMA.from_config(model, True).decay == schedules.Rational(0.9999)
    assert EMA(model, target=Net()).decay == schedules.Constant(0.9999)
    ema = EMA(model)
    ema.load_weights(Net(1).state_dict(), step=5)
    assert ema.decay == schedules.Rational(0.9999)
    ema.load_weights(Net(1).state_dict())
    with no_warnings():
        (resumed := EMA(model)).load_state_dict(ema.state_dict())
    assert ema.decay == resumed.decay == schedules.Constant(0.9999)
    ema.reset()
    assert ema.decay == schedules.Rational(0.9999)


def test_an_assigned_decay_takes_effect_and_other_settings_cannot_be_assigned():
    follow(model := Net(), [0], ema := EMA(model))
    ema.decay = 0.5
    follow(model, [1], ema)
    assert ema.last_decay == ema.decay(7) == 0.5
    with pytest.raises(ValueError, match="between 0 and 1"):
        ema.decay = 2
    with pytest.raises(AttributeError, match="update_every"):
        ema.update_every = 2


def test_the_statistics_go_with_their_layer():
    def tracked(model, **options):
        return {name for name in EMA(model, **options).weights() if "running" in name}

    assert tracked(Net()) == tracked(Net(), include="norm.weight") == STATISTICS
    for options in ({"buffers": []}, {"exclude": "norm.*"}, {"include": "gate.*"}):
        assert not tracked(Net(), **options)
    assert not tracked(Net(), target=Net())
    bare = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False)) for _ in range(2))
    model = nn.Sequential(*bare)
    model[0].requires_grad_(False)
    assert tracked(model) == {"1.1.running_mean", "1.1.running_var"}

    (model := Net()).norm.requires_grad_(False)
    follow(model, [0], ema := EMA(model))
    assert STATISTICS.isdisjoint(ema.weights())
    model.norm.requires_grad_(True)
    follow(model, [1], ema)
    assert ema.weights().keys() > STATISTICS


def test_the_statistics_have_the_same_bits_attached_and_by_hand():
    optimizer = adam(model := Net())
    attached, by_hand = EMA(model, 0.9), EMA(model, 0.9)
    attached.attach(optimizer)
    train(model, optimizer, range(2), by_hand.update)
    assert_same(attached.weights(), by_hand.weights())


def test_the_share_of_the_start_is_reported_resumed_and_warned_of(tmp_path, capsys):
    follow(model := Net(), range(3), ema := EMA(model, 0.5))
    checkpoint.save({"model": model, "ema": ema}, tmp_path, step=3)
    checkpoint.resume({"ema": (ema := EMA(model, 0.5))}, tmp_path)
    assert ema.metrics()["ema/start_share"] == 0.125
    with pytest.warns(UserWarning, match="still 12% the weights") as caught:
        ema.export(tmp_path / "a.pt")
    assert caught[0].filename == __file__
    assert cli.main(["export", str(tmp_path), str(tmp_path / "b.pt")]) == 0
    assert "still 12%" in capsys.readouterr().err
    follow(model, [3], ema)
    with no_warnings():
        ema.export(tmp_path / "a.pt")


def test_a_float32_average_follows_at_a_decay_where_its_moves_are_below_rounding():
    model = nn.ParameterList([torch.linspace(0.5, 2.5, 64), torch.ones(8).bfloat16()])
    model.register_buffer("level", torch.linspace(1, 3, 16))
    ema, start = EMA(model, 0.99999, buffers="*"), whole(model)
    model[0].data.add_(0.002), model[1].data.add_(2**-7), model.level.add_(0.002)
    for _ in range(20_000):
        ema.update()
    kept = 0.99999**20_000
    exact = {k: kept * start[k].double() + (1 - kept) * v.double() for k, v in whole(model).items()}
    assert_close(ema.weights(), exact, 1e-5)  # standing still would be off by 4e-4


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_constant_weights_do_not_drift_at_a_slow_decay_whatever_the_stride_of_the_steps(stride):
    model = nn.ParameterList([torch.linspace(0.5, 1, 64)])
    ema = EMA(model, 0.999999)
    for update in range(1, 4002):  # the last one ends a pair of draws
        ema.update(step=stride * update)
    assert (ema.weights()["0"] - model[0]).abs().max() < 3e-7


@on_shared_ranks(3)
def test_a_slow_decay_has_the_same_bits_sharded_and_resumed_and_0_9999_is_a_plain_lerp():
    plain, model = Net(), shard(Net())
    unbroken, flat, ema = EMA(plain, 0.99999), EMA(plain, 0.9999), EMA(model, 0.99999)
    lerped = whole(plain)
    for step in range(5):
        follow(plain, [step], unbroken, flat), follow(model, [step], ema)
        state, ema = ema.state_dict(), EMA(model, 0.99999)
        ema.load_state_dict(state)
        lerped["gate.weight"].lerp_(plain.gate.weight.detach(), 1 - 0.9999)
    assert_same(ema.weights(), unbroken.weights())
    assert torch.equal(flat.weights()["gate.weight"], lerped["gate.weight"])


@on_shared_ranks(2)
def test_an_export_or_a_stream_inside_the_swap_is_the_model_as_it_stands(tmp_path):
    follow(model := shard(Net()), range(4), ema := EMA(model, 0.5))
    with ema.apply_to_model():
        model.gate.bias.to_local().data.fill_(7)
        assert_same(load_file(ema.export(tmp_path / "a.safetensors")), model)
        assert_same(dict(ema.stream()), model)


@pytest.mark.parametrize("buffers", [None, []])
@pytest.mark.filterwarnings("ignore:The fit")
def test_the_result_of_a_search_is_the_model_that_its_loss_measured(buffers, tmp_path):
    optimizer = adam(model := Net())
    posthoc = PostHocEMA(model, tmp_path, snapshot_every=2, buffers=buffers)
    train(model, optimizer, range(6), posthoc.update)
    measured, live = {}, whole(model)

    def loss():
        update_bn([torch.arange(5)], model)
        model.gate.bias.fill_(len(measured))
        measured[value := abs(len(measured) - 1.1)] = whole(model)
        return value

    found = posthoc.search(loss, [0.05, 0.075, 0.1])
    assert_same(load_file(found.ema.export(tmp_path / "a.safetensors")), measured[min(measured)])
    assert_same(model, live)


@pytest.mark.filterwarnings("ignore:The fit")
def test_float16_snapshots_keep_gains_in_float32(tmp_path):
    model = nn.LayerNorm(4)
    both = [
        PostHocEMA(model, tmp_path / str(dtype), snapshot_every=2, snapshot_dtype=dtype)
        for dtype in (torch.float16, torch.float32)
    ]
    for _ in range(9):
        model.weight.data += 1e-4
        for posthoc in both:
            posthoc.update()
    assert_same(*(posthoc.synthesize(0.02).weights() for posthoc in both))
