"""`stream()` gives a folder export's keys and values, and leaves no rank waiting."""

import itertools
import math
import subprocess
import sys
import warnings
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

from accelerator import on_an_accelerator, sharded_on
from fsdp_ema import EMA, EMAError
from fsdp_ema._export import all_gather
from layouts import LAYOUTS
from models import Net, follow, mesh, shard, sharded_net
from ranks import barrier, on_shared_ranks, rank
from reference import Reference, assert_close, assert_same
from spies import Operations


def small_batches():
    patch.object(all_gather, "HOST_BATCH_BYTES", 100).start()
    patch.object(all_gather, "DEVICE_BATCH_BYTES", 100).start()


def averaged(model):
    ema, reference = EMA(model, 0.5), Reference(model, 0.5)
    follow(model, range(2), ema, reference)
    return ema, reference


@on_shared_ranks(0, 3)
def test_it_gives_whole_tensors_as_its_specs_say_and_the_average_of_each_moment():
    ema, reference = averaged(model := sharded_net())
    stream = ema.stream()
    for step in (2, 3):
        items = list(stream)
        assert [(name, each.shape, each.dtype) for name, each in items] == list(stream.specs)
        assert_close(dict(items), reference.state())
        for _, tensor in items:
            tensor.zero_()  # they are the caller's own
        follow(model, [step], ema, reference)
    options = {"dtype": torch.bfloat16, "tracked_only": True}
    renamed = ema.stream(transform=lambda state: {"w": state["gate.weight"]}, **options)
    assert_same(dict(renamed), {"w": reference.average["gate.weight"].bfloat16()})


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@on_shared_ranks(4)
def test_every_layout_in_small_batches_to_all_ranks_or_to_the_first(as_on_a_gpu):
    warnings.simplefilter("error", FutureWarning)  # such as torch's, of a renamed collective
    if as_on_a_gpu:
        patch.object(all_gather, "ALL_TO_ALL_DEVICES", ()).start()
    follow(plain := Net(), range(2), expected := EMA(plain, 0.5))
    expected = plain.state_dict() | expected.weights()
    small_batches()
    for layout in ["hsdp", "fsdp_tp", "shard_1", "experts"]:
        follow(model := LAYOUTS[layout](Net()), range(2), ema := EMA(model, 0.5))
        assert_same(dict(ema.stream()), expected)
        assert_same(dict(ema.stream(rank0_only=True)), {} if rank() else expected)


@on_shared_ranks(2)
def test_it_has_the_keys_that_the_models_library_publishes(tmp_path):
    from test_parity import MODELS  # here, so that this file's GPU tests need no model library

    for name in ("mixtral", "llava", "llama", "lora"):
        model = fully_shard(MODELS[name](), mesh=mesh())
        follow(model, range(2), ema := EMA(model, 0.5))
        (file,) = ema.export(tmp_path / name).glob("*.safetensors")
        items = list(stream := ema.stream())
        assert_same(dict(items), load_file(file))
        assert [key for key, _ in items] == [spec.name for spec in stream.specs]


@on_shared_ranks(3)
def test_a_loop_that_is_left_early_leaves_no_rank_waiting():
    small_batches()
    ema, reference = averaged(sharded_net())
    stream = ema.stream()
    for _ in ema.stream(rank0_only=True):
        break
    barrier()
    held = iter(stream)
    next(held)
    if rank() == 1:
        del held  # the others still hold theirs, and stand still
    barrier()
    assert ema.health()["ema/finite"]
    if rank() == 1:
        list(itertools.islice(stream, 2))
    else:
        with pytest.raises(EMAError, match="ended before all of the average"):
            list(held)
        with pytest.raises(EMAError, match="another rank left its loop"):
            list(stream)
    assert_close(dict(stream), reference.state())


@on_shared_ranks(2)
def test_what_would_give_mixed_or_bad_weights_is_refused():
    ema, _ = averaged(model := sharded_net())
    stream = ema.stream()
    with pytest.raises(EMAError, match="updated, reset or loaded in the middle"):
        for _ in stream:
            ema.update()
    model.double()
    with pytest.raises(EMAError, match=r"Call stream\(\) again"):
        list(stream)
    ema.weights()["gate.bias"].fill_(math.nan)
    with pytest.raises(EMAError, match=r"gate\.bias is not finite"):
        next(iter(ema.stream()))


@on_shared_ranks(2)
def test_a_block_that_raises_on_one_rank_tells_the_others_at_once():
    small_batches()
    ema, reference = averaged(sharded_net())
    with (
        pytest.raises(KeyError if rank() else EMAError) as caught,
        ema.stream() as pairs,
    ):
        for _ in pairs:
            if rank():
                raise KeyError("the engine has failed")
    barrier()  # `caught` still holds the frames, and so the iterator
    assert caught.match("the engine has failed" if rank() else "another rank left its loop")
    with ema.stream() as pairs:
        assert_close(dict(pairs), reference.state())


@pytest.mark.parametrize("rank0_only", [False, True])
@on_shared_ranks(3)
def test_it_sends_with_collectives_alone_and_fewer_than_one_for_each_tensor(rank0_only):
    model = shard(nn.ParameterList(torch.rand(7, 5) for _ in range(40)))
    patch.object(all_gather, "HOST_BATCH_BYTES", 1400).start()
    stream = EMA(model).stream(rank0_only=rank0_only)
    with Operations() as seen, stream as pairs:
        before = len(seen.names)
        assert len(list(pairs)) == (0 if rank0_only and rank() else 40)
    sent = Counter(name for name in seen.names[before:] if "c10d" in name)
    # Each batch has one exchange, and one vote on whether all ranks go on.
    assert sent.keys() == {"c10d.alltoall_base_.default", "c10d.allreduce_.default"}
    assert sent.total() < 12


def test_an_iterator_that_is_unfinished_at_exit_does_no_harm(tmp_path):
    (script := tmp_path / "train.py").write_text(
        """
import torch, torch.distributed as dist, fsdp_ema
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
ema = fsdp_ema.EMA(fully_shard(torch.nn.Linear(4, 4)))
next(held := iter(ema.stream()))
"""
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run([*command, script], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("offloaded", [False, True])
@on_an_accelerator
def test_the_tensors_come_on_the_models_device(kind, offloaded):
    model = sharded_on(kind, Net(), offloaded)
    ema, reference = EMA(model, 0.5, "cpu"), Reference(model, 0.5)
    follow(model, range(2), ema, reference)
    weights = dict(ema.stream())
    assert {tensor.device.type for tensor in weights.values()} == {kind}
    assert_close(weights, reference.state())


@pytest.mark.parametrize("change", [EMA.reset, lambda ema: ema.load_weights(Net(1).state_dict())])
def test_a_reset_or_a_load_inside_the_loop_is_refused(change):
    follow(model := Net(), range(4), ema := EMA(model, 0.5))
    with pytest.raises(EMAError, match="in the middle of a stream"):
        for _ in ema.stream():
            change(ema)
