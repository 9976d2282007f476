"""The four rows of the device table, and what only a real device can show. One rank, NCCL."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

from fsdp_ema import EMA, checkpoint
from models import Net, adam, follow, full_state, mesh, outputs, plain_outputs, shard, train, whole
from ranks import on_ranks
from reference import Reference, assert_close, assert_same

pytestmark = pytest.mark.gpu
on_a_gpu = on_ranks(1, backend="nccl")


def on_gpu(model, offloaded=False):
    policy = {"offload_policy": CPUOffloadPolicy()} if offloaded else {}
    return shard(model, mesh=mesh("cuda"), **policy)


def large(offloaded=False, dtype=torch.float32):
    """More than the staging buffer holds."""
    return on_gpu(
        nn.ParameterDict({n: torch.zeros(3 << 23, dtype=dtype) for n in "abcd"}), offloaded
    )


def places(ema):
    return {tensor.to_local().device.type for tensor in ema.weights().values()}


@pytest.mark.parametrize(
    ("offloaded", "device", "where"),
    [(False, None, "cuda"), (False, "cpu", "cpu"), (True, None, "cpu"), (True, "cuda", "cuda")],
)
@pytest.mark.parametrize("overlap", [False, True])
@on_a_gpu
def test_the_whole_loop_in_each_row_of_the_device_table(
    offloaded, device, where, overlap, tmp_path
):
    def start(seed):
        model = on_gpu(Net(seed), offloaded)
        optimizer, ema = adam(model), EMA(model, 0.5, device)
        ema.attach(optimizer, overlap=overlap)
        return model, optimizer, ema

    model, optimizer, ema = start(0)
    reference = Reference(model, 0.5)
    train(model, optimizer, range(3), reference.update)
    live, expected = whole(model), plain_outputs(reference.state())
    with ema.apply_to_model():
        torch.testing.assert_close(outputs(model).cpu(), expected, rtol=1e-4, atol=1e-4)
    assert_same(model, live)
    assert_close(load_file(ema.export(tmp_path / "ema.safetensors")), reference.state())
    resumed = start(1)
    path = checkpoint.async_save(full_state(model, optimizer, ema), tmp_path, step=3).result()
    checkpoint.load(full_state(*resumed), path)
    assert_same(resumed[2].weights(), ema.weights())
    assert places(ema) == places(resumed[2]) == {where}
    if device == "cpu":
        assert all(tensor.to_local().is_pinned() for tensor in ema.weights().values())


@pytest.mark.parametrize(("offloaded", "device"), [(False, "cpu"), (True, "cuda")])
@on_a_gpu
def test_overwriting_the_weights_right_after_an_update_is_no_race(offloaded, device):
    model = large(offloaded)
    ema, expected = EMA(model, 0.5, device), 0
    shards = [parameter.detach().to_local() for parameter in model.parameters()]
    for step in range(1, 9):
        for part in shards:
            part.fill_(step)
        ema.update()
        for part in reversed(shards):
            part.fill_(float("nan"))
        expected = (expected + step) / 2
    assert all((tensor.to_local() == expected).all() for tensor in ema.weights().values())


@on_a_gpu
def test_a_host_shadow_takes_a_bounded_amount_of_device_memory():
    model = large(dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ema = EMA(model, 0.5, "cpu")
    ema.update()
    with ema.apply_to_model():
        ema.weights()
    assert torch.cuda.max_memory_allocated() - before <= 256 << 20


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"fused": True}], ids=str)
@on_a_gpu
def test_an_update_never_makes_the_host_wait(options):
    model = large(dtype=torch.bfloat16)
    ema, reference = EMA(model, 0.5, **options), Reference(model, 0.5)
    follow(model, [0], ema, reference)
    torch.cuda.set_sync_debug_mode("error")
    ema.update()
    torch.cuda.set_sync_debug_mode("default")
    reference.update()
    assert_close(ema.weights(), reference.average, 0.02 if "dtype" in options else 2e-6)


@on_ranks(0)
def test_a_state_loaded_on_the_host_follows_the_model_to_the_gpu():
    source, model = Net(), Net(1)
    saved, ema = EMA(source, 0.5), EMA(model, 0.5)
    reference = Reference(source, 0.5)
    follow(source, range(2), saved, reference)
    ema.load_state_dict(saved.state_dict())
    follow(model.cuda(), [2], ema)
    follow(source, [2], reference)
    assert all(tensor.is_cuda for tensor in ema.weights().values())
    assert_close(ema.weights(), reference.average)
