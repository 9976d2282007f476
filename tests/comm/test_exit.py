"""A rank ends its process cleanly, even if it fails while the others wait and so never answer."""

import subprocess
import sys
from datetime import timedelta
from unittest.mock import patch

import torch.distributed as dist

from fsdp_ema import checkpoint
from fsdp_ema._comm import connection
from ranks import CONTEXT, barrier, on_ranks, rank

# Rank 1 raises with a save pending, a poll unanswered, and the others in the body of their loop.
JOB = """
import sys, time, torch, torch.distributed as dist
from datetime import timedelta
from unittest.mock import patch
from torch.distributed.fsdp import fully_shard
from fsdp_ema import EMA, checkpoint
from fsdp_ema._comm import connection
from fsdp_ema._storage import filesystem

rank, folder = int(sys.argv[1]), sys.argv[2]
patch.object(connection, "EXIT_TIMEOUT", timedelta(seconds=0.1)).start()
create = filesystem.create
patch.object(filesystem, "create", lambda *args: (time.sleep(0.3), create(*args))[1]).start()
dist.init_process_group("gloo", f"file://{folder}/store", timedelta(hours=2), 3, rank)
ema = EMA(fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (3,))))
stop = checkpoint.StopSignal([])
stop.requested()
checkpoint.async_save({"ema": ema}, folder, step=1)
for _ in ema.stream():
    if rank == 1:
        stop.requested()
        raise KeyError("the engine has failed")
    dist.barrier()
"""


# The exit handler is registered first, so it runs last, just before Python ends.
FINISHING_JOB = """
import atexit, os, sys, time

def threads():
    return set(os.listdir("/proc/self/task"))

@atexit.register
def report():
    time.sleep(0.2)  # a thread that was joined stays listed for a moment
    print(len(our_threads - threads()))

import torch, torch.distributed as dist
from fsdp_ema import EMA

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
training_group = dist.group.WORLD  # a job's mesh keeps this alive too
ema = EMA(torch.nn.Linear(4, 4))
before = threads()
ema.health()
time.sleep(0.2)  # for any thread that the call needed only for itself
our_threads = threads() - before
dist.destroy_process_group()
"""


def run_job(job, index, folder):
    sys.argv[1:] = str(index), str(folder)
    exec(job, {})


def run_to_the_exit_of_rank_1(job, world, folder):
    """Run `job` on `world` ranks, and return rank 1's finished process."""
    indices = [index for index in range(world) if index != 1]
    others = [CONTEXT.Process(target=run_job, args=(job, index, folder)) for index in indices]
    try:
        for process in others:
            process.start()
        # Only a new interpreter ends as a real job does. A fork skips the exit handlers.
        command = [sys.executable, "-c", job, "1", folder]
        return subprocess.run(command, capture_output=True, text=True, timeout=100)
    finally:
        for process in others:
            process.kill()


def test_the_workers_of_our_gloo_group_end_before_python_does(tmp_path):
    """Such a thread aborts the process if it is late in dropping the last exchange's tensor."""
    done = run_to_the_exit_of_rank_1(FINISHING_JOB, 2, tmp_path)
    assert done.returncode == 0, done.stderr
    ended_threads = int(done.stdout.splitlines()[-1])
    assert ended_threads >= 2  # a gloo group has two workers; torch 2.7 does not name them


def test_a_rank_that_raises_finishes_its_save_and_exits_with_its_own_traceback(tmp_path):
    done = run_to_the_exit_of_rank_1(JOB, 3, tmp_path)
    assert done.returncode == 1, done.stderr
    assert done.stderr.endswith("KeyError: 'the engine has failed'\n")
    assert checkpoint.latest(tmp_path) == tmp_path / "step-1"


@on_ranks(3)
def test_destroying_the_group_waits_for_no_answer_even_after_a_neighbour_has_gone():
    patch.object(connection, "EXIT_TIMEOUT", timedelta(seconds=0.1)).start()
    for first, second in ((0, 1), (1, 0)):  # the other one is first on the left, then on the right
        group, stop = dist.new_group(timeout=timedelta(hours=2)), checkpoint.StopSignal([])
        stop.requested(process_group=group)
        if rank() != 2:
            stop.requested(process_group=group)
        for leaving in (first, second):
            if rank() == leaving:
                dist.destroy_process_group(group)
                del group, stop
            barrier()
