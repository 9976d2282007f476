"""Post-hoc averages, against averages that were tracked directly."""

import shutil

import ema_pytorch
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint, cli
from fsdp_ema.posthoc import PostHocEMA
from fsdp_ema.schedules import Power
from models import Net, adam, follow, outputs, plain_outputs, shard, sharded_net, train, whole
from ranks import barrier, on_shared_ranks, rank, run
from reference import Reference, assert_close, assert_same, files
from spies import Operations, no_warnings

GAMMA = {0.05: 16.972198602303447, 0.075: 10.289116448983853, 0.10: 6.937203937601809}
pytestmark = pytest.mark.filterwarnings("ignore:The fit for")


def tracked(model, sigma_rel):
    return Reference(model, lambda n: (1 - 1 / n) ** (GAMMA[sigma_rel] + 1))


def distance(a, b):
    a, b = whole(a), whole(b)
    return sum((a[name].double() - b[name]).square().sum() for name in b).sqrt().item()


def walk(model, steps, *averages):
    """A random walk, which is the same for an unsharded model on every rank."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for parameter in model.parameters():
            parameter.data += 0.01 * torch.randn(parameter.shape, generator=generator)
        for average in averages:
            average.update()


def small():
    torch.manual_seed(0)
    return nn.Linear(20, 5)


@on_shared_ranks(2)
def test_32_snapshots_give_the_average_between_two_others(tmp_path):
    plain, model = small(), shard(small())
    posthoc = PostHocEMA(model, tmp_path, snapshot_every=32)
    wanted, near = tracked(plain, 0.075), tracked(plain, 0.05)
    for step in range(1024):
        walk(plain, [step], wanted, near)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            ours.to_local().data.copy_(theirs.chunk(2)[rank()])
        posthoc.update()
    with no_warnings():
        result = posthoc.synthesize(0.075)
    assert len(list(tmp_path.iterdir())) == 32 and result.step == 1024
    assert distance(result.weights(), wanted.average) < 0.002 * distance(
        wanted.average, near.average
    )
    assert_close(posthoc.synthesize(0.05).weights(), near.average, 1e-5)


def test_ema_pytorch_agrees_on_an_unsharded_model(tmp_path):
    model = small()
    ours = PostHocEMA(model, tmp_path / "ours", snapshot_every=32)
    theirs = ema_pytorch.PostHocEMA(
        model,
        sigma_rels=(0.05, 0.10),
        update_every=1,
        checkpoint_every_num_steps=32,
        checkpoint_folder=str(tmp_path / "theirs"),
        checkpoint_dtype=torch.float32,
    )
    wanted, near = tracked(model, 0.075), tracked(model, 0.05)
    halved = PostHocEMA(model, tmp_path / "half", snapshot_every=32, snapshot_dtype=torch.float16)
    walk(model, range(1024), ours, halved, theirs, wanted, near)
    scale = distance(wanted.average, near.average)
    result = ours.synthesize(0.075).weights()
    peer = theirs.synthesize_ema_model(sigma_rel=0.075).ema_model.state_dict()
    assert distance(result, peer) < 0.005 * scale
    assert distance(result, wanted.average) <= distance(peer, wanted.average)
    assert distance(halved.synthesize(0.075).weights(), wanted.average) < 0.001 * scale


@pytest.mark.parametrize("options", [{}, {"update_every": 2, "start_step": 16}])
def test_an_earlier_step_can_be_asked_for(options, tmp_path):
    model = small()
    posthoc = PostHocEMA(model, tmp_path, snapshot_every=8, **options)
    wanted = EMA(model, Power(0.075), **options)
    walk(model, range(256), posthoc, wanted)
    scale = distance(wanted.weights(), posthoc.emas[0.05].weights())
    walk(model, range(256, 300), posthoc)
    assert distance(posthoc.synthesize(0.075, step=256).weights(), wanted.weights()) < 0.002 * scale


def part_of_a_run(folder, steps, load=None, plain_dcp=False):
    model = sharded_net()
    model.blocks[1].requires_grad_(False)
    posthoc = PostHocEMA(model, folder / "snapshots", snapshot_every=2)
    state = {"model": checkpoint.ModelState(model), "posthoc": posthoc}
    if load and plain_dcp:
        dcp.load(state, checkpoint_id=folder / f"step-{load}")
    elif load:
        checkpoint.load(state, folder / f"step-{load}")
    for step in steps:
        follow(model, [step], posthoc)
        if posthoc.step == 4:
            checkpoint.save(state, folder, step=4)
    return load_file(posthoc.synthesize(0.075).export(folder / "ema.safetensors"))


@pytest.mark.parametrize("plain_dcp", [False, True])
def test_a_resume_at_another_world_size_leaves_out_the_abandoned_future(plain_dcp, tmp_path):
    unbroken = part_of_a_run(tmp_path / "unbroken", range(8))
    run(2, part_of_a_run, tmp_path, [0, 1, 2, 3, *range(50, 56)])
    resumed, *_ = run(3, part_of_a_run, tmp_path, range(4, 8), 4, plain_dcp)
    assert_same(resumed, unbroken)
    assert len(list(tmp_path.glob("snapshots/frozen-*"))) == 1
    out = tmp_path / "offline.safetensors"
    assert cli.main(["posthoc", f"{tmp_path}/snapshots", "--sigma-rel=.075", f"--out={out}"]) == 0
    assert_same(load_file(out), unbroken)


@on_shared_ranks(2)
def test_an_attached_one_communicates_only_for_snapshots_and_its_result_swaps_in(tmp_path):
    model = sharded_net()
    model.blocks[1].requires_grad_(False)
    optimizer, posthoc = adam(model), PostHocEMA(model, tmp_path / "snapshots", snapshot_every=3)
    with Operations() as operations:
        posthoc.update()
    operations.assert_local()
    posthoc.attach(optimizer)
    train(model, optimizer, range(3))
    model.blocks[1].requires_grad_(True)
    train(model, optimizer, range(3, 8))
    result = posthoc.synthesize(0.08)
    exported = load_file(result.export(tmp_path / "ema.safetensors"))
    with result.apply_to_model():
        torch.testing.assert_close(outputs(model), plain_outputs(exported))
    if rank() == 0:
        out = tmp_path / "offline.safetensors"
        assert (
            cli.main(["posthoc", f"{tmp_path}/snapshots", "--sigma-rel=.08", f"--out={out}"]) == 0
        )
        assert_same(load_file(out), exported)


def test_frozen_parameters_that_change_are_stored_again(tmp_path):
    model = Net()
    model.gate.requires_grad_(False)
    posthoc = PostHocEMA(model, tmp_path / "snapshots", snapshot_every=1)
    follow(model, range(2), posthoc)
    model.gate.bias.fill_(7)
    follow(model, range(2, 4), posthoc)
    assert len(list(tmp_path.glob("snapshots/frozen-*"))) == 2
    out = tmp_path / "ema.safetensors"
    assert cli.main(["posthoc", f"{tmp_path}/snapshots", "--sigma-rel=.1", f"--out={out}"]) == 0
    assert load_file(out)["gate.bias"] == 7


def test_a_poor_fit_and_a_lost_snapshot_warn(tmp_path):
    model = small()
    posthoc = PostHocEMA(model, tmp_path, snapshot_every=10)
    walk(model, range(40), posthoc)
    with pytest.warns(
        UserWarning, match=r"sigma_rel=0.01 is poor.*error is 0\.\d+.*snapshot_every"
    ):
        posthoc.synthesize(0.01)
    shutil.rmtree(next(tmp_path.glob("step-10-*")))
    with pytest.warns(UserWarning, match="step-10-.* no longer"):
        assert_close(posthoc.synthesize(0.1).weights(), posthoc.emas[0.1].weights())


@on_shared_ranks(2)
def test_refusals_reach_every_rank_and_change_nothing(tmp_path):
    model = sharded_net()
    posthoc = PostHocEMA(model, tmp_path / "snapshots", snapshot_every=2)
    with pytest.raises(ValueError, match="Nothing was averaged"):
        posthoc.synthesize(0.1)
    follow(model, range(4), posthoc)
    path = checkpoint.save({"posthoc": posthoc}, tmp_path, step=4)
    before = files(tmp_path)
    for arguments, message in [
        ((0.5,), "sigma_rel"),
        ((0.1, 9), "past"),
        ((0.1 + rank() / 9,), "rank"),
    ]:
        with pytest.raises(ValueError, match=message):
            posthoc.synthesize(*arguments)
    with pytest.raises(EMAError, match="sigma_rels of the saved run"):
        checkpoint.load(
            {"posthoc": PostHocEMA(model, tmp_path, snapshot_every=2, sigma_rels=[0.1])}, path
        )
    with pytest.raises(ValueError, match="too coarse"):
        PostHocEMA(model, tmp_path, snapshot_every=2, dtype=torch.bfloat16)
    assert files(tmp_path) == before
    barrier()
    if rank() == 0:
        next(tmp_path.glob("snapshots/step-2-*/__1_0.distcp")).write_bytes(b"")
    barrier()
    with pytest.raises(EMAError, match="truncated"):
        posthoc.synthesize(0.1)


def test_an_update_that_one_average_refuses_moves_none(tmp_path):
    model = small()
    posthoc = PostHocEMA(model, tmp_path, snapshot_every=10)
    posthoc.emas[0.10].attach(adam(model))
    with pytest.raises(EMAError, match="attached"):
        posthoc.update()
    assert [ema.step for ema in posthoc.emas.values()] == [0, 0]


def test_a_snapshots_cost_does_not_grow_with_their_number_and_any_may_be_deleted(tmp_path, capsys):
    model, folder = small(), tmp_path / "snapshots"
    posthoc = PostHocEMA(model, folder, snapshot_every=1)
    walk(model, range(60), posthoc)
    early, late = (next(folder.glob(f"step-{n}-*/fsdp_ema.json")).stat().st_size for n in (11, 60))
    assert late <= early + 2  # a checksum may have fewer digits
    shutil.rmtree(next(folder.glob("step-59-*")))
    out = tmp_path / "a.safetensors"
    assert cli.main(["posthoc", str(folder), "--sigma-rel=.075", f"--out={out}"]) == 0
    assert "1 snapshots of steps 1 to 59 are no longer" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="no longer"):
        assert_same(load_file(out), posthoc.synthesize(0.075).weights())
