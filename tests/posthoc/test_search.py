"""`PostHocEMA.search`, float16 snapshots, and several lengths from one pass of the command."""

import math
import random

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fsdp_ema import EMA, EMAError, cli, schedules
from fsdp_ema._storage import filesystem
from fsdp_ema.posthoc import PostHocEMA
from models import adam, shard, sharded_net, train, whole
from ranks import on_shared_ranks, rank
from reference import assert_close, assert_same, read_export

pytestmark = pytest.mark.filterwarnings("ignore:The fit for")


def walk(folder, steps=256, widths=(), **options):
    """A random walk from values of size 1, with 32 snapshots and some directly tracked averages."""
    torch.manual_seed(0)
    model = nn.Linear(64, 64, bias=False)
    nn.init.normal_(model.weight)
    posthoc = PostHocEMA(shard(model), folder, snapshot_every=steps // 32, **options)
    direct = {width: EMA(model, schedules.Power(width)) for width in widths}
    for _ in range(steps):
        with torch.no_grad():
            shard_of = getattr(model.weight, "to_local", lambda: model.weight)()
            shard_of += 0.01 * torch.randn_like(shard_of)
        for each in (posthoc, *direct.values()):
            each.update()
    return model, posthoc, {width: whole(ema.weights())["weight"] for width, ema in direct.items()}


@on_shared_ranks(2)
def test_the_search_closes_in_on_the_width_whose_loss_is_lowest_over_all_ranks(tmp_path):
    model, posthoc, direct = walk(tmp_path, widths=[0.085])

    def loss():  # only rank 1 knows anything
        distance = (whole(model)["weight"] - direct[0.085]).norm().item()
        return distance * rank()

    found = posthoc.search(loss)
    assert found.sigma_rel == 0.0833 == min(found.losses, key=found.losses.get)
    assert list(found.losses) == sorted(found.losses) and {0.05, 0.075, 0.1} < found.losses.keys()
    assert_same(found.ema.weights(), posthoc.synthesize(0.0833).weights())
    with found.ema.apply_to_model():
        assert (whole(model)["weight"] - direct[0.085]).norm() / 2 == pytest.approx(
            found.losses[0.0833]
        )


@on_shared_ranks(2)
def test_training_goes_on_unchanged_after_a_search(tmp_path):
    def trained(searches):
        model, draws = sharded_net(), []
        optimizer, posthoc = (
            adam(model),
            PostHocEMA(model, tmp_path / str(searches), snapshot_every=2),
        )

        def loss():
            draws.append((torch.rand(()).item(), random.random()))
            value = model(torch.arange(5)).sum()  # in train mode, so BatchNorm's statistics move
            model.eval()
            return value

        train(model, optimizer, range(4), posthoc.update)
        if searches:
            posthoc.search(loss, [0.05, 0.1])
            assert draws[0] == draws[1] and model.training
        train(model, optimizer, range(4, 6), posthoc.update)
        return whole(model) | {"draw": torch.rand(1)}, posthoc.emas[0.1].weights()

    for with_search, without in zip(trained(True), trained(False), strict=True):
        assert_same(with_search, without)


def bytes_read(monkeypatch, work):
    sizes, read_into = [], filesystem.read_into
    with monkeypatch.context() as patch:
        patch.setattr(
            filesystem, "read_into", lambda *args: (sizes.append(len(args[0])), read_into(*args))
        )
        work()
    return sum(sizes)


def test_the_snapshots_are_read_once_for_several_widths(tmp_path, monkeypatch):
    _, posthoc, _ = walk(tmp_path / "run", steps=32)
    widths = [0.05, 0.06, 0.075, 0.1]
    once = bytes_read(monkeypatch, lambda: posthoc.synthesize(0.06))
    for at_once, passes in ((4, 1), (3, 2)):
        read = bytes_read(
            monkeypatch, lambda n=at_once: posthoc.search(random.random, widths, at_once=n)
        )
        assert read == passes * once

    def command(widths, out):
        flags = "--sigma-rel", widths, "--out", str(tmp_path / out)
        assert cli.main(["posthoc", str(tmp_path / "run"), *flags]) == 0

    once = bytes_read(monkeypatch, lambda: command("0.06", "one.pt"))
    for out in ("{sigma_rel}.safetensors", "{sigma_rel}.pt", "folder-{sigma_rel}"):
        assert bytes_read(monkeypatch, lambda out=out: command("0.05,0.06,.075,0.1", out)) == once
        for width in widths:
            assert_same(
                read_export(tmp_path / out.format(sigma_rel=width)),
                posthoc.synthesize(width).weights(),
            )


def test_what_a_search_and_the_command_refuse(tmp_path, capsys):
    _, posthoc, _ = walk(tmp_path, steps=32)
    for options, words in [
        ({"sigma_rels": [0.5]}, "at most"),
        ({"sigma_rels": 0.1}, "some numbers"),
        ({"at_once": 0}, "at_once"),
    ]:
        with pytest.raises(ValueError, match=words):
            posthoc.search(random.random, **options)
    with pytest.raises(EMAError, match="not finite for any width"):
        posthoc.search(lambda: math.nan, [0.1])
    with pytest.raises(EMAError, match=r"a number from loss\(\)"):
        posthoc.search(lambda: None, [0.1])
    losses = iter([math.nan, 2.0])
    assert posthoc.search(lambda: next(losses), [0.05, 0.1]).sigma_rel == 0.1
    assert cli.main(["posthoc", str(tmp_path), "--sigma-rel=.05,.1", f"--out={tmp_path}/a.pt"]) == 1
    assert "{sigma_rel}" in capsys.readouterr().err


def test_float16_snapshots_take_half_the_room_and_add_the_error_that_the_manual_gives(tmp_path):
    errors, sizes = {}, {}
    for dtype in (torch.float32, torch.float16):
        folder, out = tmp_path / str(dtype), tmp_path / "out.safetensors"
        _, posthoc, direct = walk(folder, 1024, [0.05, 0.075], snapshot_dtype=dtype)
        assert cli.main(["posthoc", str(folder), "--sigma-rel=.075", f"--out={out}"]) == 0
        made = load_file(out)
        assert_close(made, posthoc.synthesize(0.075).weights(), 2e-3)
        errors[dtype] = (made["weight"] - direct[0.075]).norm() / direct[0.075].norm()
        sizes[dtype] = sum(file.stat().st_size for file in folder.rglob("*.distcp"))
    assert errors[torch.float32] < 1e-5 and errors[torch.float16] < 2**-11
    assert sizes[torch.float16] < 0.65 * sizes[torch.float32]


@on_shared_ranks(2)
def test_a_value_that_float16_cannot_hold_is_refused_on_every_rank(tmp_path):
    model = shard(nn.Linear(2, 2))
    posthoc = PostHocEMA(model, tmp_path / "run", snapshot_every=1, snapshot_dtype=torch.float16)
    model.weight.to_local().data.fill_(70_000 * rank())
    with pytest.raises(EMAError, match=r"weight has values over 65,504.*float32"):
        posthoc.update()
    assert not (tmp_path / "run").exists()
    with pytest.raises(ValueError, match="snapshot_dtype must be"):
        PostHocEMA(model, tmp_path, snapshot_every=1, snapshot_dtype=torch.bfloat16)
