"""The chunking, ordering and pinned memory of an offloaded update."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import simulated_device
from accelerator import on_an_accelerator, on_cuda, on_the_simulation, sharded_on
from fsdp_ema import EMA, checkpoint
from fsdp_ema._core.average.holder import average_of
from fsdp_ema._core.torch import pinned_memory
from fsdp_ema._core.update import compiled_kernel, offload
from models import Net, adam, drift, follow, loss, outputs, plain_outputs, train, whole
from reference import Reference, assert_close, assert_same
from simulated_device import State


@pytest.mark.parametrize("remote", ["shadow", "weights"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_an_accelerator
def test_a_staged_update_has_read_the_weights_before_they_are_overwritten(kind, remote, dtype):
    patch.object(offload, "STAGING_BYTES", 100).start()
    model = sharded_on(kind, Net().to(dtype), offloaded=remote == "weights")
    beside = sharded_on(kind, Net().to(dtype))
    direct, staged = EMA(beside, 0.5), EMA(model, 0.5, "cpu" if remote == "shadow" else kind)
    follow(beside, range(4), direct)
    follow(model, range(4), staged)
    drift(model, 9)
    assert_same(staged.weights(), direct.weights())
    (bus,) = average_of(staged).shadow.update_plan.streams_by_device.values()
    assert 0 < sum(half.nbytes for half in bus.halves) <= 100


@on_an_accelerator
def test_an_overlapped_update_runs_beside_the_next_pass_and_every_reader_waits(kind, tmp_path):
    patch.object(offload, "STAGING_BYTES", 1000).start()
    model = sharded_on(kind, Net())
    optimizer, ema, reference = adam(model), EMA(model, 0.5, "cpu"), Reference(model, 0.5)
    handle = ema.attach(optimizer, overlap=True)

    def swapped():
        expected = plain_outputs(reference.state())
        with ema.apply_to_model():
            torch.testing.assert_close(outputs(model).cpu(), expected, rtol=1e-4, atol=1e-4)

    def saved():
        other = EMA(model, 0.5)
        checkpoint.load({"e": other}, checkpoint.save({"e": ema}, tmp_path, step=0))
        assert_close(other.weights(), reference.average)

    def exported():
        assert_close(load_file(ema.export(tmp_path / "a.safetensors")), reference.state())

    def detached():
        handle.remove()
        drift(model, 0)

    for read in (swapped, saved, exported, detached):
        train(model, optimizer, range(2), reference.update)
        loss(model, 0).backward()
        if kind == "sim" and State.order == "late":  # the pass has run, and the update has not
            (bus,) = average_of(ema).shadow.update_plan.streams_by_device.values()
            assert whole(model) and bus._upload_stream._work
        read()
        assert_close(ema.weights(), reference.average)


@on_an_accelerator
def test_averaged_buffers_are_read_before_the_next_forward_writes_them(kind):
    model = sharded_on(kind, Net())
    optimizer, direct = adam(model), EMA(model, 0.5, buffers="*")
    staged = EMA(model, 0.5, "cpu", buffers="*")
    direct.attach(optimizer)
    staged.attach(optimizer, overlap=True)
    train(model, optimizer, range(4))
    assert_same(whole(staged.weights()), direct.weights())


@pytest.mark.parametrize(
    ("live", "shadow", "expected"),
    [
        ("cuda:0", "cuda:0", None),
        ("cuda:0", "cpu", ("cuda:0", True)),
        ("cpu", "cpu", None),
        ("cpu", "cuda:0", ("cuda:0", False)),
    ],
)
def test_the_arithmetic_runs_on_the_accelerator_and_the_host_side_is_staged(live, shadow, expected):
    route = offload.route_between(torch.device(live), torch.device(shadow))
    assert (route and (str(route.device), route.shadow_is_remote)) == expected


@on_cuda
def test_the_fused_kernel_takes_shadows_that_share_the_staging_buffer(kind):
    patch.object(offload, "STAGING_BYTES", 700).start()
    patch.object(compiled_kernel, "FUSED_FROM", 2).start()
    model = Net().to(kind, torch.bfloat16)
    ema, reference = EMA(model, 0.5, "cpu", fused=True), Reference(model, 0.5)
    follow(model, range(3), ema, reference)
    assert_close(ema.weights(), reference.average)


def decoder(layers, width, inner, vocabulary, key_width):
    layer = [width * width] * 2 + [width * key_width] * 2 + [width * inner] * 3
    layer += [width] * 3 + [key_width] * 2
    return [vocabulary * width, *layer * layers, width, vocabulary * width]


@pytest.mark.parametrize("ranks", [1, 8, 24, 64, 512])
@pytest.mark.parametrize(
    "sizes",
    [decoder(28, 3584, 18944, 152064, 512), decoder(80, 8192, 28672, 128256, 1024)],
    ids=["Qwen2.5-7B", "Llama-3-70B"],
)
def test_pinned_slabs_lose_under_a_tenth_to_torchs_rounding(sizes, ranks):
    sizes = [4 * -(-size // ranks) for size in sizes]
    slabs = pinned_memory.pack_slabs(sizes)
    assert sorted(index for slab in slabs for index in slab) == list(range(len(sizes)))
    rounded = [1 << (sum(sizes[index] for index in slab) - 1).bit_length() for slab in slabs]
    assert sum(rounded) <= 1.1 * sum(sizes)


@on_the_simulation
def test_many_small_shadows_share_pinned_memory_and_cross_the_bus_in_a_few_copies(kind):
    model = nn.ParameterList(torch.ones(33) for _ in range(200)).to(kind)
    earlier, ema = set(simulated_device.pinned), EMA(model, 0.5, "cpu")
    sizes = [each.nbytes() for at, each in simulated_device.pinned.items() if at not in earlier]
    assert sum(1 << (size - 1).bit_length() for size in sizes) <= 1.1 * 200 * 33 * 4
    ema.update()
    State.bus_copies = 0
    ema.update()
    assert State.bus_copies == 2 * len(sizes) < 20
