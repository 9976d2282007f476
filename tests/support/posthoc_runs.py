"""A record of a run's live weights that outlasts a kill, and the averages that follow from it."""

import os
import signal

import pytest
import torch

from fsdp_ema import schedules
from models import whole
from ranks import barrier, rank, run
from reference import Reference


def record(model, folder, step):
    """Store the model's whole weights as those of `step`. A resumed run overwrites later steps."""
    weights = whole(model)
    if rank() == 0:
        torch.save(weights, folder / f"live-{step}.pt")


def power_average(folder, sigma_rel, steps):
    """Return the state dict with the `Power` average of the recorded `steps`, in float64."""
    recorded = [torch.load(folder / f"live-{step}.pt") for step in steps]
    reference = Reference(recorded, schedules.Power(sigma_rel), read=lambda states: states[0])
    reference.update()
    while len(recorded) > 1:
        recorded.pop(0)
        reference.update()
    return reference.state()


def kill_all_ranks():
    try:
        barrier()
    finally:  # the barrier may fail on a rank whose peer has just died
        os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(world, function, *args):
    with pytest.raises(EOFError):  # a rank has died without an answer
        run(world, function, *args)


def snapshot_steps(directory):
    return sorted(int(path.name.split("-")[1]) for path in directory.glob("step-*"))
