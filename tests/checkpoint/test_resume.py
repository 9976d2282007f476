"""`resume`, tags and `keep`: a run goes on by itself, and never loses its last good checkpoint."""

import logging
import math
import os
import re
import shutil
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from fsdp_ema import EMA, EMAError, checkpoint, cli
from fsdp_ema.checkpoint import PerRank
from fsdp_ema.checkpoint._format import manifest
from models import Net, adam, follow, full_state, shard, sharded_net, whole
from ranks import barrier, on_ranks, on_shared_ranks, rank, run, world_size
from reference import assert_same, files
from spies import no_warnings


def job(seed=0):
    model = sharded_net(seed)
    return model, {"model": model, "ema": EMA(model, 0.5)}


def save_steps(model, state, root, steps, **options):
    for step in steps:
        follow(model, [step], state["ema"])
        checkpoint.save(state, root, step=step, **options)
    barrier()


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 4
    file.write_bytes(data)


def steps_in(root):
    return sorted(int(name.removeprefix("step-")) for name in os.listdir(root))


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata", "fsdp_ema.json"])
@on_shared_ranks(2)
def test_resume_passes_over_a_checkpoint_with_a_flipped_bit(name, tmp_path):
    (model, state), (_, resumed) = job(), job(1)
    with no_warnings():
        assert checkpoint.resume(resumed, tmp_path / "new") == 0
    save_steps(model, state, tmp_path, [1])
    expected = whole(state["ema"].weights())
    save_steps(model, state, tmp_path, [2])
    if rank() == 0:
        flip(tmp_path / "step-2" / name)
    with pytest.warns(UserWarning, match="from step 1.*step-2"):
        assert checkpoint.resume(resumed, tmp_path) == 1
    assert_same(resumed["ema"].weights(), expected)
    save_steps(model, state, tmp_path, [2])
    with no_warnings():
        assert checkpoint.resume(resumed, tmp_path) == 2


def change_the_step(folder):
    file = folder / "fsdp_ema.json"
    file.write_text(file.read_text().replace('"step": 100', '"step": 101'))


def replace_by_another_tools(folder):
    shutil.rmtree(folder)
    for step in (2, 4):
        dcp.save({"value": step}, checkpoint_id=folder.parent / f"step-{step}")


@pytest.mark.parametrize(
    "spoil",
    [lambda folder: (folder / "fsdp_ema.json").unlink(), change_the_step, replace_by_another_tools],
)
def test_a_root_with_checkpoints_that_cannot_be_used_never_starts_from_nothing(spoil, tmp_path):
    spoil(checkpoint.save({"value": 1}, tmp_path, step=100, keep=1))
    with pytest.warns(UserWarning, match=r"step-\d+.*checkpoint\.load"):
        assert checkpoint.latest(tmp_path) is None
    with pytest.raises(EMAError, match=r"No checkpoint .* can be resumed.*checkpoint\.load"):
        checkpoint.resume({"value": 0}, tmp_path)


def test_a_root_that_is_a_file_or_one_checkpoint_is_not_taken_for_a_new_run(tmp_path):
    path = checkpoint.save({"value": 1}, tmp_path, step=1)
    with pytest.raises(ValueError, match="is one checkpoint"):
        checkpoint.resume({"value": 0}, path)
    with pytest.raises(EMAError, match="is a file"):
        checkpoint.resume({"value": 0}, path / "fsdp_ema.json")


def test_a_checkpoint_that_does_not_fit_is_no_reason_to_take_an_older_one(tmp_path):
    checkpoint.save({"model": Net()}, tmp_path, step=1)
    checkpoint.save({"model": Net(blocks=2)}, tmp_path, step=2)
    with pytest.raises(EMAError, match=r"step-2 lacks model\.blocks\.2"):
        checkpoint.resume({"model": Net()}, tmp_path)


@on_ranks(2)
def test_the_last_finite_checkpoint_stays_and_is_resumed(tmp_path):
    model, state = job()
    model.register_buffer("mask", torch.tensor([-math.inf]))
    state["best_loss"] = torch.tensor(math.inf)
    with no_warnings():
        save_steps(model, state, tmp_path, [1, 2], keep=2)
    expected = whole(state["ema"].weights())
    if rank() == 1:
        state["ema"].weights()["norm.bias"].to_local()[0] = math.nan
    for step in (3, 4, 5):
        with pytest.warns(UserWarning, match=r"not finite, in ema\.shadow\.norm\.bias"):
            save_steps(model, state, tmp_path, [step], keep=2)
    assert steps_in(tmp_path) == [2, 4, 5]
    with pytest.raises(EMAError, match=r"would replace .*step-2, the last"):
        checkpoint.save(state, tmp_path, step=2)
    with pytest.warns(UserWarning, match="not finite") as caught:
        assert checkpoint.resume(state, tmp_path) == 2
    assert len(caught) == 2
    assert_same(state["ema"].weights(), expected)


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_a_finite_checkpoint_with_a_flipped_bit_is_not_taken_for_the_last_good_one(tmp_path):
    model, state = job()
    save_steps(model, state, tmp_path, [1, 2, 3])
    flip(tmp_path / "step-3/__0_0.distcp")
    state["ema"].weights()["norm.bias"][0] = math.nan
    save_steps(model, state, tmp_path, [4], keep=1)
    assert steps_in(tmp_path) == [2, 3, 4]


def test_keep_spares_the_newest_holder_of_each_tag(tmp_path):
    tags = {1: "warm", 2: "best", 3: ["best", "epoch"], 5: "best"}
    for step in range(1, 8):
        checkpoint.save({"value": step}, tmp_path, step=step, keep=1, tag=tags.get(step))
    checkpoint.save({"value": 5}, tmp_path, step=5)  # written again, it keeps its tag
    checkpoint.save({"value": 8}, tmp_path, step=8, keep=1)
    assert steps_in(tmp_path) == [1, 3, 5, 8]
    found = [checkpoint.latest(tmp_path, tag=tag) for tag in ("best", "epoch", "other")]
    assert found == [tmp_path / "step-5", tmp_path / "step-3", None]


def test_an_optional_key_keeps_its_value_and_any_other_is_missed(tmp_path):
    checkpoint.save({"old": 1}, tmp_path, step=1)
    state = {"old": 0, "new": 7, "own": PerRank(8)}
    with pytest.raises(EMAError, match=r"lacks 'new'.*optional=\['new'\]"):
        checkpoint.resume(state, tmp_path, optional="own")
    assert checkpoint.resume(state, tmp_path, optional=["new", "own"]) == 1
    assert (state["old"], state["new"], state["own"].value, state["own"].restored) == (
        1,
        7,
        8,
        False,
    )


def shuffled_run(root, until):
    torch.manual_seed(0)
    model = shard(nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 1)))
    data = TensorDataset(torch.randn(40, 3))
    torch.manual_seed(10 + rank())
    sampler = StatefulDistributedSampler(data, shuffle=True)
    # With no generator of its own, a loader draws from torch's each time that it starts.
    loader = StatefulDataLoader(data, 2, sampler=sampler, generator=torch.Generator())
    optimizer, ema, seen = adam(model), EMA(model, 0.5), PerRank([])
    ema.attach(optimizer)
    state = full_state(model, optimizer, ema)
    state |= {"loader": PerRank(loader), "random": PerRank(torch.default_generator), "seen": seen}
    with no_warnings():
        done = checkpoint.resume(state, root)
    assert seen.restored == bool(done)
    for _, (batch,) in zip(range(done, until), loader, strict=False):
        seen.value.append(batch.sum().item())
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    checkpoint.save(state, root, step=until)
    return whole(ema.weights()) | {"seen": torch.tensor(seen.value)}


def test_a_resumed_run_with_shuffling_and_dropout_has_the_bits_of_an_unbroken_one(tmp_path):
    unbroken = run(2, shuffled_run, tmp_path / "unbroken", 8)
    run(2, shuffled_run, tmp_path / "resumed", 3)
    for ours, theirs in zip(run(2, shuffled_run, tmp_path / "resumed", 8), unbroken, strict=True):
        assert_same(ours, theirs)
    assert not torch.equal(unbroken[0]["seen"], unbroken[1]["seen"])


def per_rank_leg(root):
    place = {"sample": -1}
    state = {"place": PerRank(place), "count": PerRank(0)}
    if checkpoint.latest(root) is None:
        place["sample"], state["count"].value = 4 + 1000 * rank(), rank()
        with no_warnings():
            checkpoint.save(state, root, step=1)
        place["sample"], state["count"].value = -1, 7
    if world_size() == 2:
        checkpoint.resume(state, root)
        assert (place, state["count"].value) == ({"sample": 4 + 1000 * rank()}, rank())
        with pytest.raises(EMAError, match="saved for each rank"):
            checkpoint.resume({"place": {}}, root)
        return
    with pytest.warns(UserWarning, match="'place' was saved by 2 ranks, and there are 3") as caught:
        checkpoint.resume({"place": state["place"]}, root)
    assert (len(caught), place, state["place"].restored) == (1, {"sample": -1}, False)
    assert state["place"].saved == [{"sample": 4}, {"sample": 1004}]


def test_each_rank_gets_its_own_and_another_world_size_gets_them_all(tmp_path):
    run(2, per_rank_leg, tmp_path)
    run(3, per_rank_leg, tmp_path)


@on_ranks(2)
def test_a_signal_on_one_rank_stops_all():
    before, stop = signal.getsignal(signal.SIGTERM), checkpoint.StopSignal()
    assert not stop.requested()
    if rank() == 1:
        signal.raise_signal(signal.SIGUSR1)
    assert [stop.requested() for _ in range(3)] == [False, True, True]
    stop.close()
    assert signal.getsignal(signal.SIGTERM) == before
    with pytest.raises(ValueError, match="cannot be caught"):
        checkpoint.StopSignal([signal.SIGKILL])


def test_each_save_load_and_export_logs_one_line(tmp_path, caplog):
    _, state = job()
    with caplog.at_level(logging.INFO, "fsdp_ema"):
        checkpoint.load(state, path := checkpoint.save(state, tmp_path, step=7))
        state["ema"].export(tmp_path / "a.pt")
    starts = f"Saved {path}: step 7", f"Loaded {path}: step 7", f"Exported {tmp_path}/a.pt: step 0"
    for start, line in zip(starts, caplog.messages, strict=True):
        assert re.fullmatch(rf"{start}, [\d,]{{4,}} bytes, \d+\.\d\d s", line)


def test_verify_checks_every_checkpoint_of_a_root(tmp_path, capsys):
    model, state = job()
    save_steps(model, state, tmp_path, [1, 2, 10])
    assert cli.main(["verify", str(tmp_path)]) == 0
    flip(tmp_path / "step-2/__0_0.distcp")
    model.gate.bias.data.fill_(math.inf)
    with pytest.warns(UserWarning, match="not finite"):
        checkpoint.save(state, tmp_path, step=11)
    capsys.readouterr()
    before = files(tmp_path)
    assert cli.main(["verify", str(tmp_path)]) == 1
    lines = capsys.readouterr().out.splitlines()
    verdicts = (
        "step-1: ok",
        "step-2: FAILED.*checksum",
        "step-10: ok",
        "step-11: FAILED.*not finite",
    )
    assert all(re.search(*pair) for pair in zip(verdicts, lines, strict=True))
    assert cli.main(["verify", str(tmp_path / "step-1")]) == 0 and files(tmp_path) == before


def test_plain_values_that_differ_come_back_to_their_ranks(tmp_path):
    run(3, save_and_load_own_values, tmp_path)
    with pytest.warns(UserWarning, match="data differed between the 3 ranks.*rank 0"):
        checkpoint.resume(state := {"data": None, "epoch": 0}, tmp_path)
    torch.testing.assert_close(state, own_values(0))


def own_values(index):
    data = {"position": index, "order": torch.arange(index + 2), "seen": {index: 1}, "same": 1}
    return {"data": data, "epoch": 4}


def save_and_load_own_values(root):
    with no_warnings():
        checkpoint.save(own_values(rank()), root, step=1)
        checkpoint.resume(state := {"data": None, "epoch": 0}, root)
    torch.testing.assert_close(state, own_values(rank()))


def test_keep_spares_a_checkpoint_until_the_run_has_passed_its_step(tmp_path):
    for step, left in ((200, {200}), (101, {101, 200}), (102, {102, 200}), (201, {201})):
        checkpoint.save({"value": step}, tmp_path, step=step, keep=1)
        assert {path.name for path in tmp_path.iterdir()} == {f"step-{each}" for each in left}


def test_a_save_reads_no_earlier_manifest_to_its_end(tmp_path, monkeypatch):
    for step in range(3):
        checkpoint.save({"value": 1}, tmp_path, step=step)
    monkeypatch.setattr(manifest, "decode", None)
    checkpoint.save({"value": 1}, tmp_path, step=0)
    monkeypatch.undo()
    assert checkpoint.latest(tmp_path).name == "step-0"


def test_merging_steps_refuses_a_checkpoint_that_the_run_gave_up(tmp_path, capsys):
    state = {"model": torch.nn.Linear(2, 2)}
    for step in (100, 200, 250):
        checkpoint.save(state, tmp_path, step=step)
    checkpoint.load(state, tmp_path / "step-200")
    checkpoint.save(state, tmp_path, step=300)
    assert (
        cli.main(["merge", str(tmp_path), "--steps", "100:300", "--out", f"{tmp_path}/a.pt"]) == 1
    )
    assert "step 250 is of a run that was given up" in capsys.readouterr().err


@pytest.mark.parametrize("as_state", [lambda model: model, torch.nn.Module.state_dict])
def test_only_a_load_into_the_runs_own_model_gives_later_checkpoints_up(as_state, tmp_path):
    model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    for loaded, status in ((other, 0), (model, 1)):
        root = tmp_path / str(status)
        for step in (100, 200):
            checkpoint.save({"model": as_state(model)}, root, step=step)
        checkpoint.load({"model": as_state(loaded)}, root / "step-100")
        checkpoint.save({"model": as_state(model)}, root, step=300)
        merge = ["merge", str(root), "--steps", "100:300", "--out", f"{root}/a.pt"]
        assert cli.main(merge) == status


def test_merging_passes_over_an_input_with_no_share(tmp_path):
    for name, value in (("a", 1.0), ("b", torch.inf)):
        torch.save({"w": torch.full((2,), value)}, tmp_path / f"{name}.pt")
    assert (
        cli.main(
            f"merge {tmp_path}/a.pt {tmp_path}/b.pt --weights 1 0 --out {tmp_path}/c.pt".split()
        )
        == 0
    )
    assert torch.load(tmp_path / "c.pt")["w"].tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore")
def test_observers_that_grew_their_buffers_and_a_buffer_that_is_nan_resume(tmp_path):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(3, 4))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        model.register_buffer("unknown", torch.tensor(torch.nan))
        return torch.ao.quantization.prepare_qat(model)

    (model := make())(torch.ones(2, 3))
    checkpoint.save({"model": model}, tmp_path, step=1)
    checkpoint.resume({"model": (resumed := make())}, tmp_path)
    assert_same(resumed, model)


def test_an_objects_own_value_error_says_that_the_state_is_partly_loaded(tmp_path):
    class Refusing:
        def state_dict(self):
            return {"a": 1}

        def load_state_dict(self, state):
            raise ValueError("No.")

    checkpoint.save({"object": Refusing()}, tmp_path, step=1)
    with pytest.raises(EMAError, match=r"No\. The state is now partly loaded"):
        checkpoint.resume({"object": Refusing()}, tmp_path)


def test_a_save_fires_no_optimizer_hook_of_the_process(tmp_path):
    model, fired = torch.nn.Linear(2, 2), []
    optimizer = checkpoint.OptimizerState(model, torch.optim.SGD(model.parameters()))
    with register_optimizer_step_post_hook(lambda *_: fired.append(1)):
        checkpoint.save({"optimizer": optimizer}, tmp_path, step=0)
    assert not fired
