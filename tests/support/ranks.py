"""Runs a test function on real ranks.

Ranks are forked from a server that has done the imports, so each test gets fresh ones at once.
Fresh ranks still spend much of a short test on filling DTensor's caches. So tests that leave their
process as they found it use `on_shared_ranks`, and run one after another on the same ranks.

CUDA fails in a fork of a process that has touched it, and importing a library may be enough for
that. So `run_spawned` starts its ranks as new interpreters, which later tests share.
"""

import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import closing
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
SPAWNING = multiprocessing.get_context("spawn")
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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's compiler uses deprecated parts of torch
        importlib.import_module("torch._inductor.compile_fx")  # or each rank that compiles would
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


@functools.cache
def _patchable():
    """The modules and classes that tests patch."""
    owners = [module for name, module in sys.modules.items() if name.startswith("fsdp_ema")]
    for module in list(owners):
        classes = [each for each in vars(module).values() if isinstance(each, type)]
        owners += [each for each in classes if each.__module__ == module.__name__]
    return *owners, os, dist, torch


def _process_state():
    """What a test may patch or set, and so spoil for the next test on shared ranks."""
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    settings = handlers, dict(os.environ), dist.is_initialized(), torch.get_default_dtype()
    return settings, [dict(vars(owner)) for owner in _patchable()]


def _is_unchanged(state):
    (settings, namespaces), (settings_now, namespaces_now) = state, _process_state()
    for before, now in zip(namespaces, namespaces_now, strict=True):
        for name, value in before.items():
            if now.get(name) is not value and not name.startswith("__"):  # Python's own caches
                return False
    return settings == settings_now


def _call(module, name, args, kwargs):
    """The result, and whether the process can take another test."""
    function = getattr(importlib.import_module(module), name)
    state, folder = _process_state(), os.getcwd()
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        result = getattr(function, "on_each_rank", function)(*args, **kwargs)
    os.chdir(folder)
    return result, _is_unchanged(state)


def _main(index, world, backend, store, pipe):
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
        while True:
            call = pickle.loads(pipe.recv_bytes())
            pipe.send_bytes(pickle.dumps((None, *_call(*call))))
    except BaseException:
        failure = f"On rank {index}:\n{traceback.format_exc()}"
        pipe.send_bytes(pickle.dumps((failure, None, False)))
    time.sleep(TIMEOUT)  # until the others have finished too


class _World:
    """A `size` of 0 is one process with no process group."""

    def __init__(self, size, backend, context=CONTEXT):
        self._folder = tempfile.TemporaryDirectory()
        self._processes, self._pipes, self.is_reusable = [], [], False
        for index in range(size or 1):
            ours, theirs = context.Pipe()
            setup = index, size, backend, f"{self._folder.name}/store", theirs
            self._processes.append(context.Process(target=_main, args=setup))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def run(self, function, args, kwargs):
        self.is_reusable, results, clean = False, {}, []
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function.__module__, function.__name__, args, kwargs)))
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, TIMEOUT)
            assert ready, f"The ranks {list(map(self._pipes.index, waiting))} hang."
            for pipe in ready:
                failure, results[pipe], is_clean = pickle.loads(pipe.recv_bytes())
                if failure:
                    pytest.fail(failure, pytrace=False)
                clean.append(is_clean)
        self.is_reusable = all(clean)
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def run(world, function, *args, **kwargs):
    """Each rank's result, on fresh ranks. A `world` of 0 is one process with no process group."""
    with closing(_World(world, "gloo")) as ranks:
        return ranks.run(function, args, kwargs)


_shared = {}


def _run_on_kept_ranks(setup, function, args, kwargs):
    """`setup` has the arguments of `_World`. A failure or a patch retires the ranks."""
    ranks = _shared.pop(setup, None) or _World(*setup)
    try:
        return ranks.run(function, args, kwargs)
    finally:
        if ranks.is_reusable:
            _shared[setup] = ranks
        else:
            ranks.close()


def run_shared(world, function, *args, **kwargs):
    """As `run`, on ranks that earlier tests have used."""
    return _run_on_kept_ranks((world, "gloo"), function, args, kwargs)


def run_spawned(world, backend, function, *args, **kwargs):
    """As `run_shared`, on ranks that inherit nothing from this process, and so can use CUDA."""
    return _run_on_kept_ranks((world, backend, SPAWNING), function, args, kwargs)


def close_shared():
    while _shared:
        _shared.popitem()[1].close()


def _on(worlds, run_there):
    def decorate(function):
        @functools.wraps(function)
        def test(**kwargs):
            for world in worlds:
                run_there(world, function, **kwargs)

        test.on_each_rank = function
        return test

    return decorate


def on_ranks(*worlds):
    """Makes a test run on each of some fresh ranks, once for each world size."""
    return _on(worlds, run)


def on_shared_ranks(*worlds):
    return _on(worlds, run_shared)
