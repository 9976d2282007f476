"""Whenever a writer dies, what is on the disk is whole."""

import itertools
import os
import signal
from pathlib import Path

import pytest

import kills
from ranks import on_ranks


@pytest.mark.parametrize("seed", range(10))
def test_a_seeded_kill_of_one_rank_or_all(seed, tmp_path):
    kills.trial(kills.Kill.draw(seed), tmp_path)


@pytest.mark.parametrize(
    ("work", "version"),
    [
        ("overwrite", 2),
        ("prune", 2),
        ("export_file", 2),
        *(("export_folder", v) for v in (2, 3, 4)),
    ],
)
@on_ranks(0)
def test_a_kill_before_each_file_operation(work, version, tmp_path):
    for event in itertools.count(1):
        job = kills.Job(work, tmp_path / str(event))
        job.write(version - 1)
        if not (child := os.fork()):
            kills.die_at(event, job.folder)
            job.write(version)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        kills.check(job, version - 1)
        if status == 0:
            break
    assert event > 5


@pytest.mark.parametrize("work", ["overwrite", "export_file", "export_folder"])
def test_data_is_flushed_before_it_is_published_and_its_name_after(work, tmp_path, monkeypatch):
    flushed, published, unflushed_names = set(), [], set()
    fsync, replace = os.fsync, os.replace

    def recording_fsync(descriptor):
        fsync(descriptor)
        flushed.add(os.fstat(descriptor).st_ino)
        unflushed_names.discard(os.fstat(descriptor).st_ino)

    def checking_replace(source, name):
        source = Path(source)
        assert {path.stat().st_ino for path in (source, *source.rglob("*"))} <= flushed
        replace(source, name)
        published.append(name)
        unflushed_names.add(Path(name).parent.stat().st_ino)

    monkeypatch.setattr(os, "fsync", recording_fsync)
    monkeypatch.setattr(os, "replace", checking_replace)
    job = kills.Job(work, tmp_path)
    for version in (1, 2):
        flushed.clear()
        job.write(version)
        assert len(published) >= version and not unflushed_names
