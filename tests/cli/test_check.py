"""`check` passes on sound code, and names the path and the rank of a planted fault."""

import json
import os
from contextlib import redirect_stdout
from io import StringIO
from unittest.mock import patch

import pytest
import torch

import fsdp_ema
from fsdp_ema import EMA, checkpoint, cli
from fsdp_ema._core.teacher.teacher import Teacher
from fsdp_ema._core.torch import dtensor
from fsdp_ema._core.update import interface, plan
from fsdp_ema.cli import check, check_cases
from ranks import barrier, on_ranks, rank


def checked(*arguments):
    with redirect_stdout(StringIO()) as printed:
        status = cli.main(["check", *map(str, arguments)])
    return status, printed.getvalue()


@on_ranks(0, 2)
def test_it_passes_prints_on_rank_0_and_leaves_nothing(tmp_path):
    status, text = checked("--folder", tmp_path)
    barrier()
    assert status == 0 and not os.listdir(tmp_path)
    if rank() == 0:
        assert text.count("\nok  ") == len(check_cases.CASES) and "times a flat lerp_" in text
        assert fsdp_ema.__version__ in text and torch.__version__ in text
    else:
        assert not text.strip()


def spoil(tensors):
    with torch.no_grad():
        dtensor.local(next(iter(tensors))).add_(0.5)


def after(monkeypatch, owner, name, fault):
    real = getattr(owner, name)

    def faulty(*args, **kwargs):
        result = real(*args, **kwargs)
        if rank() == 1:
            fault(*args)
        return result

    monkeypatch.setattr(owner, name, faulty)


def plant_a_fault(monkeypatch, path):
    if "teacher" in path:
        after(
            monkeypatch,
            Teacher,
            "update",
            lambda target, _: spoil(p.copy.tensor for p in target._plan.pairs),
        )
    elif "update" in path or "offload" in path:
        run = plan.UpdatePlan.run
        monkeypatch.setattr(
            plan.UpdatePlan,
            "run",
            lambda self, lives, move, overlap: run(
                self, lives, interface.Move(0.9, 1, ""), overlap
            ),
        )
    elif "swap" in path:
        swapped = EMA.apply_to_model
        monkeypatch.setattr(EMA, "apply_to_model", lambda ema: never_undone(swapped(ema)))
    elif "resume" in path:
        after(
            monkeypatch,
            checkpoint,
            "resume",
            lambda state, _: spoil(state["ema"].weights().values()),
        )
    else:
        real = getattr(EMA, path)
        monkeypatch.setattr(
            EMA, path, lambda ema, *to: (spoil(ema.weights().values()), real(ema, *to))[1]
        )


class never_undone:
    kept = ()

    def __init__(self, swap):
        never_undone.kept += (swap,)
        self._swap = swap

    def __enter__(self):
        self._swap.__enter__()

    def __exit__(self, *_):
        pass


@on_ranks(2)
def test_a_fault_on_each_path_is_found(tmp_path):
    patch.object(check, "_time_over_lerp", lambda mesh: 1.0).start()
    for name, path in dict(check_cases.CASES).items():
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(check_cases, "CASES", {name: path})
            plant_a_fault(monkeypatch, name)
            status, text = checked("--folder", tmp_path, "--json")
        if rank() == 0:
            report = json.loads(text)
            assert status == 1 and not report["ok"], name
            assert "is off by" in report["failures"][name]["0"], report


@on_ranks(2)
def test_a_failure_on_one_rank_names_that_rank(tmp_path):
    patch.object(check, "_time_over_lerp", lambda mesh: 1.0).start()
    patch.object(check_cases, "CASES", {"dividing": lambda mesh, folder: 1 / (1 - rank())}).start()
    status, text = checked("--folder", tmp_path)
    if rank() == 0:
        assert status == 1 and "FAILED  dividing, on rank 1: ZeroDivisionError" in text


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert fsdp_ema.__version__ in capsys.readouterr().out
