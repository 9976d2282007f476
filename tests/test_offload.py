"""The chunking and ordering of an offloaded update, on the host.

The side stream is replaced by one that runs its work as late as a real one may: only when
something waits for it. A missing wait then gives a wrong average every time.
"""

import pytest
import torch
from safetensors.torch import load_file

from fsdp_ema import EMA, checkpoint, kernels, offload
from models import Net, adam, drift, follow, loss, outputs, plain_outputs, shard, train, whole
from ranks import on_ranks
from reference import Reference, assert_close, assert_same

QUEUED = []


class LateStream:
    def __init__(self, device):
        pass

    def submit(self, work):
        QUEUED.append(work)

    @torch.no_grad()
    def hold_host(self):
        while QUEUED:
            QUEUED.pop(0)()

    hold_device = hold_host


def stage_everything(remote="shadow"):
    offload.SideStream, offload.STAGING_BYTES = LateStream, 100
    route = offload.Route(torch.device("cpu"), shadow_is_remote=remote == "shadow")
    offload.route = lambda live, shadow: route


@pytest.mark.parametrize("remote", ["shadow", "weights"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(2)
def test_a_staged_update_has_read_the_weights_before_they_are_overwritten(remote, dtype):
    model = shard(Net().to(dtype))
    direct, staged = EMA(model, 0.5), EMA(model, 0.5)
    follow(model, [0], direct)
    stage_everything(remote)
    staged.update()
    follow(model, range(1, 4), direct, staged)
    drift(model, 9)
    assert_same(staged.weights(), direct.weights())
    (link,) = staged._shadow._links.values()
    assert 0 < link.staging.nbytes <= 100


@on_ranks(2)
def test_an_overlapped_update_runs_beside_the_next_pass_and_every_reader_waits(tmp_path):
    stage_everything()
    model = shard(Net())
    optimizer, ema, reference = adam(model), EMA(model, 0.5), Reference(model, 0.5)
    handle = ema.attach(optimizer, overlap=True)

    def swapped():
        expected = plain_outputs(reference.state())
        with ema.apply_to_model():
            torch.testing.assert_close(outputs(model), expected)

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
        assert QUEUED
        read()
        assert_close(ema.weights(), reference.average)


@on_ranks(0)
def test_averaged_buffers_are_read_before_the_next_forward_writes_them():
    model = Net()
    optimizer, direct = adam(model), EMA(model, 0.5, buffers="*")
    staged = EMA(model, 0.5, buffers="*")
    train(model, optimizer, [0], direct.update)
    stage_everything()
    staged.update()
    staged.attach(optimizer, overlap=True)
    train(model, optimizer, range(1, 4), direct.update)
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
    route = offload.route(torch.device(live), torch.device(shadow))
    assert (route and (str(route.device), route.shadow_is_remote)) == expected


@on_ranks(0)
def test_the_fused_kernel_takes_shadows_that_share_the_staging_buffer():
    stage_everything()
    offload.STAGING_BYTES, kernels.FUSED_FROM = 700, 2
    model = Net().bfloat16()
    ema, reference = EMA(model, 0.5, fused=True), Reference(model, 0.5)
    follow(model, range(3), ema, reference)
    assert_close(ema.weights(), reference.average)
