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
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from tqdm import tqdm

CONTEXT = multiprocessing.get_context("forkserver")
TIMEOUT = 120


def start_server():
    """Call this once the tests are imported, and before any has run.

    multiprocessing would start its server as a new interpreter, which takes 20 s to import all
    that again. This makes it a fork instead.
    """

    def fork(_, command, kept):
        if pid := os.fork():
            return pid
        try:
            for name in os.listdir("/proc/self/fd"):
                if int(name) > 2 and int(name) not in kept and _is_pipe(name):
                    os.dup2(os.open(os.devnull, os.O_RDWR), int(name))  # or it would never end
            sys.stdin, sys.stdout, sys.stderr = None, sys.__stdout__, sys.__stderr__
            gc.freeze()  # a collection would copy all the pages that the forks share
            exec(command[-1], {})
        finally:
            os._exit(0)

    os.environ["OMP_NUM_THREADS"] = "1"
    tqdm.get_lock()  # one that a rank made would be reported as leaked when the rank is killed
    resource_tracker.ensure_running()
    with patch("multiprocessing.util.spawnv_passfds", fork):
        forkserver.ensure_running()


def _is_pipe(descriptor):
    return Path("/proc/self/fd", descriptor).is_fifo()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier():
    if dist.is_initialized():
        dist.barrier()


def _main(index, world, backend, store, pipe, module, name, args, kwargs):
    gc.set_threshold(100_000)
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
