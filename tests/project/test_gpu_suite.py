"""What `make test-gpu` relies on, as far as a machine with no GPU can show it."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import gpu_suite
from fsdp_ema import EMA
from manual import ROOT
from models import follow, sharded_net
from ranks import run_spawned
from reference import Reference, assert_close


def average_on_a_new_interpreter():
    model = sharded_net()
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    follow(model, range(2), ema, reference)
    assert_close(ema.weights(), reference.average)
    return dist.get_rank(), "conftest" in sys.modules


def test_the_ranks_of_gpu_tests_inherit_nothing_from_pytests_process():
    """In a fork, CUDA would fail. These ranks start as those on a GPU do, but over gloo."""
    assert "conftest" in sys.modules
    assert run_spawned(2, "gloo", average_on_a_new_interpreter) == [(0, False), (1, False)]


def test_the_gpu_tests_are_collected_with_only_pytest_installed(tmp_path):
    optional = "accelerate diffusers hypothesis lightning matplotlib moto peft pytorch_lightning"
    optional += " s3fs tokenizers torchao transformers"
    hide = f"import sys; sys.modules.update(dict.fromkeys({optional.split()})); "
    collect = "import benchmark, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    _, _, *arguments = gpu_suite.parts(tmp_path)["tests"]
    environment = os.environ | {"PYTHONPATH": "tools", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", hide + collect, *arguments, "--collect-only"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for name in ("test_accelerator", "test_stream", "test_teacher_in_training", "test_check"):
        assert f"{name}.py::" in done.stdout
    assert "test_lightning.py::" not in done.stdout and "lightning is not installed" in done.stdout


def test_each_part_runs_and_reports_though_an_earlier_one_fails(capfd):
    parts = {"first": ["-c", "raise SystemExit(3)"], "second": ["-c", "print('ran')"]}
    with (
        patch.object(sys, "argv", ["gpu_suite"]),
        patch.object(gpu_suite, "parts", lambda _: parts),
    ):
        with patch.object(torch.cuda, "is_available", lambda: True):
            assert gpu_suite.main() == 1
        printed = capfd.readouterr().out
        assert printed.index("first: FAILED") < printed.index("ran\n== second: passed")
        with (
            patch.object(torch.cuda, "is_available", lambda: False),
            pytest.raises(SystemExit, match="sees no CUDA device"),
        ):
            gpu_suite.main()
