"""`check` passes on sound code, and names the path and the rank of a planted fault."""

import ctypes
import json
import os
import sys
import threading
import time
import weakref
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import fsdp_ema
from accelerator import on_an_accelerator, on_cuda
from fsdp_ema import EMA, checkpoint, cli
from fsdp_ema._comm import health
from fsdp_ema._core.teacher.teacher import Teacher
from fsdp_ema._core.torch import dtensor
from fsdp_ema._core.update import batching, fusing, offload, plan, rounding
from fsdp_ema._export import all_gather
from fsdp_ema.cli import check, check_cases, check_model, check_referee, check_timing
from fsdp_ema.cli.check_referee import WrongValue
from models import mesh
from ranks import barrier, on_ranks, rank, run


def checked(*arguments):
    with redirect_stdout(StringIO()) as printed, redirect_stderr(StringIO()):
        status = cli.main(["check", *map(str, arguments)])
    return status, printed.getvalue()


def only(cases):
    patch.object(check_timing, "measure", lambda mesh, times: None).start()
    patch.object(check_cases, "CASES", cases).start()


def small_batches():
    """The check takes its sizes from these."""
    patch.object(batching, "HOST_BATCH", 1 << 12).start()
    patch.object(offload, "STAGING_BYTES", 1 << 16).start()
    patch.object(all_gather, "HOST_BATCH_BYTES", 1 << 16).start()
    patch.object(all_gather, "DEVICE_BATCH_BYTES", 1 << 16).start()


@on_ranks(0, 2)
def test_it_passes_prints_on_rank_0_and_leaves_nothing(tmp_path):
    if not dist.is_initialized():  # two ranks take every path, and a lone process needs only a few
        few = {name: check_cases.CASES[name] for name in ("update", "save and resume", "export")}
        patch.object(check_cases, "CASES", few).start()
    status, text = checked("--folder", tmp_path)
    barrier()
    assert status == 0 and not os.listdir(tmp_path)
    if rank() == 0:
        assert text.count("\nok  ") == len(check_cases.CASES) + 1
        assert "times a flat lerp_" in text and "with fused=True" in text
        assert fsdp_ema.__version__ in text and torch.__version__ in text
    else:
        assert not text.strip()


def spoil(tensors):
    with torch.no_grad():
        dtensor.local(next(iter(tensors))).add_(0.5)


def after(monkeypatch, owner, name, fault):
    """Has the last rank run `fault` after each call."""
    real = getattr(owner, name)

    def faulty(*args, **kwargs):
        result = real(*args, **kwargs)
        if rank() == dist.get_world_size() - 1:
            fault(*args)
        return result

    monkeypatch.setattr(owner, name, faulty)


def plant_a_fault(monkeypatch, path):
    """Returns the rank that the check should name."""
    last = dist.get_world_size() - 1
    if path == "connection":
        after(monkeypatch, dist, "all_reduce", lambda tensor: spoil([tensor]))
    elif "teacher" in path:

        def spoil_the_teacher(teacher, *_):
            spoil(pair.copy.tensor for pair in teacher._plan.pairs)

        after(monkeypatch, Teacher, "refresh_from_shadow", spoil_the_teacher)
    elif path.startswith(("update", "stochastic", "offload")):
        real_run = plan.UpdatePlan.run

        def too_short(self, lives, move, overlap):
            weight = move.weight / 2 if rank() == last else move.weight
            real_run(self, lives, move._replace(weight=weight), overlap)

        monkeypatch.setattr(plan.UpdatePlan, "run", too_short)
    elif "swap" in path:
        swapped = EMA.apply_to_model
        monkeypatch.setattr(EMA, "apply_to_model", lambda ema: never_undone(swapped(ema)))
        return 0
    elif path == "health":
        distance = health.squared_distance
        monkeypatch.setattr(health, "squared_distance", lambda *given: distance(*given) + 1)
        return 0
    elif "resume" in path:

        def spoil_the_average(state, _):
            spoil(state["ema"].weights().values())

        after(monkeypatch, checkpoint, "resume", spoil_the_average)
    else:
        method = path.split()[0]
        real = getattr(EMA, method)
        monkeypatch.setattr(
            EMA, method, lambda ema, *to: (spoil(ema.weights().values()), real(ema, *to))[1]
        )
        return 0
    return last


class never_undone:
    kept = ()

    def __init__(self, swap):
        never_undone.kept += (swap,)
        self._swap = swap

    def __enter__(self):
        self._swap.__enter__()

    def __exit__(self, *_):
        pass


def each_fault_is_found(folder):
    small_batches()
    for name, path in dict(check_cases.CASES).items():
        only({name: path})
        with pytest.MonkeyPatch.context() as monkeypatch:
            guilty = plant_a_fault(monkeypatch, name)
            status, text = checked("--folder", folder, "--json")
        if rank() == 0:
            report = json.loads(text)
            assert status == 1 and not report["ok"], name
            assert "is off by" in report["failures"][name][str(guilty)], report


def check_whose_path_prints_as_gloo_does(folder):
    only({"printing": lambda mesh, folder: os.write(1, b"[Gloo] Rank 0 is connected\n")})
    with open(folder / "stdout", "w") as file:
        os.dup2(file.fileno(), 1)
    with open(1, "w", closefd=False) as sys.stdout:
        assert cli.main(["check", "--json", "--folder", str(folder)]) == 0


def test_with_json_nothing_else_reaches_stdout(tmp_path):
    run(1, check_whose_path_prints_as_gloo_does, tmp_path)
    assert json.loads((tmp_path / "stdout").read_text())["ok"]


@on_ranks(2)
def test_a_fault_on_each_path_is_found(tmp_path):
    each_fault_is_found(tmp_path)


@on_cuda
def test_a_fault_on_each_path_is_found_on_a_gpu(kind, tmp_path):
    each_fault_is_found(tmp_path)


def is_found_by(path, kind, folder, plant):
    """The path passes, and fails once `plant` has planted its fault."""
    check_cases.CASES[path](mesh(kind), folder)
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant(monkeypatch)
        with pytest.raises(WrongValue, match="is off by"):
            check_cases.CASES[path](mesh(kind), folder)


@on_an_accelerator
def test_a_fault_in_the_second_half_of_offloads_buffer_is_found(kind, tmp_path):
    if kind == "sim":
        small_batches()
    download = offload.TransferStreams.download

    def first_half_only(streams, half, pairs):
        if half == 0:
            download(streams, half, pairs)

    def plant(monkeypatch):
        monkeypatch.setattr(offload.TransferStreams, "download", first_half_only)

    is_found_by("offload", kind, tmp_path, plant)


def fault_in_whole_blocks_is_found(kind, folder):
    from fsdp_ema._core.update import triton_kernel

    launch = triton_kernel.TritonKernel.__call__

    def spoil_whole_blocks(kernel, lives, move):
        launch(kernel, lives, move)
        for shadow in kernel._written:
            if shadow.numel() > 2 * triton_kernel.BLOCK:
                shadow.view(-1)[triton_kernel.BLOCK] += 0.001

    def plant(monkeypatch):
        monkeypatch.setattr(triton_kernel.TritonKernel, "__call__", spoil_whole_blocks)

    is_found_by("update, fused", kind, folder, plant)


@on_ranks(2)
def test_a_fault_in_whole_blocks_of_the_triton_kernel_is_found_in_its_interpreter(tmp_path):
    pytest.importorskip("triton")
    os.environ["TRITON_INTERPRET"] = "1"
    patch.object(fusing, "TRITON_DEVICES", ("cpu",)).start()
    small_batches()
    fault_in_whole_blocks_is_found("cpu", tmp_path)


@on_cuda
def test_a_fault_in_whole_blocks_of_the_triton_kernel_is_found(kind, tmp_path):
    fault_in_whole_blocks_is_found(kind, tmp_path)


@on_ranks(2)
def test_rounding_to_nearest_and_a_fault_in_a_streams_second_batch_are_found(tmp_path):
    def round_to_nearest(monkeypatch):
        monkeypatch.setattr(rounding.Rounding, "_noise", lambda *_: 0x8000)

    def spoil_later_slices(monkeypatch):
        exchange = all_gather.StreamTransfer._exchange

        def faulty(transfer, batch):
            segments = exchange(transfer, batch)
            for part, found in zip(batch, segments, strict=True):
                if any(part.chunk.offsets):
                    found[:] = [(chunk, values + 1) for chunk, values in found]
            return segments

        monkeypatch.setattr(all_gather.StreamTransfer, "_exchange", faulty)

    small_batches()
    is_found_by("stochastic rounding to bfloat16", "cpu", tmp_path, round_to_nearest)
    is_found_by("stream", "cpu", tmp_path, spoil_later_slices)


@on_ranks(2)
def test_a_failure_on_one_rank_names_that_rank_and_the_check_goes_on(tmp_path):
    def is_printed_by_now(mesh, folder):
        assert rank() or "FAILED  dividing" in sys.stdout.getvalue()

    only({"dividing": lambda mesh, folder: 1 / (1 - rank()), "next": is_printed_by_now})
    status, text = checked("--folder", tmp_path)
    if rank() == 0:
        assert status == 1 and "FAILED  dividing, on rank 1: ZeroDivisionError" in text
        assert "(at test_check.py:" in text and "\nok      next\n" in text


def left_in_a_collective(folder, fault, flags):
    """Rank 1 raises, hangs or freezes, and so never makes the collective in which rank 0 waits."""

    def broken(mesh, own_folder):
        own_folder.mkdir(parents=True, exist_ok=True)
        if rank() == 0:
            dist.barrier()
        elif fault == "raises":
            raise OSError("the disk is on fire")
        elif fault == "hangs":
            time.sleep(60)
        else:
            (folder / "status 1").touch()
            ctypes.PyDLL(None).sleep(60)  # it keeps Python's lock, so no thread can answer

    def noting_the_status(status, real=os._exit):
        (folder / f"status {rank()}").write_text(str(status))
        while len(list(folder.glob("status *"))) < 2:
            time.sleep(0.01)
        real(status)

    only({"first": lambda *_: None, "broken": broken, "last": lambda *_: None})
    patch.multiple(check_referee, GRACE_SECONDS=2, ROLL_CALL_SECONDS=2).start()
    if fault != "raises":
        patch.object(check_referee, "PATH_SECONDS", 2).start()
    patch.object(os, "_exit", noting_the_status).start()
    with open(folder / f"output {rank()}", "w") as output, redirect_stdout(output):
        cli.main(["check", "--folder", str(folder / "work"), *flags])


def output_of_a_stuck_check(folder, fault, *flags):
    with pytest.raises(EOFError):  # the ranks end their processes
        run(2, left_in_a_collective, folder, fault, flags)
    assert (folder / "status 0").read_text() == "1" and not os.listdir(folder / "work")
    return (folder / "output 0").read_text()


def test_a_rank_that_raises_before_a_collective_leaves_the_lines_so_far_and_the_cause(tmp_path):
    _, _, first, failed, stop, verdict = output_of_a_stuck_check(tmp_path, "raises").splitlines()
    assert first == "ok      first"
    assert failed.startswith("FAILED  broken, on rank 1: OSError: the disk is on fire")
    assert stop == "The check stops here, since not every rank has left that path."
    assert verdict == "1 of 2 paths FAILED on cpu."
    assert (tmp_path / "status 1").read_text() == "1"  # as the first rank of another machine


def test_a_path_that_hangs_is_named_with_the_place_where_each_rank_waits(tmp_path):
    report = json.loads(output_of_a_stuck_check(tmp_path, "hangs", "--json"))
    assert not report["ok"] and list(report["failures"]) == ["first", "broken"]
    causes = report["failures"]["broken"]
    assert "has not ended after 2 s" in causes["0"]
    assert "in barrier" in causes["0"] and "in broken" in causes["1"]


def test_a_frozen_rank_is_named_and_the_rank_that_waits_for_it_is_not(tmp_path):
    causes = json.loads(output_of_a_stuck_check(tmp_path, "freezes", "--json"))["failures"]
    assert list(causes["broken"]) == ["1"] and "died or is frozen" in causes["broken"]["1"]


@on_ranks(2)
def test_a_folder_that_hangs_is_named_and_the_check_goes_on(tmp_path):
    only({"first": lambda *_: None, "last": lambda *_: None})
    patch.object(check, "_REMOVAL_SECONDS", 0.1).start()
    patch.object(check._Cleaner, "_remove", lambda *_: time.sleep(60)).start()
    _, text = checked("--folder", tmp_path)
    assert rank() or (text.count(f"Could not remove {tmp_path}") == 1 and "ok      last" in text)


@on_ranks(0)
def test_ctrl_c_ends_the_check_and_leaves_nothing(tmp_path):
    def interrupted(mesh, folder):
        folder.mkdir(parents=True)
        raise KeyboardInterrupt

    only({"first": interrupted, "last": lambda *_: None})
    threads = threading.active_count()
    status, text = checked("--folder", tmp_path)
    assert status == 130 and "last" not in text.split() and not os.listdir(tmp_path)
    assert threading.active_count() == threads


@on_ranks(0)
def test_a_paths_model_is_freed_before_the_next_path(tmp_path):
    models = weakref.WeakSet()

    def path(mesh, folder):
        assert not models
        models.add(check_model.make_model(mesh, 0))

    only({"first": path, "second": path})
    assert checked("--folder", tmp_path)[0] == 0


@on_ranks(0)
def test_a_gpu_that_cannot_be_used_and_a_file_for_a_folder_are_refused(tmp_path):
    only({})
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    (file := tmp_path / "file").touch()
    assert checked("--folder", file) == (1, "")
    patch.object(torch.backends.cuda, "is_built", lambda: True).start()
    assert checked("--folder", tmp_path)[1].endswith("passed on cpu.\n")
    del os.environ["CUDA_VISIBLE_DEVICES"]
    patch.object(torch.cuda, "is_available", lambda: False).start()
    assert checked("--folder", tmp_path) == (1, "")


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert fsdp_ema.__version__ in capsys.readouterr().out
