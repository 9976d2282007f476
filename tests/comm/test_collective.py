"""Talking between ranks: who takes part, who is missing, and ranks that disagree."""

import os
import resource
import signal
import sys
import threading
import time
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fsdp_ema import EMA, EMAError, checkpoint
from fsdp_ema._comm import collective, connection, ranks
from fsdp_ema._core.torch import tensors
from fsdp_ema._storage import disk
from fsdp_ema.posthoc import PostHocEMA
from models import Net, adam, follow, shard, sharded_net, train
from ranks import CONTEXT, barrier, on_ranks, rank, run
from reference import Reference, assert_close, assert_same, files
from spies import held_writes


def averaged(**options):
    model = sharded_net(**options)
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    follow(model, range(2), ema, reference)
    return model, ema, reference.state()


def impatient():
    return dist.new_group(timeout=timedelta(seconds=2))


@on_ranks(3)
def test_only_the_ranks_of_a_group_make_the_calls_and_its_first_writes(tmp_path):
    group = dist.new_group([1, 2])
    if rank() == 0:
        with pytest.raises(ValueError, match="a group that this rank is in"):
            EMA(Net()).export(tmp_path / "no.pt", process_group=group)
        return
    model, ema, expected = averaged(mesh=DeviceMesh.from_group(group, "cpu"))
    among = {"process_group": group}
    assert_close(load_file(ema.export(tmp_path / "a.safetensors", **among)), expected)
    checkpoint.async_save({"ema": ema}, tmp_path, step=2, **among).result()
    loaded, plain = EMA(model, 0.5, mode="full"), Net(1)
    assert checkpoint.resume({"ema": loaded}, tmp_path, **among) == 2
    assert_same(loaded.weights(**among), ema.weights())
    ema.copy_to(plain, **among)
    assert_close(plain, expected)
    assert ema.health(**among)["ema/finite"] and not checkpoint.StopSignal().requested(**among)
    posthoc = PostHocEMA(model, tmp_path / "snapshots", snapshot_every=1, **among)
    follow(model, range(2), posthoc)
    assert_close(posthoc.synthesize(0.1).weights(), posthoc.emas[0.1].weights())


@pytest.mark.parametrize("connected", [False, True])
@on_ranks(2)
def test_a_call_on_one_rank_only_says_so_and_later_calls_work(connected, tmp_path):
    (_, ema, expected), group = averaged(), impatient()
    if connected:
        ema.health(process_group=group)
    if rank() == 0:
        with pytest.raises(EMAError, match=r"EMA\.export\(\) was called.*2 s.*every rank must"):
            ema.export(tmp_path / "a.safetensors", process_group=group)
    barrier()
    assert not files(tmp_path)
    barrier()
    assert_close(load_file(ema.export(tmp_path / "a.safetensors", process_group=group)), expected)


@on_ranks(2)
def test_ranks_in_different_calls_all_raise(tmp_path):
    _, ema, _ = averaged()
    with pytest.raises(
        EMAError, match=r"called EMA\.export\(\), but rank 1 called checkpoint\.save"
    ):
        checkpoint.save({"ema": ema}, tmp_path, step=0) if rank() else ema.export(tmp_path / "a")
    assert ema.health()["ema/finite"]


@on_ranks(2)
def test_a_write_may_take_longer_than_the_training_groups_timeout(tmp_path):
    (_, ema, expected), group = averaged(), impatient()
    publish = disk.publish
    patch.object(disk, "publish", lambda *args: (time.sleep(3), publish(*args))).start()
    assert_close(load_file(ema.export(tmp_path / "a.safetensors", process_group=group)), expected)


@pytest.mark.parametrize("failing", [0, 1])
@on_ranks(2)
def test_a_rank_that_cannot_allocate_in_an_export_makes_all_raise(failing, tmp_path):
    _, ema, expected = averaged()
    allocate = tensors.host_buffer

    def allocate_too_much(*_):
        return allocate([1 << 60], torch.uint8)

    with (
        patch.object(tensors, "host_buffer", allocate_too_much if rank() == failing else allocate),
        pytest.raises(EMAError, match=f"MemoryError.*rank {failing}"),
    ):
        ema.export(tmp_path / "a.safetensors")
    assert not files(tmp_path)
    assert_close(load_file(ema.export(tmp_path / "a.safetensors")), expected)


@on_ranks(2)
def test_where_gloo_cannot_connect_every_rank_names_the_setting_and_a_later_call_works(tmp_path):
    _, ema, expected = averaged()
    if rank() == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with (
        patch.object(connection, "CONNECT_TIMEOUT", timedelta(seconds=0.2)),
        pytest.raises(EMAError, match=r"gloo cannot connect.*GLOO_SOCKET_IFNAME"),
    ):
        checkpoint.save({"ema": ema}, tmp_path, step=0)
    assert not files(tmp_path)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    assert_close(load_file(ema.export(tmp_path / "a.safetensors")), expected)


@on_ranks(2)
def test_background_work_outlasts_the_process_group(tmp_path):
    model, ema, expected = averaged()
    checkpoint.async_save({"ema": ema}, tmp_path, step=1, keep=1).result()
    gate = held_writes()
    saved = checkpoint.async_save({"ema": ema, "model": model}, tmp_path, step=2, keep=1)
    exported = ema.async_export(tmp_path / "a.safetensors")
    dist.destroy_process_group()
    gate.set()
    assert_close(load_file(exported.result()), expected)
    assert sorted(os.listdir(tmp_path)) == ["a.safetensors", saved.result().name]
    plain = EMA(Net(1), 0.5)
    assert checkpoint.resume({"ema": plain}, tmp_path) == 2
    assert_close(plain.weights(), {name: expected[name] for name in plain.weights()})


@on_ranks(0)
def test_ctrl_c_while_a_save_waits_leaves_the_pending_one_to_finish(tmp_path):
    gate = held_writes()
    pending = checkpoint.async_save({"value": 1}, tmp_path, step=1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    main = threading.main_thread().ident
    threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        checkpoint.save({"value": 2}, tmp_path, step=2)
    threading.Timer(0.2, gate.set).start()
    for step, path in ((2, checkpoint.save({"value": 2}, tmp_path, step=2)), (1, pending.result())):
        checkpoint.load(state := {"value": 0}, path)
        assert state == {"value": step}


@on_ranks(2)
def test_a_rank_that_is_interrupted_in_a_call_does_not_leave_the_others_waiting(tmp_path):
    model, ema, expected = averaged()

    def interrupt(state):
        if rank() == 1:
            raise KeyboardInterrupt
        return state

    with pytest.raises(KeyboardInterrupt if rank() else EMAError):
        ema.export(tmp_path / "a.safetensors", transform=interrupt)
    assert_close(load_file(ema.export(tmp_path / "a.safetensors")), expected)
    train(model, adam(model), [0], ema.update)


@pytest.mark.parametrize("alone", [0, 1])
@on_ranks(2)
def test_a_refusal_on_one_rank_alone_does_not_leave_the_others_waiting(alone):
    patch.object(connection, "REFUSAL_TIMEOUT", timedelta(seconds=0.2)).start()
    with pytest.raises(EMAError, match="alone" if rank() == alone else "Lost contact"):  # noqa: SIM117
        with collective.call("a call", None) as ranks:
            if rank() == alone:
                raise EMAError("alone")
            ranks.any(False)
    assert averaged()[1].health()["ema/finite"]


def more_updates(model):
    ema = EMA(model, 0.5, mode="full")
    follow(model, range(1 if rank() else 10), ema)
    return ema


def one_reset(model):
    ema = EMA(model, 0.5, mode="full")
    follow(model, range(2), ema)
    if rank():
        ema.reset()
    return ema


def one_frozen(model):
    model.gate.requires_grad_(not rank())
    return EMA(model, mode="full")


@on_ranks(2)
def test_no_reader_takes_shards_of_different_averages(tmp_path):
    for make, words in [
        (more_updates, "step of the average .* is 10 on rank 0 but 1 on rank 1"),
        (one_reset, "last reset"),
        (lambda model: EMA(model, 0.5 + rank() / 4, mode="full"), r"schedule.*0\.5.*0\.75"),
        (one_frozen, r"tracks gate\.weight, gate\.bias on only some"),
    ]:
        ema, plain = make(sharded_net()), Net(1)
        for call, *arguments in [
            (ema.export, tmp_path / "a.pt"),
            (ema.async_export, tmp_path / "a.pt"),
            (ema.copy_to, plain),
            (ema.state_dict,),
            (ema.weights,),
            (ema.health,),
            (lambda state: checkpoint.save(state, tmp_path, step=0), {"ema": ema}),
        ]:
            with pytest.raises(EMAError, match=words):
                call(*arguments)
        assert_same(plain, Net(1))
    assert not files(tmp_path)


@on_ranks(0, 2)
def test_a_filter_that_matches_on_no_stage_is_refused_at_the_first_collective_call(tmp_path):
    ema = EMA([sharded_net()], include="wieght")
    with pytest.raises(ValueError, match="include='wieght' matches no"):
        checkpoint.save({"ema": ema}, tmp_path, step=0)
    with pytest.raises(ValueError, match="include='wieght' matches no"):
        ema.export(tmp_path / "a.pt")


def traffic(tmp_path):
    """The bytes of Python values that this rank sends and receives in a save, load and export."""
    model = shard(nn.ParameterList(torch.zeros(8) for _ in range(200)))
    state, sizes = {"model": model, "ema": EMA(model)}, []
    pack, unpack = ranks._pack, ranks._unpack

    def pack_and_count(value):
        sizes.append(len(data := pack(value)))
        return data

    def unpack_and_count(data):
        sizes.append(len(data))
        return unpack(data)

    patch.object(ranks, "_pack", pack_and_count).start()
    patch.object(ranks, "_unpack", unpack_and_count).start()
    checkpoint.load(state, checkpoint.save(state, tmp_path, step=0))
    state["ema"].export(tmp_path / "a.safetensors")
    return sum(sizes)


def test_a_ranks_traffic_does_not_grow_with_the_world_size(tmp_path):
    few, many = (run(world, traffic, tmp_path)[1] for world in (2, 4))
    assert many < 1.05 * few


@on_ranks(2)
def test_asking_for_a_stop_does_not_wait_for_a_rank_that_is_a_step_behind():
    stop = checkpoint.StopSignal()
    assert not stop.requested()
    if rank() == 0:
        assert not stop.requested()
    barrier()  # rank 1 has not asked again yet
    if rank() == 1:
        signal.raise_signal(signal.SIGTERM)
        assert not stop.requested()
    assert stop.requested()


@pytest.mark.parametrize("can_be_raised", [True, False])
@on_ranks(2)
def test_too_few_file_descriptors_are_raised_or_named_before_gloo_connects(can_be_raised, tmp_path):
    few = len(os.listdir("/dev/fd")) + 20
    if rank() == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (few, 1000 if can_be_raised else few))
    if can_be_raised:
        assert checkpoint.async_save({"a": 1}, tmp_path, step=1).result().name == "step-1"
        return
    with pytest.raises(EMAError, match="ulimit -n"):
        checkpoint.save({"a": 1}, tmp_path, step=1)


def survive_a_dead_rank(index, folder, with_a_worker, results):
    store, timeout = f"file://{folder}/store", timedelta(seconds=100)
    dist.init_process_group("gloo", store, timeout, world_size=3, rank=index)
    checkpoint.save({"a": 1}, folder, step=1)
    if index == 2:
        if with_a_worker and os.fork() == 0:  # as a data loader's, it outlives its parent
            (folder / "worker").write_text(str(os.getpid()))
            time.sleep(100)
        os.kill(os.getpid(), signal.SIGKILL)
    while index == 0 and not (folder / "seen").exists():  # so that rank 1 notices first
        time.sleep(0.01)
    threading.Timer(1, (folder / "seen").touch).start()
    with pytest.raises(EMAError, match="other ranks have ended"):
        checkpoint.save({"a": 1}, folder, step=2)
    results.put(index)


@pytest.mark.parametrize("with_a_worker", [False, True])
def test_all_survivors_raise_without_waiting_for_a_rank_that_died(with_a_worker, tmp_path):
    results = CONTEXT.Queue()
    given = tmp_path, with_a_worker, results
    processes = [CONTEXT.Process(target=survive_a_dead_rank, args=(n, *given)) for n in range(3)]
    try:
        for process in processes:
            process.start()
        assert {results.get(timeout=50), results.get(timeout=50)} == {0, 1}
    finally:
        for process in processes:
            process.kill()
        if (tmp_path / "worker").exists():
            os.kill(int((tmp_path / "worker").read_text()), signal.SIGKILL)


@on_ranks(2)
def test_connecting_sets_one_variable_and_leaves_the_rest_of_the_environment_alone():
    changed, before = [], dict(os.environ)

    def note(event, args):
        if event in ("os.putenv", "os.unsetenv"):
            changed.append(os.fsdecode(args[0]))

    ema = EMA(torch.nn.Linear(1, 1))
    sys.addaudithook(note)
    ema.health()
    assert changed == ["TORCH_GLOO_LAZY_INIT"] * 2 and dict(os.environ) == before
