"""A fault on one rank raises on all, changes nothing, and lets training go on."""

import json
import os
import resource
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from torch import nn

from fsdp_ema import EMA, EMAError, checkpoint
from models import Net, adam, follow, full_state, shard, sharded_net, train, whole
from ranks import barrier, on_ranks, on_shared_ranks, rank, world_size
from reference import assert_same, files
from spies import held_writes


class Job:
    def __init__(self, model=None):
        self.model = sharded_net() if model is None else shard(model)
        self.optimizer, self.ema = adam(self.model), EMA(self.model, 0.5)
        self.state = full_state(self.model, self.optimizer, self.ema)

    def step(self):
        train(self.model, self.optimizer, [self.ema.step], self.ema.update)
        return self

    def memory(self):
        moments = self.optimizer.state.values()
        groups = [self.model, self.ema.weights(), *moments]
        return {f"{i}.{k}": v for i, group in enumerate(groups) for k, v in whole(group).items()}

    @contextmanager
    def refused(self, words, folder):
        barrier()
        memory, disk, metrics = self.memory(), files(folder), self.ema.metrics()
        with pytest.raises(EMAError, match=words):
            yield
        assert (files(folder), self.ema.metrics()) == (disk, metrics)
        assert_same(self.memory(), memory)
        self.step()


@contextmanager
def full_disk(on_rank):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank() == on_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def enter_own_folder(parent):
    """A relative path then means other files on each rank."""
    folder = parent / f"rank{rank()}"
    folder.mkdir()
    os.chdir(folder)


@pytest.mark.parametrize("failing", [0, 1])
@on_shared_ranks(2)
def test_a_full_disk(failing, tmp_path):
    job = Job().step()
    checkpoint.save(job.state, tmp_path, step=1)
    for step in (1, 2):
        with job.refused(f"File too large.*rank {failing}", tmp_path), full_disk(failing):
            checkpoint.save(job.state, tmp_path, step=step, keep=1)
    assert checkpoint.save(job.state, tmp_path, step=3) == checkpoint.latest(tmp_path)


@pytest.mark.parametrize("failing", [0, 1])
@on_shared_ranks(2)
def test_a_path_that_cannot_be_written(failing, tmp_path):
    job = Job()
    enter_own_folder(tmp_path)
    Path("runs").touch() if rank() == failing else Path("runs").mkdir()
    with job.refused(f"(Not a directory|File exists).*rank {failing}", tmp_path):
        checkpoint.save(job.state, "runs", step=1)


@on_shared_ranks(2)
def test_a_file_system_that_the_ranks_do_not_share(tmp_path):
    enter_own_folder(tmp_path)
    with pytest.raises(EMAError, match="all ranks share"):
        checkpoint.save(Job().state, "runs", step=1)
    assert checkpoint.latest("runs") is None


@on_shared_ranks(2)
def test_ranks_that_disagree(tmp_path):
    job = Job()
    with pytest.raises(ValueError, match="step is 0 on rank 0 but 1 on rank 1"):
        checkpoint.save(job.state, tmp_path, step=rank())
    if rank() == 0:
        job.ema.update()
    with job.refused("update.* on every rank", tmp_path):
        checkpoint.save(job.state, tmp_path, step=0)


def flip_a_value(folder):
    data = bytearray((folder / "__1_0.distcp").read_bytes())
    data[data.rindex(Net().gate.weight.new_full((4,), 7).numpy().tobytes())] ^= 1
    (folder / "__1_0.distcp").write_bytes(data)


def raise_the_format(folder):
    record = json.loads((folder / "fsdp_ema.json").read_text())
    (folder / "fsdp_ema.json").write_text(json.dumps({**record, "format": 4}))


def truncate_without_manifest(folder):
    (folder / "fsdp_ema.json").unlink()
    os.truncate(folder / "__1_0.distcp", 2000)


DAMAGES = {
    "truncated": lambda folder: os.truncate(folder / "__1_0.distcp", 2000),
    "truncated: it has 2,000": truncate_without_manifest,
    "distcp is missing": lambda folder: (folder / "__0_0.distcp").unlink(),
    "metadata is missing": lambda folder: (folder / ".metadata").unlink(),
    "json is damaged": lambda folder: os.truncate(folder / "fsdp_ema.json", 20),
    r"checksum of model\.norm\.bias": flip_a_value,
    "not a checkpoint": lambda folder: (shutil.rmtree(folder), folder.mkdir()),
    "does not exist": shutil.rmtree,
    "format 3": raise_the_format,
}


@pytest.mark.parametrize("words", DAMAGES)
@on_shared_ranks(2)
def test_a_checkpoint_that_is_damaged_for_one_rank(words, tmp_path):
    job = Job().step()
    nn.init.constant_(job.model.norm.bias, 7)
    path = checkpoint.save(job.state, tmp_path, step=1)
    enter_own_folder(tmp_path)
    shutil.copytree(path, "copy")
    if rank() == 1:
        DAMAGES[words](Path("copy"))
    # Rank 0 lists the folder for all, so rank 1 finds these two out when it reads.
    words = {"truncated": "ended after", "distcp is missing": "went away"}.get(words, words)
    with job.step().refused(f"{words}.*rank 1", tmp_path):
        checkpoint.load(job.state, "copy")


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        ("model", "fewer", r"lacks model\.blocks\.2"),
        ("model", "more", r"has model\.blocks\.3.*model lacks"),
        ("model", "wider", r"gate\.weight has shape \(2, 8\)"),
        ("ema", "fewer", r"lacks blocks\.2"),
        ("ema", "more", r"has .*blocks\.3.*does not track"),
        ("ema", "wider", r"gate\.weight has shape \(2, 8\)"),
    ],
)
@on_shared_ranks(2)
def test_another_models_checkpoint(key, change, words, tmp_path):
    other = Net(blocks={"fewer": 2, "more": 4, "wider": 3}[change])
    if change == "wider":
        other.gate = nn.Linear(8, 2)
    job = Job().step()
    path = checkpoint.save({**job.state, key: Job(other).state[key]}, tmp_path, step=1)
    with job.step().refused(words, tmp_path):
        checkpoint.load(job.state, path)


def test_latest_passes_over_damage_but_never_starts_afresh_or_skips_a_newer_format(tmp_path):
    first, second = (checkpoint.save({"a": step}, tmp_path, step=step) for step in (1, 2))
    (second / "__0_0.distcp").unlink()
    with pytest.warns(UserWarning, match="step-2.*missing"):
        assert checkpoint.latest(tmp_path) == first
    checkpoint.save({"a": 3}, tmp_path, step=3, keep=2)
    shutil.rmtree(tmp_path / "step-3")
    os.truncate(first / ".metadata", 5)
    with pytest.raises(EMAError, match=r"Every checkpoint .* is damaged"):
        checkpoint.latest(tmp_path)
    raise_the_format(second)
    with pytest.raises(EMAError, match="Upgrade"):
        checkpoint.latest(tmp_path)


@on_ranks(0, 2)
def test_async_saves_store_the_state_at_the_call_and_keep_their_order(tmp_path):
    job = Job()
    state, futures, memories = {**job.state, "notes": []}, [], []
    gate = held_writes()
    root = tmp_path / str(world_size())
    for step in (9, 4):
        memories.append(job.step().memory())
        state["notes"].append(step)
        futures.append(checkpoint.async_save(state, root, step=step))
    job.step()
    assert not any(future.done() or future.cancel() for future in futures)
    gate.set()
    for _ in range(5):
        job.step()
    paths = [future.result() for future in futures]
    assert checkpoint.latest(root) == paths[1] == root / "step-4"
    for path, memory, notes in zip(paths, memories, ([9], [9, 4]), strict=True):
        checkpoint.load(state, path)
        assert_same(job.memory(), memory)
        assert state["notes"] == notes


@on_ranks(2)
def test_a_save_waits_for_those_in_the_background(tmp_path):
    gate = held_writes()
    future = checkpoint.async_save({"a": 2}, tmp_path, step=2)
    threading.Timer(0.3, gate.set).start()
    checkpoint.save({"a": 3}, tmp_path, step=3, keep=1)
    assert future.done() and future.result() == tmp_path / "step-2"
    assert os.listdir(tmp_path) == ["step-3"]


@on_shared_ranks(2)
def test_an_async_failure_reaches_every_rank_through_the_future(tmp_path):
    job = Job().step()
    checkpoint.async_save(job.state, tmp_path, step=0).result()  # connecting writes a file too
    with job.refused("File too large.*rank 1", tmp_path), full_disk(on_rank=1):
        raise checkpoint.async_save(job.state, tmp_path, step=1).exception()
    follow(job.model, [0], job.ema)
    assert checkpoint.async_save(job.state, tmp_path, step=2).result() == tmp_path / "step-2"


def test_a_search_by_tag_does_not_call_the_untagged_checkpoints_damaged(tmp_path):
    best = checkpoint.save({"step": 1}, tmp_path, step=1, tag="best")
    last = checkpoint.save({"step": 2}, tmp_path, step=2)
    (best / ".metadata").unlink()
    with pytest.raises(EMAError, match=r"No complete checkpoint .* has the tag 'best'"):
        checkpoint.latest(tmp_path, tag="best")
    assert checkpoint.latest(tmp_path) == last
