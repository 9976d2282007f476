"""Runs one test on the simulated device in `make test`, and on CUDA in `make test-gpu`."""

import functools
from contextlib import contextmanager

import pytest
import torch
from torch.distributed.fsdp import CPUOffloadPolicy

import ranks
import simulated_device
from models import mesh, shard
from simulated_device import State

needs_simulation = pytest.mark.skipif(
    not simulated_device.IS_SUPPORTED, reason="the simulated device needs torch 2.13"
)
SIMULATED = pytest.param("sim", marks=needs_simulation)
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def _on(*kinds):
    def decorate(function):
        def on_each_rank(kind, **kwargs):
            if kind == "sim":
                simulated_device.install()
            function(kind=kind, **kwargs)

        @functools.wraps(function)
        def test(kind, **kwargs):
            backend = "nccl" if kind == "cuda" else "gloo"
            ranks.run(1, function, backend=backend, kind=kind, **kwargs)

        test.on_each_rank = on_each_rank
        return pytest.mark.parametrize("kind", kinds)(test)

    return decorate


# The test runs on one rank, and gets the device's type as `kind`.
on_an_accelerator, on_the_simulation, on_cuda = _on(SIMULATED, CUDA), _on(SIMULATED), _on(CUDA)


def sharded_on(kind, model, offloaded=False):
    policy = {"offload_policy": CPUOffloadPolicy()} if offloaded else {}
    return shard(model.to(kind), mesh=mesh(kind), **policy)


@contextmanager
def no_host_waits(kind):
    before = State.host_waits
    if kind == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    yield
    if kind == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    assert State.host_waits == before


@contextmanager
def capturing(kind):
    if kind == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield
        return
    State.capturing = True
    yield
    State.capturing = False


def keep_busy(kind):
    """Makes what is queued next run late on a real device, as it always does on the simulated."""
    if kind == "cuda":
        torch.cuda._sleep(200_000_000)
