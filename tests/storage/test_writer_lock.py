"""The writer's lock on the file systems that clusters have, and across forks."""

import errno
import fcntl
import os
import signal
from unittest.mock import patch

import pytest

from fsdp_ema import checkpoint
from fsdp_ema._storage import writer_lock
from fsdp_ema._storage.disk import Disk
from ranks import on_ranks


def raising(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("fault", ["no locks", "a locked file is unreadable", "another's file"])
def test_a_save_works_on_a_simulated_cluster_file_system(fault, tmp_path, monkeypatch):
    real_open, real_read = os.open, Disk.read_into

    def open_as_another_user(path, flags, *args, **kwargs):
        if str(path).endswith(".writer") and os.path.exists(path):
            raising(errno.EACCES)()
        return real_open(path, flags, *args, **kwargs)

    def read_as_smb(disk, buffer, file, start):
        read = raising(errno.EACCES) if file.name == ".writer" else real_read
        return read(disk, buffer, file, start)

    if fault == "no locks":
        monkeypatch.setattr(fcntl, "flock", raising(524))
    elif fault == "another's file":
        (tmp_path / ".writer").write_text("process 1 on a host")
        monkeypatch.setattr(os, "open", open_as_another_user)
    else:
        monkeypatch.setattr(Disk, "read_into", read_as_smb)
    checkpoint.save({"value": 1}, tmp_path, step=1)
    assert os.listdir(tmp_path) == ["step-1"]


@on_ranks(0)
def test_a_lock_dies_with_its_process_though_a_forked_child_lives(tmp_path):
    patch.object(writer_lock, "WAIT_SECONDS", 5).start()
    reading, writing = os.pipe()
    if not (writer := os.fork()):
        writer_lock.WriterLock(tmp_path / ".writer")
        if not os.fork():
            os.close(writing)
            os.read(reading, 1)  # until the test ends
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(writer, 0)
    assert checkpoint.save({"value": 1}, tmp_path, step=1).exists()
    os.close(writing)


@on_ranks(0)
def test_a_forked_child_can_save_in_the_background_too(tmp_path):
    checkpoint.async_save({"value": 1}, tmp_path, step=1).result()
    if not (child := os.fork()):
        try:
            checkpoint.async_save({"value": 2}, tmp_path, step=2).result(20)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert checkpoint.latest(tmp_path).name == "step-2"
