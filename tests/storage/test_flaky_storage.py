"""Storage that misses a file once, and two jobs that write to one place."""

import errno
import fcntl
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint, cli
from fsdp_ema._storage import filesystem, writer_lock
from fsdp_ema._storage.disk import Disk
from models import sharded_net
from older_torch import needs_torch
from ranks import barrier, on_ranks, rank
from reference import assert_same
from spies import held_writes, no_warnings


def save(root, step, **options):
    return checkpoint.save({"value": torch.full((4,), step)}, root, step=step, **options)


def resumed(root):
    step = checkpoint.resume(state := {"value": torch.zeros(4, dtype=torch.long)}, root)
    assert state["value"].tolist() == [step] * 4
    return step


def missing(result):
    raise FileNotFoundError(errno.ENOENT, "No such file or directory")


def failing(result):
    raise OSError(errno.EIO, "Input/output error")


def without(word):
    return lambda listing: {name: size for name, size in listing.items() if word not in name}


# The method of the storage, the end of the path that it fails for, and what becomes of its result.
FAULTS = {
    "the root's listing fails": ("children", "root", failing),
    "the root's listing is empty": ("children", "root", without("step")),
    "the root's listing lacks the newest": ("children", "root", without("200")),
    "a listing lacks a file": ("children", "step-200", without("distcp")),
    "a listing lacks the manifest": ("children", "step-200", without("json")),
    "the manifest is missing": ("read", "step-200/fsdp_ema.json", missing),
    "the manifest is short": ("read", "step-200/fsdp_ema.json", lambda data: data[:50]),
    "the index is short": ("read", "step-200/.metadata", lambda data: data[:50]),
    "the data is short": ("read_into", "step-200/__0_0.distcp", lambda count: count - 1),
}


def inject(monkeypatch, method, ending, spoil, times=1):
    real, left = getattr(Disk, method), [times]

    def flaky(self, *args):
        result = real(self, *args)
        if left[0] and any(isinstance(a, Path) and str(a).endswith(ending) for a in args):
            left[0] -= 1
            return spoil(result)
        return result

    monkeypatch.setattr(Disk, method, flaky)


@on_ranks(2)
def test_one_fault_on_one_rank_changes_nothing_for_any(tmp_path):
    root = tmp_path / "root"
    save(root, 100), save(root, 200)
    for faulty in (0, 1):
        for name, fault in FAULTS.items():
            with pytest.MonkeyPatch.context() as patch, no_warnings():
                if rank() == faulty:
                    inject(patch, *fault)
                assert resumed(root) == 200, name


@on_ranks(2)
def test_a_rank_that_never_sees_the_manifest_makes_all_raise(tmp_path):
    save(tmp_path, 200)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(EMAError, match="different versions"):
        if rank() == 1:
            inject(patch, *FAULTS["the manifest is missing"], times=99)
            inject(patch, *FAULTS["a listing lacks the manifest"], times=99)
        resumed(tmp_path)


@pytest.mark.filterwarnings("ignore:Resuming from")
@pytest.mark.parametrize("fault", [name for name in FAULTS if "lacks" in name or "empty" in name])
def test_a_sound_checkpoint_that_resume_missed_is_not_pruned(fault, tmp_path):
    root = tmp_path / "root"
    save(root, 100), save(root, 200)
    with pytest.MonkeyPatch.context() as patch:
        inject(patch, *FAULTS[fault], times=99)
        step = resumed(root)
    for later in range(step + 1, step + 4):
        save(root, later, keep=2)
    left = {int(name.removeprefix("step-")) for name in os.listdir(root)}
    unseen = {each for each in (100, 200) if each > step}
    assert left == {step + 2, step + 3} | unseen


def denied(result):
    raise PermissionError(errno.EACCES, "Permission denied")


def test_an_old_checkpoint_that_cannot_be_read_gets_a_warning_and_a_new_one_an_error(
    tmp_path, monkeypatch
):
    save(tmp_path, 1), save(tmp_path, 2)
    for method in ("read", "read_into"):
        inject(monkeypatch, method, "step-1/fsdp_ema.json", denied, times=99)
    inject(monkeypatch, "children", "step-1", denied, times=99)
    for call in (resumed, checkpoint.latest, lambda root: save(root, 3, keep=1)):
        with pytest.warns(UserWarning, match="step-1 cannot be read"):
            call(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-3"]
    save(tmp_path, 4)
    inject(monkeypatch, "read", "step-4/fsdp_ema.json", denied, times=99)
    for call in (resumed, checkpoint.latest):
        with pytest.raises(EMAError, match="step-4 may be the newest"):
            call(tmp_path)


def without_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("has_locks", [True, False])
@on_ranks(2)
def test_two_jobs_that_write_to_one_place_leave_whole_files_or_name_each_other(has_locks, tmp_path):
    alone = [torch.distributed.new_group([each]) for each in range(2)][rank()]
    fcntl.flock = fcntl.flock if has_locks else without_locks
    ema, failures = EMA(nn.ParameterList([torch.full((50_000,), 1.0 + rank())])), []
    ema.update()
    file, folder = tmp_path / "a.safetensors", tmp_path / "folder"
    barrier()
    for step in range(25):
        try:
            for written in (file, folder / "model.safetensors"):
                ema.export(file if written == file else folder, process_group=alone)
                assert load_file(written)["0"].unique().tolist() in ([1], [2])
            path = checkpoint.save(
                {"ema": ema}, tmp_path, step=2 * step + rank(), process_group=alone
            )
            assert checkpoint.load({"ema": ema}, path, process_group=alone) == 2 * step + rank()
        except EMAError as error:
            failures.append(str(error))
    assert all("Another job is writing" in failure for failure in failures), failures
    assert not (has_locks and failures)


def test_a_writer_that_does_not_let_go_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_lock, "WAIT_SECONDS", 0)
    other = writer_lock.WriterLock(tmp_path / ".writer")
    with pytest.raises(EMAError, match=f"Another job is writing.*process {os.getpid()} on"):
        save(tmp_path, 1)
    other.release()
    assert save(tmp_path, 1).name == "step-1"


@pytest.mark.parametrize("command", ["export", "verify", "inspect"])
def test_a_command_on_a_root_that_is_being_pruned(command, tmp_path, monkeypatch, capsys):
    ema, root, out = EMA(nn.Linear(2, 2)), tmp_path / "root", tmp_path / "out.safetensors"
    ema.update()
    checkpoint.save({"ema": ema}, root, step=1)
    read_into = filesystem.read_into

    def run(path, next_step):
        def prune_first(*args):
            monkeypatch.setattr(filesystem, "read_into", read_into)
            checkpoint.save({"ema": ema}, root, step=next_step, keep=1)
            read_into(*args)

        monkeypatch.setattr(filesystem, "read_into", prune_first)
        return cli.main([command, str(path), *[str(out)] * (command == "export")])

    assert run(root, next_step=2) == 0
    assert run(root / "step-2", next_step=3) == 1
    assert "pruned while it was being read" in "".join(capsys.readouterr())


def test_a_mount_that_cannot_rename_folders_is_refused_before_the_write(tmp_path, monkeypatch):
    rename = Path.rename

    def files_only(self, name):
        if self.is_dir():
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return rename(self, name)

    monkeypatch.setattr(Path, "rename", files_only)
    ema = EMA(nn.Linear(2, 2))
    ema.update()
    ema.export(tmp_path / "a.pt")
    monkeypatch.setattr(filesystem, "create", None)  # no weights may be written
    for write in (lambda: save(tmp_path, 1), lambda: ema.export(tmp_path / "folder")):
        with pytest.raises(EMAError, match=r"cannot rename folders.*gs://"):
            write()
    assert os.listdir(tmp_path) == ["a.pt"]


@on_ranks(0)
def test_a_futures_callback_that_loads_is_refused_and_nothing_hangs(tmp_path):
    gate, errors, called = held_writes(), [], threading.Event()

    def load(future):
        try:
            checkpoint.load({"a": 0}, future.result())
        except EMAError as error:
            errors.append(str(error))
        called.set()

    checkpoint.async_save({"a": 1}, tmp_path, step=1).add_done_callback(load)
    gate.set()
    assert called.wait(30) and "callback cannot" in errors[0]


@needs_torch("2.9", "dcp.save(use_collectives=False)")
@on_ranks(2)
def test_a_folder_that_each_rank_indexed_by_itself_is_read_and_must_be_whole(tmp_path):
    model, loaded = sharded_net(), sharded_net(1)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "a", use_collectives=False)
    barrier()
    checkpoint.load({"model": loaded}, tmp_path / "a")
    assert_same(loaded, model)
    if rank() == 0:
        shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("__1*"))
    barrier()
    with pytest.raises(EMAError, match="only some of the shards"):
        checkpoint.load({"model": loaded}, tmp_path / "b")
