"""Runs a test function on real ranks.

Ranks are forked from a server that has done the imports, so each test gets fresh ones at once.
"""

import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
TIMEOUT = 120


def preload(modules):
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # the server does not inherit sys.path
    os.environ["OMP_NUM_THREADS"] = "1"
    CONTEXT.set_forkserver_preload(sorted(modules))


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier():
    if dist.is_initialized():
        dist.barrier()


def _main(index, world, backend, store, pipe, module, name, args, kwargs):
    gc.freeze()  # a collection would copy all the pages that the fork shares
    try:
        torch.set_num_threads(1)
        if backend == "nccl":
            torch.cuda.set_device(index)
        if world:
            dist.init_process_group(
                backend,
                init_method=f"file://{store}",
                rank=index,
                world_size=world,
                timeout=timedelta(seconds=TIMEOUT / 2),
            )
        function = getattr(importlib.import_module(module), name)
        result = getattr(function, "on_each_rank", function)(*args, **kwargs)
        pipe.send_bytes(pickle.dumps((True, result)))
    except BaseException:
        pipe.send_bytes(pickle.dumps((False, f"On rank {index}:\n{traceback.format_exc()}")))
    time.sleep(TIMEOUT)  # until the others have finished too


def run(world, function, *args, backend="gloo", **kwargs):
    """Each rank's result. A `world` of 0 is one process with no process group."""
    processes, pipes, results = [], {}, {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for index in range(world or 1):
                ours, theirs = CONTEXT.Pipe(duplex=False)
                call = function.__module__, function.__name__, args, kwargs
                setup = index, world, backend, f"{folder}/store", theirs
                processes.append(CONTEXT.Process(target=_main, args=(*setup, *call)))
                processes[-1].start()
                theirs.close()
                pipes[ours] = index
            while pipes:
                ready = wait(pipes, TIMEOUT)
                assert ready, f"The ranks {list(pipes.values())} hang."
                for pipe in ready:
                    passed, result = pickle.loads(pipe.recv_bytes())
                    if not passed:
                        pytest.fail(result, pytrace=False)
                    results[pipes.pop(pipe)] = result
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[index] for index in sorted(results)]


def on_ranks(*worlds, backend="gloo"):
    """Makes a test run on each rank, once for each world size."""

    def decorate(function):
        @functools.wraps(function)
        def test(**kwargs):
            for world in worlds:
                run(world, function, backend=backend, **kwargs)

        test.on_each_rank = function
        return test

    return decorate
