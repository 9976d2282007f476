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
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import benchmark
import finetune
import ranks
import world
from digits import Flow
from fsdp_ema import checkpoint
from huggingface import llama
from manual import ROOT
from models import mesh
from reference import assert_same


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


def test_after_torchrun_restarts_a_killed_worker_the_export_has_the_bits_of_an_unbroken_run(
    tmp_path,
):
    options = "--steps=20", "--every=5", "--out"
    run(2, "train_digits", *options, tmp_path / "unbroken")
    search = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    agent = subprocess.Popen(
        ["bash", "launch/one_node.sh", "scripts/train_digits.py", *options, tmp_path / "killed"],
        cwd=ROOT,
        env=os.environ | {"PATH": search, "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        while agent.poll() is None and not checkpoint.latest(tmp_path / "killed"):
            time.sleep(0.02)
        workers = Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split()
        os.kill(int(workers[-1]), signal.SIGKILL)
        assert "Resumed from" in agent.communicate(timeout=2 * ranks.TIMEOUT)[0]
    finally:
        agent.terminate()
    assert agent.returncode == 0
    assert_same(*(load_file(tmp_path / run / "ema.safetensors") for run in ("killed", "unbroken")))


def test_the_teacher_and_the_slow_average_learn():
    accuracies = figures("accuracy", run(2, "teacher", "--steps=50"))
    assert len(accuracies) == 3 and min(accuracies) > 0.6


@pytest.mark.parametrize("lora", [False, True])
def test_a_fine_tuned_export_has_the_perplexity_that_was_reported(lora, tmp_path):
    base, out, text = tmp_path / "base", tmp_path / "out", tmp_path / "text.txt"
    words = Tokenizer(models.WordLevel({str(number): number for number in range(11)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(base)
    llama().save_pretrained(base)
    text.write_text(40 * "1 2 3 5 8 ")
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


def test_the_benchmark_runs_and_checks_its_results(tmp_path, monkeypatch):
    cases = ["float32", "tiny", "memory", "export", "7b_512", "rounding", "offload"]
    options = ["--out", str(tmp_path), "--device=cpu", "--rounds=2", "--shrink=1000"]
    monkeypatch.setattr(sys, "argv", ["benchmark", *options, "--cases", *cases])
    benchmark.main()
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert len({row["case"] for row in rows}) == len(cases)
    assert all(row["what"] in (tmp_path / "results.md").read_text() for row in rows)
    assert (tmp_path / "update.png").read_bytes().startswith(b"\x89PNG")
