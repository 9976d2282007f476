"""The examples, a launcher and the benchmark, for a few steps each."""

import importlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import benchmark
import choose_length
import compare_decays
import finetune
import ranks
import windows
import world
from digits import Flow
from fsdp_ema import checkpoint, cli
from fsdp_ema._base.locations import Url
from fsdp_ema._storage import filesystem
from huggingface import llama
from manual import ROOT
from models import mesh
from reference import assert_same
from text_rows import read_rows


def main_of(script, *arguments):
    sys.argv = [script, *map(str, arguments)]
    world.start = mesh  # these ranks have their process group already
    with redirect_stdout(io.StringIO()) as printed:
        importlib.import_module(script).main()
    return printed.getvalue()


def run(size, script, *arguments):
    """What rank 0 prints. Forked ranks spare the seconds that torchrun's take to import torch."""
    return ranks.run(size, main_of, script, *arguments)[0]


def figures(pattern, text):
    return [float(found) for found in re.findall(rf"{pattern} (\d+\.\d+)", text)]


def test_the_digits_run_resumes_on_more_ranks_and_is_sampled_and_swept(tmp_path):
    options = "--out", tmp_path, "--steps=12", "--every=3", "--posthoc"
    assert "Stopped at step 7" in run(2, "train_digits", *options, "--stop-at=7")
    assert f"Resumed from {tmp_path / 'step-7'} on 3 ranks" in run(3, "train_digits", *options)
    state = {"curves": []}
    checkpoint.load(state, checkpoint.latest(tmp_path))
    assert [point[0] for point in state["curves"]] == [3, 6, 7, 9, 12]

    sampled = figures("held-out loss", run(0, "sample_digits", tmp_path))
    assert sampled == pytest.approx(state["curves"][-1][1:3], abs=1e-4)
    swept = run(0, "sweep_digits", tmp_path, "--sigma-rels", 0.05, 0.1)
    short, long = figures("held-out loss", swept)
    assert short < long == pytest.approx(sampled[1], abs=1e-4)
    assert "Exported sigma_rel 0.05" in swept
    Flow().load_state_dict(load_file(tmp_path / "best.safetensors"), strict=True)
    for picture in ("demo.png", "sweep.png"):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


OPTIONS = "--steps=20", "--every=5", "--out"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The export of a digits run that nothing has disturbed."""
    run(2, "train_digits", *OPTIONS, folder := tmp_path_factory.mktemp("unbroken"))
    return load_file(folder / "ema.safetensors")


@contextmanager
def torchrun(folder):
    search = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    agent = subprocess.Popen(
        ["bash", "launch/one_node.sh", "scripts/train_digits.py", *OPTIONS, folder],
        cwd=ROOT,
        env=os.environ | {"PATH": search, "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        yield agent
    finally:
        agent.terminate()


def test_after_torchrun_restarts_a_killed_worker_the_export_has_the_bits_of_an_unbroken_run(
    unbroken, tmp_path
):
    with torchrun(tmp_path) as agent:
        while agent.poll() is None and not checkpoint.latest(tmp_path):
            time.sleep(0.02)
        workers = Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split()
        os.kill(int(workers[-1]), signal.SIGKILL)
        assert "Resumed from" in agent.communicate(timeout=2 * ranks.TIMEOUT)[0]
    assert agent.returncode == 0
    assert_same(load_file(tmp_path / "ema.safetensors"), unbroken)


def test_a_run_that_is_preempted_in_an_evaluation_and_then_corrupted_ends_as_an_unbroken_one(
    unbroken, tmp_path
):
    with torchrun(tmp_path) as agent:
        assert any("Evaluating step 10" in line for line in agent.stdout)
        agent.send_signal(signal.SIGTERM)
        printed = agent.communicate(timeout=2 * ranks.TIMEOUT)[0]
    newest = checkpoint.latest(tmp_path)
    assert f"Stopped at step {newest.name.removeprefix('step-')}." in printed
    data = bytearray((newest / "__1_0.distcp").read_bytes())
    data[len(data) // 2] ^= 1
    (newest / "__1_0.distcp").write_bytes(data)

    assert f"from {newest} " not in (printed := run(2, "train_digits", *OPTIONS, tmp_path))
    assert "Resumed from" in printed
    assert_same(load_file(tmp_path / "ema.safetensors"), unbroken)
    checkpoint.load(state := {"curves": []}, checkpoint.latest(tmp_path))
    best = min(state["curves"], key=lambda point: point[2])[0]
    assert checkpoint.latest(tmp_path, tag="best") == tmp_path / f"step-{best}"


def digits_in_a_store(server, url, dies):
    server.configure()
    if dies:  # in the middle of the second save
        create = filesystem.create

        def create_or_die(file, size):
            if "step-4" in str(file):
                os.kill(os.getpid(), signal.SIGKILL)
            return create(file, size)

        patch.object(filesystem, "create", create_or_die).start()
    return main_of("train_digits", "--steps=6", "--every=2", "--out", url)


def test_the_digits_run_in_a_store_is_killed_resumes_on_more_ranks_and_is_exported(
    server, bucket, tmp_path
):
    with pytest.raises(EOFError):
        ranks.run(2, digits_in_a_store, server, bucket, dies=True)
    printed = ranks.run(3, digits_in_a_store, server, bucket, dies=False)[0]
    assert f"Resumed from {bucket}/step-2 on 3 ranks" in printed
    assert cli.main(["export", bucket, str(tmp_path / "a.safetensors")]) == 0
    assert (tmp_path / "a.safetensors").read_bytes() == filesystem.read(
        Url(bucket) / "ema.safetensors"
    )
    Flow().load_state_dict(load_file(tmp_path / "a.safetensors"), strict=True)


def test_the_slurm_file_lets_the_job_save_before_it_requeues(tmp_path):
    log = tmp_path / "log"
    for name, body in {
        "srun": f"trap 'sleep 0.3; echo saved >> {log}; exit 1' TERM; echo $$ > {tmp_path}/pid; "
        "echo started; for _ in $(seq 600); do sleep 0.05; done",
        "scancel": f'kill -"${{1#--signal=}}" "$(cat {tmp_path}/pid)"',
        "scontrol": f'echo "$@" >> {log}',
    }.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    names = "SLURM_JOB_ID", "SLURM_JOB_NUM_NODES", "SLURM_GPUS_ON_NODE", "SLURMD_NODENAME"
    env = dict.fromkeys(names, "7") | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    job = subprocess.Popen(
        ["bash", "launch/slurm.sbatch"], cwd=ROOT, env=env, stdout=subprocess.PIPE
    )
    assert job.stdout.readline() == b"started\n"
    job.send_signal(signal.SIGUSR1)
    assert job.wait(60) == 0 and log.read_text() == "saved\nrequeue 7\n"


def test_the_student_and_its_teacher_learn_features_with_no_labels():
    untrained, student, teacher = figures("accuracy", run(2, "teacher", "--steps=200"))
    assert min(student, teacher) > untrained + 0.01


def test_a_window_and_an_annealed_branch_beat_the_live_language_model(tmp_path, monkeypatch):
    for name, smaller in {"LENGTH": 16, "BATCH": 16, "WIDTH": 32, "DEPTH": 1}.items():
        monkeypatch.setattr(windows, name, smaller)
    options = "--steps=200", "--every=200", "--window=40", "--lr=0.03"
    monkeypatch.setattr(sys, "argv", ["windows", "--out", str(tmp_path), *options])
    windows.main()
    losses = json.loads((tmp_path / "losses.json").read_text())
    live = losses.pop("live")["200"]
    assert len(losses) == 4 and all(each["200"] < live for each in losses.values())
    assert (tmp_path / "windows.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("lora", [False, True])
def test_a_fine_tuned_export_has_the_perplexity_that_was_reported(lora, tmp_path):
    base, out, text = tiny_model_and_text(tmp_path)
    options = "--model", base, "--out", out, "--length=6", "--steps=6", "--lr=0.03"
    printed = run(2, "finetune", text, *options, *lora * ["--lora"])
    before, live, averaged = figures(":", printed)
    assert live < averaged < before

    model = AutoModelForCausalLM.from_pretrained(base if lora else out)
    model = PeftModel.from_pretrained(model, out) if lora else model
    _, held_out = finetune.sequences(text, AutoTokenizer.from_pretrained(out), 6)
    with torch.no_grad():
        loss = model(input_ids=held_out, labels=held_out).loss
    assert loss.exp().item() == pytest.approx(averaged, abs=0.01)


def test_the_chosen_average_has_the_loss_that_was_reported(tmp_path):
    base, out, text = tiny_model_and_text(tmp_path)
    options = "--model", base, "--out", out, "--length=6", "--steps=6", "--lr=0.03", "--held-out=4"
    printed = run(0, "choose_length", text, *options)
    losses = dict(re.findall(r"Held-out loss, (.*): (.*)", printed))
    assert len(set(losses.values())) == 3

    rows = read_rows(text, AutoTokenizer.from_pretrained(out / "final"), 6, at_least=1)
    report_on = torch.stack([each["labels"] for each in choose_length.split(rows, 4)[2]])
    loss = AutoModelForCausalLM.from_pretrained(out / "final")(report_on, labels=report_on).loss
    assert loss.item() == pytest.approx(float(losses["searched average"]), abs=1e-4)


def test_the_comparison_of_decays_shows_a_slow_decay_lagging(tmp_path):
    base, _, text = tiny_model_and_text(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="0")
    tokenizer.save_pretrained(base)
    AutoConfig.from_pretrained(base, pad_token_id=0).save_pretrained(base)
    text.write_text(20 * "Ge1:1 1 2 3\n1Ki8:14 5 8\n")
    options = "--model", base, "--steps=20", "--lr=0.03", "--held-out=8"
    printed = run(0, compare_decays.__name__, text, *options)
    losses = {name: float(loss) for name, loss in re.findall(r"(.*): held-out loss (.*)", printed)}
    assert losses["default"] < losses["0.99"] < losses["0.9999"]


def tiny_model_and_text(folder):
    """Return the paths of a saved model with its tokenizer, of an output folder, and of a text."""
    base, text = folder / "base", folder / "text.txt"
    words = Tokenizer(models.WordLevel({str(number): number for number in range(11)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(base)
    llama().save_pretrained(base)
    text.write_text(40 * "1 2 3 5 8 ")
    return base, folder / "out", text


def test_the_benchmark_runs_and_checks_its_results(tmp_path, monkeypatch):
    cases = ["float32", "tiny", "memory", "export", "checkpoint", "7b_512", "rounding", "offload"]
    cases += ["teacher", "frozen", "swap", "stream", "launches", "planning_8"]
    options = ["--out", str(tmp_path), "--device=cpu", "--rounds=2", "--shrink=1000"]
    monkeypatch.setattr(sys, "argv", ["benchmark", *options, "--cases", *cases])
    benchmark.main()
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert len({row["case"] for row in rows}) == len(cases) + 4  # three cases have several
    assert all(row["what"] in (tmp_path / "results.md").read_text() for row in rows)
    assert (tmp_path / "update.png").read_bytes().startswith(b"\x89PNG")
