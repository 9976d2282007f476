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
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from tqdm import tqdm

CONTEXT = multiprocessing.get_context("forkserver")
SPAWNING = multiprocessing.get_context("spawn")
TIMEOUT = 120


def start_server():
    """Start the fork server. Call this once the tests are imported, and before any has run.

    multiprocessing would start its server as a new interpreter, which takes 20 s to import all
    that again. This makes the server a fork instead.
    """

    def fork(_, command, kept):
        """Stand in for multiprocessing's spawn: run the Python code of `command` in a fork."""
        pid = os.fork()
        if pid:
            return pid
        try:
            # Let go of inherited pipes, but for those in `kept`, or their readers would see no end.
            for name in os.listdir("/proc/self/fd"):
                if int(name) > 2 and int(name) not in kept and _is_pipe(name):
                    os.dup2(os.open(os.devnull, os.O_RDWR), int(name))
            sys.stdin = None
            sys.stdout = sys.__stdout__
            sys.stderr = sys.__stderr__
            gc.freeze()  # a collection would copy all the pages that the forks share
            exec(command[-1], {})
        finally:
            os._exit(0)

    os.environ["OMP_NUM_THREADS"] = "1"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's compiler uses deprecated parts of torch
        # Import the compiler once here, and not in each rank that compiles.
        importlib.import_module("torch._inductor.compile_fx")
    # Make tqdm's lock here. A lock that a rank made would be reported as leaked at the rank's kill.
    tqdm.get_lock()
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
    """Return the modules and classes that tests patch."""
    owners = [module for name, module in sys.modules.items() if name.startswith("fsdp_ema")]
    for module in list(owners):
        classes = [each for each in vars(module).values() if isinstance(each, type)]
        owners += [each for each in classes if each.__module__ == module.__name__]
    return *owners, os, dist, torch


class _ProcessState(NamedTuple):
    """The things that a test may set or patch, and so spoil for the next test on shared ranks."""

    settings: tuple
    namespaces: list[dict]  # the attributes of each owner in `_patchable()`


class _Reply(NamedTuple):
    """A rank's answer to one call."""

    failure: str | None  # the traceback, if the call raised
    result: object
    is_reusable: bool  # the process is as it was, and can take another test


def _process_state():
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    settings = handlers, dict(os.environ), dist.is_initialized(), torch.get_default_dtype()
    return _ProcessState(settings, [dict(vars(owner)) for owner in _patchable()])


def _is_unchanged_since(earlier):
    """Return whether the settings are equal, and no attribute was replaced or deleted."""
    present = _process_state()
    for before, now in zip(earlier.namespaces, present.namespaces, strict=True):
        for name, value in before.items():
            # Python keeps caches of its own under names that start with two underscores.
            if now.get(name) is not value and not name.startswith("__"):
                return False
    return earlier.settings == present.settings


def _call(module, name, args, kwargs):
    """Call the function `name` of `module` on this rank, and return the reply."""
    function = getattr(importlib.import_module(module), name)
    # A decorated test starts ranks when it is called. Its body is in `on_each_rank`.
    function = getattr(function, "on_each_rank", function)
    state = _process_state()
    folder = os.getcwd()
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        result = function(*args, **kwargs)
    os.chdir(folder)
    return _Reply(None, result, _is_unchanged_since(state))


def _main(index, world, backend, store, pipe):
    """Be the rank `index`: join the group, and answer calls from `pipe` until one fails."""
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
            pipe.send_bytes(pickle.dumps(_call(*call)))
    except BaseException:
        failure = f"On rank {index}:\n{traceback.format_exc()}"
        pipe.send_bytes(pickle.dumps(_Reply(failure, None, is_reusable=False)))
    time.sleep(TIMEOUT)  # stay until we are killed, so that no other rank reports our exit


class _World:
    """The processes of `size` ranks. A `size` of 0 is one process with no process group."""

    def __init__(self, size, backend, context=CONTEXT):
        self._folder = tempfile.TemporaryDirectory()
        self._processes = []
        self._pipes = []
        self.is_reusable = False
        store = f"{self._folder.name}/store"
        for index in range(size or 1):
            our_end, ranks_end = context.Pipe()
            process = context.Process(target=_main, args=(index, size, backend, store, ranks_end))
            self._processes.append(process)
            process.start()
            ranks_end.close()
            self._pipes.append(our_end)

    def run(self, function, args, kwargs):
        """Call `function` on each rank, and return the results. Fail if a rank raises or hangs."""
        self.is_reusable = False
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function.__module__, function.__name__, args, kwargs)))
        replies = {}
        while len(replies) < len(self._pipes):
            waiting = [pipe for pipe in self._pipes if pipe not in replies]
            ready = wait(waiting, TIMEOUT)
            assert ready, f"The ranks {list(map(self._pipes.index, waiting))} hang."
            for pipe in ready:
                reply = pickle.loads(pipe.recv_bytes())
                if reply.failure:
                    pytest.fail(reply.failure, pytrace=False)
                replies[pipe] = reply
        self.is_reusable = all(reply.is_reusable for reply in replies.values())
        return [replies[pipe].result for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def run(world, function, *args, **kwargs):
    """Call `function` on `world` fresh ranks, and return each rank's result.

    A `world` of 0 is one process with no process group.
    """
    with closing(_World(world, "gloo")) as ranks:
        return ranks.run(function, args, kwargs)


_shared = {}  # the ranks that wait for their next test, by the arguments of their `_World`


def _run_on_kept_ranks(setup, function, args, kwargs):
    """Call `function` on ranks that are kept between tests. `setup` has `_World`'s arguments.

    The ranks are closed if the call fails, or leaves a patch or a setting behind.
    """
    ranks = _shared.pop(setup, None) or _World(*setup)
    try:
        return ranks.run(function, args, kwargs)
    finally:
        if ranks.is_reusable:
            _shared[setup] = ranks
        else:
            ranks.close()


def run_shared(world, function, *args, **kwargs):
    """Call `function` on ranks that earlier tests have used, and return each rank's result."""
    return _run_on_kept_ranks((world, "gloo"), function, args, kwargs)


def run_spawned(world, backend, function, *args, **kwargs):
    """Call `function` on shared ranks that inherit nothing from this process, and can use CUDA."""
    return _run_on_kept_ranks((world, backend, SPAWNING), function, args, kwargs)


def close_shared():
    while _shared:
        _shared.popitem()[1].close()


def _on(worlds, run_there):
    """Return a decorator that runs a test through `run_there`, once for each of `worlds`."""

    def decorate(function):
        @functools.wraps(function)
        def test(**kwargs):
            for world in worlds:
                run_there(world, function, **kwargs)

        test.on_each_rank = function
        return test

    return decorate


def on_ranks(*worlds):
    """Make a test run on fresh ranks, once for each world size."""
    return _on(worlds, run)


def on_shared_ranks(*worlds):
    """Make a test run on ranks that other tests also use, once for each world size."""
    return _on(worlds, run_shared)
