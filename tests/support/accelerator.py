"""Runs one test on the simulated device in `make test`, and on CUDA in `make test-gpu`."""

import functools
import gc
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import ranks
import simulated_device
from models import mesh, shard
from simulated_device import State

needs_simulation = pytest.mark.skipif(
    not simulated_device.IS_SUPPORTED,
    reason="torch can simulate a device in Python only from 2.13",
)
SIMULATED = pytest.param("sim", marks=needs_simulation)
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def _on(*kinds):
    """Return a decorator that runs a test on one rank, for each kind of device.

    The test gets the device's type as `kind`. On the simulation it runs once in each order.
    """

    def decorate(function):
        def on_each_rank(kind, **kwargs):
            if kind == "cuda":
                function(kind=kind, **kwargs)
                patch.stopall()  # so that the next test can have this rank
                return
            simulated_device.install()
            for order in simulated_device.ORDERS:
                State.order = order
                arguments = dict(kwargs)
                if "tmp_path" in kwargs:  # each run gets a folder of its own
                    arguments["tmp_path"] = kwargs["tmp_path"] / order
                function(kind=kind, **arguments)

        @functools.wraps(function)
        def test(kind, **kwargs):
            if kind == "cuda":
                ranks.run_spawned(1, "nccl", function, kind=kind, **kwargs)
            else:
                ranks.run(1, function, kind=kind, **kwargs)

        test.on_each_rank = on_each_rank
        return pytest.mark.parametrize("kind", kinds)(test)

    return decorate


on_an_accelerator = _on(SIMULATED, CUDA)
on_the_simulation = _on(SIMULATED)
on_cuda = _on(CUDA)


def sharded_on(kind, model, offloaded=False):
    """Shard `model` on the device type `kind`. With `offloaded`, FSDP2 keeps shards on the host."""
    policy = {"offload_policy": CPUOffloadPolicy()} if offloaded else {}
    return shard(model.to(kind), mesh=mesh(kind), **policy)


class _TwinRank:
    """Stands in for FSDP2's collectives with a second rank that has the same shards."""

    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, op=None, async_op=False):
        if op is None:  # an all-gather
            output_tensor.chunk(2)[1].copy_(input_tensor)
        else:  # a reduce-scatter
            output_tensor.copy_(input_tensor.chunk(2)[0])


def as_one_rank_of_two(model):
    """Shard `model` on the simulated device, with a simulated second rank.

    On one rank, FSDP2 would use none of its all-gather streams.
    """
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    two = DeviceMesh.from_group(dist.group.WORLD, "sim")
    for module in [*model.to("sim"), model]:
        fully_shard(module, mesh=two)
        module.set_custom_all_gather(_TwinRank())
        module.set_custom_reduce_scatter(_TwinRank())
    return model


@contextmanager
def no_host_waits(kind):
    """Fail if the host waits for the device inside the block."""
    before = State.host_waits
    if kind == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    yield
    if kind == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    assert State.host_waits == before


def memory_taken_by(kind, work, smallest):
    """Return the bytes by which `work` raises the device's peak memory.

    The simulation frees nothing, so there it is the sum of the allocations of `smallest` or more.
    """
    if kind != "cuda":
        State.allocated.clear()
        work()
        return sum(size for size in State.allocated if size >= smallest)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@contextmanager
def capturing(kind):
    """Capture a CUDA graph inside the block, or have the simulated device report a capture."""
    if kind == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield
        return
    State.capturing = True
    yield
    State.capturing = False


def keep_busy(kind):
    """Make what is queued next run late on a real device, as it does on the simulated one."""
    if kind == "cuda":
        torch.cuda._sleep(200_000_000)
