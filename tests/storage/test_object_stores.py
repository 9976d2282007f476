"""Checkpoints, snapshots and exports in an object store: s3fs, and moto's server on loopback."""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from unittest.mock import patch

import fsspec
import pytest
import s3fs
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load
from torch import nn

import kills
import s3_server
from fsdp_ema import EMA, EMAError, checkpoint, cli
from fsdp_ema._storage import filesystem, object_store
from fsdp_ema._storage.s3 import S3
from fsdp_ema.checkpoint._format import filling, manifest
from fsdp_ema.posthoc import PostHocEMA
from models import Net, adam, follow, full_state, shard, sharded_net, train, whole
from overtaking import check_overtaking_at_each_change
from ranks import barrier, on_ranks, rank, run
from reference import assert_close, assert_same


def client():
    return fsspec.filesystem("s3", use_listings_cache=False)


def names_in(url):
    return sorted(name.rpartition("/")[2] for name in client().ls(url))


def leg(server, root, until):
    server.configure()
    tempfile.tempdir = "/nowhere"  # nothing is staged on the local disk
    model = sharded_net(seed=until)
    ema, posthoc = EMA(model, 0.5), PostHocEMA(model, f"{root}/snapshots", snapshot_every=2)
    state = {"model": model, "ema": ema, "posthoc": posthoc}
    for step in range(checkpoint.resume(state, root) + 1, until + 1):
        follow(model, [step], ema, posthoc)
        tag = "first" if step == 1 else None
        path = checkpoint.async_save(state, root, step=step, keep=1, tag=tag).result()
    assert str(path) == str(checkpoint.latest(root)) == f"{root}/step-{until}"
    checkpoint.load(state, path)
    ema.export(f"{root}/ema.safetensors")
    posthoc.synthesize(0.1).export(f"{root}/posthoc.safetensors")


@pytest.mark.filterwarnings("ignore:The fit for")
def test_a_run_resumes_on_other_ranks_and_every_command_takes_its_urls(server, bucket, capsys):
    root, before = f"{bucket}/run", len(server.requests())
    run(2, leg, server, root, 2)
    run(3, leg, server, root, 4)
    assert all(request.endswith(" -") for request in server.requests()[before:])  # no copies
    expected = ".catalog.json ema.safetensors posthoc.safetensors snapshots step-1 step-4"
    assert names_in(root) == expected.split()
    follow(plain := Net(seed=2), range(1, 5), ema := EMA(plain, 0.5))
    exported = load(client().cat(f"{root}/ema.safetensors"))
    assert_same(exported, whole(plain) | ema.weights())
    assert str(checkpoint.latest(root, tag="first")) == f"{root}/step-1"

    for command, out, same in [
        (f"export {root} {bucket}/out", "out/model", "ema"),
        (f"merge {root}/ema.safetensors {bucket}/out --out {bucket}/m.safetensors", "m", "ema"),
        (f"posthoc {root}/snapshots --sigma-rel .1 --out {bucket}/p.safetensors", "p", "posthoc"),
    ]:
        assert cli.main(command.split()) == 0, capsys.readouterr()
        ours, runs = f"{bucket}/{out}.safetensors", f"{root}/{same}.safetensors"
        assert_same(load(client().cat(ours)), load(client().cat(runs)))
    assert cli.main(["inspect", root]) == cli.main(["verify", root]) == 0


def test_a_step_is_replaced_whole_keeps_the_users_files_and_opens_with_dcp(bucket):
    first = checkpoint.save({"value": torch.ones(2)}, bucket, step=1)
    EMA(Net()).export(first / "a.pt")
    for value in (2, 3):
        checkpoint.save({"value": torch.full((2,), value * 1.0)}, bucket, step=1)
    dcp.load(state := {"value": torch.zeros(2)}, checkpoint_id=str(first))
    assert state["value"].tolist() == [3, 3]
    kinds = [name.rpartition(".")[2] for name in names_in(str(first))]
    assert len(kinds) == 5 and {"pt", "distcp", "json", "metadata"} < set(kinds)
    client().pipe(f"{bucket}/step-2/mine.txt", b"mine")
    with pytest.raises(EMAError, match="not written by"):
        checkpoint.save(state, bucket, step=2)


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_damage_and_divergence_are_passed_over_as_on_a_disk(bucket):
    state = {"model": (model := nn.Linear(2, 2))}
    for step, value in enumerate([1, 2, math.nan], 1):
        nn.init.constant_(model.weight, value)
        checkpoint.save(state, bucket, step=step, keep=3)
    (file,) = client().glob(f"{bucket}/step-2/*.distcp")
    client().pipe(file, client().cat(file)[::-1])
    with pytest.warns(UserWarning, match="checksum"):
        assert checkpoint.resume(state, bucket) == 1
    client().rm(f"{bucket}/step-1/fsdp_ema.json")
    with pytest.raises(EMAError, match="No checkpoint"):
        checkpoint.resume(state, bucket)


def requests_of(server, work):
    before = len(server.requests())
    work()
    return server.requests()[before:]


def test_requests_do_not_grow_with_the_number_of_tensors(server, bucket):
    def counts(tensors):
        model, root = nn.ParameterList(torch.ones(3) for _ in range(tensors)), f"{bucket}/{tensors}"
        optimizer = adam(model)
        sum(model).sum().backward(), optimizer.step()
        state = full_state(model, optimizer, EMA(model))
        works = [
            lambda: checkpoint.save(state, root, step=1, keep=1),
            lambda: checkpoint.save(state, root, step=2, keep=1),
            lambda: checkpoint.latest(root),
            lambda: checkpoint.resume(state, root),
        ]
        return [len(requests_of(server, work)) for work in works]

    few, many = counts(12), counts(120)
    assert few[:3] == many[:3] and many[2] <= 6 and many[3] <= few[3] + 2


def test_a_root_of_over_1000_checkpoints_takes_a_few_requests(server, bucket):
    real = checkpoint.save({"value": 1}, bucket, step=0)
    record = json.loads(client().cat(f"{real}/fsdp_ema.json"))
    del record["format"], record["crc32"]
    # They sort before the newest, which thus is on the second page of the listing.
    rows = {f"step-{n}": [-n, n, True, []] for n in range(1000, 2010)}
    client().pipe({f"{bucket}/{name}/fsdp_ema.json": manifest.encode(record) for name in rows})
    client().pipe(f"{bucket}/.catalog.json", json.dumps(rows).encode())
    save = requests_of(server, lambda: checkpoint.save({"value": 2}, bucket, step=9))
    assert str(checkpoint.latest(bucket)) == f"{bucket}/step-9"
    assert len(save) < 40 and len(requests_of(server, lambda: checkpoint.latest(bucket))) <= 7


@pytest.mark.parametrize(("room", "times"), [(1 << 30, 1), (0, 2)])
@on_ranks(2)
def test_a_rank_reads_its_own_bytes_once_where_memory_allows(server, bucket, room, times):
    server.configure()
    patch.object(filling, "KEPT_BYTES", room).start()
    model = shard(nn.Linear(200, 200))
    path = checkpoint.save({"model": model}, bucket, step=1)
    sizes = {n: size for n, size in filesystem.children(path).items() if n.endswith(".distcp")}
    seen = requests_of(
        server, lambda: (barrier(), checkpoint.load({"model": model}, path), barrier())
    )
    for name, size in sizes.items():
        ranges = [request.split()[3][6:].split("-") for request in seen if name in request]
        assert sum(int(end) + 1 - int(start) for start, end in ranges) == times * size


def test_a_large_file_goes_up_in_parts_and_a_killed_upload_is_cleared(server, bucket, monkeypatch):
    monkeypatch.setattr(object_store, "PART_BYTES", 5 << 20)
    ema, name = EMA(nn.ParameterList([torch.randn(3 << 20)])), bucket.removeprefix("s3://")
    for key in ("a.safetensors", "step-1/__0_0.dead.distcp", "mine"):
        client().call_s3("create_multipart_upload", Bucket=name, Key=key)
    client().pipe(f"{bucket}/.unfinished-step-1", b"")
    seen = requests_of(server, lambda: ema.export(f"{bucket}/a.safetensors"))
    assert sum("partNumber" in request for request in seen) > 1
    assert_same(load(client().cat(f"{bucket}/a.safetensors")), ema.weights())
    checkpoint.save({"value": 1}, bucket, step=2)
    assert [upload["Key"] for upload in client().list_multipart_uploads(name)] == ["mine"]


def test_an_export_over_a_folder_is_whole_or_refused(bucket):
    ema = EMA(model := Net(), 0.5)
    ema.export(f"{bucket}/one"), ema.export(f"{bucket}/many", max_shard_size="1KB")
    follow(model, [0], ema)
    ema.export(f"{bucket}/one")
    expected = whole(model) | whole(ema.weights())
    for folder, size in (("many", "1KB"), ("many", "1GB"), ("one", "1KB")):
        with pytest.raises(EMAError, match="cannot replace several files"):
            ema.export(f"{bucket}/{folder}", max_shard_size=size)
    checkpoint.save({"model": model, "ema": ema}, bucket, step=1)
    ema.weights()["gate.bias"].fill_(math.nan)
    with pytest.warns(UserWarning, match="not finite"):
        checkpoint.save({"model": model, "ema": ema}, bucket, step=2)
    assert cli.main(["export", bucket, f"{bucket}/one"]) == 1  # it fails half-way
    assert_same(load(client().cat(f"{bucket}/one/model.safetensors")), expected)
    assert not client().list_multipart_uploads(bucket.removeprefix("s3://"))


def test_an_export_that_another_job_has_just_finished_is_not_overwritten(bucket, monkeypatch):
    first, second = EMA(Net(1), 0.5), EMA(Net(2), 0.5)
    first.update(), second.update()
    folder, claim = f"{bucket}/many", S3.claim

    def claim_after_the_other_job(*args):
        monkeypatch.undo()
        first.export(folder, max_shard_size="1KB")
        return claim(*args)

    monkeypatch.setattr(S3, "claim", claim_after_the_other_job)
    with pytest.raises(EMAError, match="holds an export"):
        second.export(folder, max_shard_size="1KB")
    stored = {}
    for file in client().glob(f"{folder}/*.safetensors"):
        stored |= load(client().cat(file))
    assert_same({name: stored[name] for name in first.weights()}, first.weights())


def test_the_lock_of_a_job_that_was_killed_after_its_export_is_cleared(bucket):
    (ema := EMA(Net(), 0.5)).update()
    folder = str(ema.export(f"{bucket}/many", max_shard_size="1KB"))
    whole_export = names_in(folder)
    client().pipe(f"{folder}/.many.writer", b"process 1 on a host")
    with pytest.raises(EMAError, match="holds an export"):
        ema.export(folder, max_shard_size="1KB")
    assert names_in(folder) == whole_export


@on_ranks(2)
def test_each_failure_of_a_store_is_one_clear_error_with_no_secret(server, bucket):
    server.configure()
    logged = []
    logging.getLogger("fsdp_ema").addFilter(lambda record: logged.append(record.getMessage()))
    state = {"ema": (ema := EMA(sharded_net()))}
    for root, words in [
        ("s3://no-such-bucket/run", "bucket does not exist"),
        ("s3://denied/run", "Access Denied"),
        (bucket.replace("//", "//AKIA:t0p/s3cret@"), r"s3://\*\*\*@"),
    ]:
        for call in (
            lambda root: checkpoint.save(state, root, step=1),
            lambda root: checkpoint.async_save(state, root, step=1).result(),
            lambda root: checkpoint.resume(state, root),
            lambda root: ema.export(f"{root}/a.pt"),
            checkpoint.latest,
        ):
            with pytest.raises(EMAError, match=words) as caught:
                call(root)
            causes = traceback.format_exception(caught.value)
            assert "s3cret" not in "".join([*causes, *logged]) and "\n" not in str(caught.value)
    with pytest.raises(ValueError, match="fsspec's configuration") as caught:
        checkpoint.latest(f"{bucket}/run?token=s3cret")
    assert "s3cret" not in str(caught.value)
    sys.modules["gcsfs"] = None
    with pytest.raises(EMAError, match=r"fsdp-ema\[gcs\]"):
        checkpoint.save(state, "gs://bucket/run", step=1)


def save_while_the_server_goes_away(server):
    server.configure()
    import s3fs

    s3fs.S3FileSystem.retries = 1
    fsspec.config.conf["s3"]["config_kwargs"] = {"read_timeout": 0.5}
    model = sharded_net()
    optimizer, ema, create = adam(model), EMA(model, 0.5), filesystem.create
    state = full_state(model, optimizer, ema)
    if rank() == 0:
        client().mkdir("fragile")
    checkpoint.save(state, "s3://fragile", step=1)
    expected = whole(model)
    train(model, optimizer, [0], ema.update)

    def stop_the_server_and_create(*args):
        os.kill(server.pid, signal.SIGSTOP)
        return create(*args)

    with (
        patch.object(filesystem, "create", stop_the_server_and_create),
        pytest.raises(EMAError, match=r"Could not save s3://fragile/step-2.*timeout"),
    ):
        checkpoint.save(state, "s3://fragile", step=2, keep=1)
    barrier()
    os.kill(server.pid, signal.SIGCONT)
    fsspec.config.conf["s3"]["config_kwargs"] = {}
    assert checkpoint.resume(state, "s3://fragile") == 1
    assert_close(model, expected)
    checkpoint.save(state, "s3://fragile", step=3)
    assert names_in("s3://fragile") == [".catalog.json", "step-1", "step-3"]


def test_a_server_that_goes_away_during_a_save_leaves_the_earlier_checkpoints():
    with s3_server.running() as own:
        run(2, save_while_the_server_goes_away, own)


@pytest.mark.parametrize("seed", range(5))
def test_a_seeded_kill(seed, server, bucket, tmp_path):
    kills.trial(kills.Kill.draw(seed), tmp_path, bucket)


ENDS_AT_ONCE = """
import multiprocessing, sys, threading, time, torch
from unittest.mock import patch
from fsdp_ema import EMA, checkpoint
from fsdp_ema._storage import filesystem

def children(folder, real=filesystem.children):  # so that the writes begin after the program's end
    while threading.current_thread().name != "MainThread" and not threading._SHUTTING_DOWN:
        time.sleep(0.01)
    return real(folder)

patch.object(filesystem, "children", children).start()
ema = EMA(torch.nn.ParameterList([torch.arange(3.0)]))
checkpoint.async_save({"ema": ema}, sys.argv[1], step=1)
ema.async_export(f"{sys.argv[1]}/ema.safetensors")
worker = multiprocessing.get_context("fork").Process(daemon=True)
worker.start(), worker.join(60)
assert worker.exitcode == 0, "a forked worker waits for its parent's writes"
"""


def test_background_work_reaches_a_named_host_after_the_program_has_ended(server, bucket):
    """asyncio looks a name up on a thread pool, and Python closes all pools at its end."""
    settings = server.environment().items()
    named = {key: value.replace("127.0.0.1", "localhost") for key, value in settings}
    subprocess.run([sys.executable, "-c", ENDS_AT_ONCE, bucket], env=os.environ | named, check=True)
    assert checkpoint.latest(bucket).name == "step-1"
    assert load(client().cat(f"{bucket}/ema.safetensors"))["0"].tolist() == [0, 1, 2]


def test_the_parts_of_an_upload_are_of_one_size(bucket, monkeypatch):
    monkeypatch.setattr(object_store, "PART_BYTES", 5 << 20)
    sizes, call = [], s3fs.core.S3File._call_s3

    def measuring(self, method, *args, **options):
        sizes.extend([len(options["Body"])] if method == "upload_part" else [])
        return call(self, method, *args, **options)

    monkeypatch.setattr(s3fs.core.S3File, "_call_s3", measuring)
    checkpoint.save({"a": [torch.ones(n) for n in (900_000, 7, 2_100_000)]}, bucket, step=1)
    assert sizes[:-1] == [5 << 20] * 2 and sizes[-1] < 5 << 20


def test_a_delete_that_is_denied_gets_a_warning(bucket, monkeypatch):
    call = s3fs.S3FileSystem._call_s3

    async def denying(self, method, *args, **options):
        if method == "delete_object":
            raise PermissionError("Access Denied")
        if method == "delete_objects":  # as S3 does it: the request itself succeeds
            return {"Errors": [{"Code": "AccessDenied"}]}
        return await call(self, method, *args, **options)

    checkpoint.save({"a": 1}, bucket, step=1)
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", denying)
    with pytest.warns(UserWarning) as caught:
        checkpoint.save({"a": 2}, bucket, step=2, keep=1)
    assert any("Could not delete the old checkpoint" in str(each.message) for each in caught)
    with pytest.raises(OSError, match="Access Denied"):
        filesystem.remove(checkpoint.latest(bucket), ["fsdp_ema.json", ".metadata"])


@pytest.mark.parametrize("new_step", [1, 2], ids=["the old one's prey", "its step"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_save_stays_whole_wherever_the_job_that_it_overtook_was_paused(new_step, bucket):
    assert check_overtaking_at_each_change(S3, bucket, 2, new_step) > 8
