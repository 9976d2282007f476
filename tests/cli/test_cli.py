"""The `fsdp-ema` command, on checkpoints that 3 ranks wrote."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from fsdp_ema import EMA, checkpoint, cli
from models import Net, adam, full_state, sharded_net, train, whole
from ranks import run
from reference import assert_close, assert_same, files, read_export


def write_a_run(folder):
    model = sharded_net()
    model.blocks[1].requires_grad_(False)
    optimizer, ema, slow = adam(model), EMA(model, 0.5, buffers="*_mean"), EMA(model, 0.9)
    state, lives = full_state(model, optimizer, ema) | {"slow": slow}, []
    for step in (1, 2, 3):
        train(model, optimizer, [step], ema.update, slow.update)
        checkpoint.save(state, folder / "run", step=step)
        slow.export(folder / f"slow-{step}.safetensors")
        lives.append(whole(model))
    dcp.save(state, checkpoint_id=folder / "plain")
    ema.export(folder / "ema.safetensors")
    ema.export(folder / "half.safetensors", dtype=torch.bfloat16)
    ema.export(folder / "tracked.safetensors", tracked_only=True)
    return lives


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    lives = run(3, write_a_run, folder)[0]
    other = Net(blocks=2)
    checkpoint.save({"model": other, "ema": EMA(other)}, folder / "other", step=0)
    return folder, lives


@pytest.fixture
def lives(written, tmp_path, monkeypatch):
    """The live weights at each step. The run is in the working directory."""
    shutil.copytree(written[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return written[1]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run out.safetensors", "ema"),
        ("run/step-3/ out.pt", "ema"),
        ("plain out.safetensors", "ema"),
        ("run new/folder --max-shard-size 1KB", "ema"),
        ("run out.safetensors --dtype bf16", "half"),
        ("run out.safetensors --tracked-only", "tracked"),
        ("run/step-2 out.safetensors --key slow", "slow-2"),
    ],
)
def test_export_gives_what_the_run_exported(lives, command, expected, tmp_path):
    assert cli.main(["export", *command.split()]) == 0
    assert_same(read_export(tmp_path / command.split()[1]), load_file(f"{expected}.safetensors"))


STEPS = "run/step-1", "run/step-2", "run/step-3"


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ("", [1 / 3] * 3),
        ("--weights 1 0 3", [0.25, 0, 0.75]),
        ("--decay 0.9", [0.81, 0.09, 0.1]),
        ("--key slow", [1 / 3] * 3),
    ],
)
def test_merge_averages_floats_and_takes_integers_from_the_last(lives, flags, shares):
    assert cli.main(["merge", *STEPS, "--out", "out.safetensors", *flags.split()]) == 0
    if "slow" in flags:
        lives = [load_file(f"slow-{step}.safetensors") for step in (1, 2, 3)]
    expected = {
        name: sum(share * live[name].double() for share, live in zip(shares, lives, strict=True))
        if last.is_floating_point()
        else last
        for name, last in lives[-1].items()
    }
    merged = load_file("out.safetensors")
    assert_close(merged, expected, 1e-7)
    assert merged["norm.num_batches_tracked"].dtype == torch.int64


def test_inspect_finds_the_averages_and_their_distance_from_the_live_weights(lives, capsys):
    assert cli.main(["inspect", "run", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["step"], sorted(report["averages"])) == (3, ["ema", "slow"])
    slow, exported = report["averages"]["slow"], load_file("slow-3.safetensors")
    names = [name for name, _ in Net().named_parameters() if "blocks.1" not in name]
    names += ["norm.running_mean", "norm.running_var"]
    apart = torch.cat([(exported[name] - lives[-1][name]).flatten() for name in names])
    assert slow["distance"] == pytest.approx(apart.norm().item(), rel=1e-5)
    assert (slow["step"], slow["values"], slow["dtypes"]) == (3, len(apart), ["float32"])
    assert "0.9" in slow["settings"]["schedule"] and not report["not_finite"]


def test_inspect_names_what_is_not_finite_and_export_refuses_it(tmp_path, capsys):
    model = Net()
    model.gate.weight.data[0, :3] = torch.tensor([torch.nan, torch.nan, torch.inf])
    checkpoint.save({"model": model, "ema": EMA(model)}, tmp_path, step=0)
    assert cli.main(["inspect", str(tmp_path)]) == 0
    assert "ema.shadow.gate.weight: 2 NaN, 1 infinite" in capsys.readouterr().out
    assert cli.main(["export", str(tmp_path), str(tmp_path / "out")]) == 1
    assert "gate.weight is not finite" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["step-0"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("inspect nowhere", "nowhere does not exist"),
        ("export ema.safetensors out", "no weights that are known to be an average"),
        ("inspect .", "Give one of those in it: plain"),
        ("export run out --key emma", "Its averages: ema, slow"),
        ("export run out --model-key net", "Its keys: ema, model, optimizer, slow"),
        ("export run out --model-key optimizer", "no model 'optimizer'"),
        ("export run out --dtype int8", "dtype"),
        ("export run out --max-shard-size huge", "--max-shard-size"),
        ("export run out --fast", "unrecognized arguments: --fast"),
        ("export run ema.safetensors/out.pt", "ema.safetensors"),
        ("merge run other --out out", "only one has blocks.2"),
        ("merge run run --out out --weights 1", "2 checkpoints but 1 weights"),
        ("merge run run --out out --weights 1 -1", "weight"),
        ("merge run run --out out --decay 2", "--decay"),
        ("merge run run --out out --decay .5 --weights 1 1", "not allowed with"),
        ("merge run --out out --key net", "Its keys"),
        ("posthoc run --sigma-rel 0.1 --out out", "holds no snapshots"),
        ("posthoc run --out out", "--sigma-rel"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(lives, command, words, tmp_path, capsys):
    before = files(tmp_path)
    with pytest.raises(SystemExit) as stop:
        raise SystemExit(cli.main(command.split()))
    out, error = capsys.readouterr()
    assert stop.value.code and not out
    assert words in error and error.count("\n") == 1
    assert files(tmp_path) == before
